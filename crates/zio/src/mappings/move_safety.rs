//! Whether this kernel's `UFFDIO_MOVE` is safe to call.
//!
//! | Fault | Mended by |
//! |---|---|
//! | A `BUG` on a page in the swap cache, and a race with that cache | Linux 6.14 and 6.16 |
//! | A crash on a huge page that is being migrated | Linux 6.17 |
//! | Spinning for ever on a huge page of which any part is pinned | Linux 6.12.118, 6.18.63, 7.3.4 and 7.4 |
//!
//! A process cannot tell which of its pages are pinned. So where only the last fault is left, zIO keeps away from
//! all memory that could be in a huge page.

use std::ffi::CStr;
use std::io::Write;
use std::ptr;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use super::HUGE;
use crate::range::{EVERYTHING, Range};
use crate::sys::{pages, raw};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Safety {
    Safe,
    /// Only memory that the program has asked huge pages for is unsafe.
    SafeUnlessAdvised,
    /// Any memory may be in a huge page.
    MaySpin,
    MayCrash,
}

use Safety::{MayCrash, MaySpin, Safe, SafeUnlessAdvised};

/// The kernel's [`Safety`] as a number, or `u8::MAX` until it has been worked out.
static KNOWN: AtomicU8 = AtomicU8::new(u8::MAX);

pub(crate) fn of_kernel() -> Safety {
    let known = [Safe, SafeUnlessAdvised, MaySpin, MayCrash].get(usize::from(KNOWN.load(Relaxed))).copied();
    known.unwrap_or_else(|| {
        let safety = match of_running_release() {
            MaySpin if !uses_huge_pages_unasked() => SafeUnlessAdvised,
            safety => safety,
        };
        KNOWN.store(safety as u8, Relaxed);
        safety
    })
}

/// glibc's `malloc` can be told to ask for huge pages, which it does by inline system calls.
pub(crate) fn note_malloc_settings() {
    let tunables = tasio_interpose::variable(c"GLIBC_TUNABLES").map_or(&[][..], CStr::to_bytes);
    if tunables.split(|&byte| byte == b':').any(|tunable| tunable == b"glibc.malloc.hugetlb=1") {
        HUGE.insert(&EVERYTHING);
    }
}

pub(crate) fn allows_moving(pages: &Range) -> bool {
    match of_kernel() {
        Safe => true,
        SafeUnlessAdvised => !HUGE.overlaps(pages),
        MaySpin | MayCrash => false,
    }
}

fn of_running_release() -> Safety {
    // SAFETY: zeros are such a structure, and the call leaves a C string in each of its fields.
    unsafe {
        let mut names: libc::utsname = std::mem::zeroed();
        let _ = tasio_interpose::syscall!(SYS_uname, &raw mut names);
        of_release(CStr::from_ptr(names.release.as_ptr()).to_str().unwrap_or_default())
    }
}

fn of_release(release: &str) -> Safety {
    let numeric = release.split(|letter: char| letter != '.' && !letter.is_ascii_digit()).next();
    let mut numbers = numeric.unwrap_or_default().split('.').map(|number| number.parse().unwrap_or(0u32));
    let mut next = || numbers.next().unwrap_or(0);
    match (next(), next(), next()) {
        (6, 12, 118..) | (6, 18, 63..) | (7, 3, 4..) | (7, 4.., _) | (8.., _, _) => Safe,
        (6, 17.., _) | (7, _, _) => MaySpin,
        _ => MayCrash,
    }
}

/// The most that one entry of a page directory maps, in bytes.
fn largest_huge_page() -> usize {
    pages::size() * (pages::size() / size_of::<usize>())
}

/// Whether the policy for transparent huge pages of any size is `always`.
fn uses_huge_pages_unasked() -> bool {
    let Ok(overall) = is_always(format_args!("")) else { return gets_huge_page() };
    let mut sizes = (pages::size().ilog2() + 1..=largest_huge_page().ilog2()).map(|bits| 1 << (bits - 10));
    overall || sizes.any(|size: usize| is_always(format_args!("hugepages-{size}kB/")).unwrap_or(false))
}

fn is_always(folder: std::fmt::Arguments<'_>) -> std::io::Result<bool> {
    let mut path = [0; 96];
    write!(&mut path[..], "/sys/kernel/mm/transparent_hugepage/{folder}enabled")?;
    let path = CStr::from_bytes_until_nul(&path).unwrap_or_default();
    let mut is_always = false;
    raw::for_each_line(path, |line| is_always |= line.starts_with(b"[always]"))?;
    Ok(is_always)
}

/// Without `/sys`, finds out by touching one byte and seeing how much memory that brings.
fn gets_huge_page() -> bool {
    let size = largest_huge_page();
    let Some(mapping) = tasio_interpose::map_aside(2 * size) else { return true };
    let start = mapping.expose_provenance().next_multiple_of(size);
    // SAFETY: the mapping is ours, and holds that byte.
    unsafe {
        ptr::with_exposed_provenance_mut::<u8>(start).write_volatile(1);
        let resident = pages::resident(&(start..start + size));
        let _ = rustix::mm::munmap(mapping.cast(), 2 * size);
        resident != pages::size()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_release_is_safe_only_with_every_fix() {
        let releases = [
            (
                MayCrash,
                &["", "5.15.0", "6.8.0-118-generic", "6.12.100+deb13-amd64", "6.12-200", "6.16.9"][..],
            ),
            (MaySpin, &["6.17.0-5-generic", "6.18.62", "6.19.99", "7.0.100", "7.3.3-arch1"]),
            (Safe, &["6.12.122+deb12-cloud-amd64", "6.18.63", "7.3.4", "7.4.0", "7.10", "8.0.0"]),
        ];
        for (safety, releases) in releases {
            releases.iter().for_each(|release| assert_eq!(of_release(release), safety, "{release}"));
        }
    }
}
