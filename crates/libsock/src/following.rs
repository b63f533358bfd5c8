//! Keeps the library in a program that the process starts with a cleared environment, in a unit of `tasio enable`.
//!
//! This runs in `vfork` children, so the new environment is built on the stack.

use std::ffi::{CStr, CString, c_char, c_int};
use std::os::fd::{BorrowedFd, IntoRawFd};
use std::os::unix::ffi::OsStrExt;
use std::ptr::null;
use std::sync::OnceLock;

use arrayvec::ArrayVec;
use rustix::fs::{CWD, FileType, Mode, OFlags, fstat, openat};
use rustix::io::pread;
use tasio_control::discovery::FOLLOW_VARIABLE;
use tasio_interpose::variable;

use crate::client::CLIENT;
use crate::kernel;

/// A null-terminated array of C strings.
pub(crate) type Strings = *const *const c_char;

/// An environment with more variables than this has not been cleared.
const MAX_VARIABLES: usize = 1024;

/// What the process started with.
struct Kept {
    /// tasio's variables, and `LD_PRELOAD` with its libraries alone.
    variables: Vec<CString>,
    libraries: Vec<CString>,
}

static KEPT: OnceLock<Kept> = OnceLock::new();

/// What is to be run.
#[derive(Clone, Copy)]
pub(crate) enum Program {
    /// A path from this directory, or with an empty one the descriptor itself.
    At(c_int, *const c_char),
    /// A name that is looked for in `PATH`.
    Named(*const c_char),
}

pub(crate) fn start() {
    let Some(preload) = variable(c"LD_PRELOAD").filter(|_| std::env::var_os(FOLLOW_VARIABLE).is_some())
    else {
        return;
    };
    let is_ours =
        |path: &&[u8]| path.rsplit(|&byte| byte == b'/').take(1).any(|name| name.starts_with(b"libtasio_"));
    let ours = Vec::from_iter(preload.to_bytes().split(|byte| b": ".contains(byte)).filter(is_ours));
    let settings = std::env::vars_os().filter(|(name, _)| name.as_bytes().starts_with(b"TASIO_"));
    let entries = settings.map(|(name, value)| [name.as_bytes(), b"=", value.as_bytes()].concat());
    let entries = entries.chain([[&b"LD_PRELOAD="[..], &ours.join(&b':')].concat()]);
    let _ = KEPT.set(Kept {
        variables: entries.flat_map(CString::new).collect(),
        libraries: ours.into_iter().flat_map(CString::new).collect(),
    });
}

/// Calls `run` with the environment that the program is to get instead, if it is to get another.
///
/// # Safety
/// The program's name is a C string, and `environment` is null or an array of them.
#[inline]
pub(crate) unsafe fn with_libraries(
    program: Program,
    environment: Strings,
    run: &dyn Fn(Strings) -> c_int,
) -> Option<c_int> {
    // SAFETY: the caller's promise.
    unsafe { restore(KEPT.get()?, program, environment, run) }
}

/// # Safety
/// As [`with_libraries`].
#[inline(never)]
unsafe fn restore(
    kept: &Kept,
    program: Program,
    environment: Strings,
    run: &dyn Fn(Strings) -> c_int,
) -> Option<c_int> {
    // SAFETY: the caller's promise, and nothing past the null is read.
    let given = (0..).map_while(|index| unsafe {
        let entry = environment.as_ref().map(|_| *environment.add(index))?;
        (!entry.is_null()).then(|| CStr::from_ptr(entry))
    });
    let has = |name: &[u8]| given.clone().any(|entry| name_of(entry) == name);
    // A program that has kept the second has removed the first on purpose.
    if has(b"LD_PRELOAD") || has(FOLLOW_VARIABLE.as_bytes()) {
        return None;
    }
    // A filter of the program's own may kill for the calls that follow, and after `chroot` the libraries may be missing.
    let is_readable = |library: &CString| with_open(CWD, library, |_| Some(())).is_some();
    // SAFETY: the caller's promise.
    if CLIENT.is_sandboxed() || !kept.libraries.iter().all(is_readable) || !unsafe { suits(program) }? {
        return None;
    }
    let added = kept.variables.iter().map(CString::as_c_str).filter(|entry| !has(name_of(entry)));
    let mut entries = ArrayVec::<_, MAX_VARIABLES>::new();
    let mut pointers = given.clone().chain(added).map(CStr::as_ptr).chain([null()]);
    pointers.try_for_each(|entry| entries.try_push(entry)).ok()?;
    Some(run(entries.as_ptr()))
}

fn name_of(entry: &CStr) -> &[u8] {
    entry.to_bytes().split(|&byte| byte == b'=').next().unwrap_or_default()
}

/// Whether the libraries can be loaded into the program, and may be.
///
/// # Safety
/// The program's name is a C string.
unsafe fn suits(program: Program) -> Option<bool> {
    let (Program::At(_, name) | Program::Named(name)) = program;
    // SAFETY: the caller's promise.
    let name = unsafe { CStr::from_ptr(name.as_ref()?) };
    match program {
        Program::At(file @ 0.., _) if name.is_empty() => suits_file(kernel::borrow(file)),
        Program::At(directory @ 0.., _) => with_open(kernel::borrow(directory), name, suits_file),
        Program::Named(_) if !name.to_bytes().contains(&b'/') => search(name),
        _ => with_open(CWD, name, suits_file),
    }
}

/// It is `None` for a file that cannot be run. The loader of a 32-bit program would complain, and musl's would fail.
fn suits_file(file: BorrowedFd<'_>) -> Option<bool> {
    let mode = fstat(file).ok()?.st_mode;
    let mut start = [0; 1024];
    (FileType::from_raw_mode(mode).is_file() && mode & 0o111 != 0)
        .then(|| pread(file, &mut start, 0).ok())??;
    let is_foreign = start.starts_with(b"\x7fELF\x01") || start.windows(8).any(|text| text == b"/ld-musl");
    Some(!is_foreign && !Mode::from_raw_mode(mode).intersects(Mode::SUID | Mode::SGID))
}

fn with_open<T>(
    directory: BorrowedFd<'_>,
    path: &CStr,
    work: impl FnOnce(BorrowedFd<'_>) -> Option<T>,
) -> Option<T> {
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
    let file = openat(directory, path, flags, Mode::empty()).ok()?.into_raw_fd();
    let result = work(kernel::borrow(file));
    let _ = kernel::close(file);
    result
}

/// Judges the file that `execvp` would find.
fn search(name: &CStr) -> Option<bool> {
    let directories = variable(c"PATH").unwrap_or(c"/bin:/usr/bin").to_bytes().split(|&byte| byte == b':');
    directories.map(|directory| if directory.is_empty() { b"." } else { directory }).find_map(|directory| {
        let mut path = ArrayVec::<u8, { libc::PATH_MAX as usize }>::new();
        let parts = [directory, b"/", name.to_bytes_with_nul()];
        parts.into_iter().try_for_each(|part| path.try_extend_from_slice(part)).ok()?;
        with_open(CWD, CStr::from_bytes_with_nul(&path).ok()?, suits_file)
    })
}
