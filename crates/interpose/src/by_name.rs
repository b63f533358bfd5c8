//! Redirects look-ups in libc's own symbol table to the libraries' exports.
//!
//! Preloading only wins searches of the global scope. `dlsym` on libc's handle (as in `ctypes` and JNA),
//! `RTLD_NEXT` from a later library and `RTLD_DEEPBIND` all find libc's definition first. So in this
//! process's copy of libc's table, each function that a library exports too is given the address of that export.
//!
//! A function that another library wraps behind ours is left alone. That library may look it up later
//! to find what it wraps, and would then call in a circle.

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};

use rustix::mm::{MprotectFlags, mprotect};

use crate::loader::{self, Object};
use crate::mode::{Mode, is_active};
use crate::next;
use crate::report::Section;
use crate::shared::SHARED;

/// What each library exports, to do its own part.
const ENTRY: &std::ffi::CStr = c"tasio_redirect_libc";

/// How often a thread yields to one that is redirecting. That may be a thread that this signal handler has interrupted,
/// or one that a `fork` has left behind.
const MAX_YIELDS: usize = 100_000;

/// Redirects libc's symbols for every library of tasio's, unless that has been done. It copies a dozen of libc's pages,
/// so it waits until the program first loads a library, looks a function up or installs a seccomp filter.
pub fn redirect() {
    if SHARED.is_redirected.load(Acquire) || Mode::so_far().is_empty() {
        return;
    }
    if SHARED.is_redirecting.swap(true, SeqCst) {
        for _ in (0..MAX_YIELDS).take_while(|_| !SHARED.is_redirected.load(Acquire)) {
            rustix::thread::sched_yield();
        }
    } else {
        call(loader::first_definition(ENTRY));
    }
    SHARED.is_redirected.store(true, SeqCst);
}

fn call(entry: Option<*mut c_void>) {
    if let Some(entry) = entry {
        // SAFETY: only `library!` defines that symbol, and as such a function.
        unsafe { std::mem::transmute::<*mut c_void, extern "C" fn()>(entry)() };
    }
}

/// One library's part. The later libraries go first, so each finds the table leading to its next export.
pub fn redirect_to_own_exports(library: Section) {
    call(loader::next_definition(ENTRY));
    // From here on a look-up would find the export itself.
    next::resolve_all();
    let is_libc =
        |object: &Object| object.symbols().is_some_and(|table| table.defines(c"gnu_get_libc_version"));
    if is_active(library)
        && let Some(own) = loader::own_and_later().next()
        && let Some(libc) = loader::own_and_later().find(is_libc)
    {
        rewrite(libc, own);
    }
}

fn rewrite(libc: Object, own: Object) -> Option<()> {
    let theirs = libc.symbols()?;
    let exports = own.symbols()?;
    let _writable = Writable::segment_at(libc, theirs.definitions().next()?.value().addr())?;
    for export in exports.definitions().filter(loader::Symbol::is_function) {
        let behind = loader::next_definition(export.name()).map(<*mut c_void>::addr);
        // The copies in libc are indirect functions, and it is always safe to bypass our versions of them.
        for symbol in theirs.versions_of(export.name()).filter(loader::Symbol::is_function) {
            if Some(symbol.address()) == behind {
                // SAFETY: the word is aligned and now writable. The export has the function's signature.
                let value = unsafe { AtomicU64::from_ptr(symbol.value()) };
                value.store(export.address().wrapping_sub(libc.bias()) as u64, Relaxed);
            }
        }
    }
    Some(())
}

/// One of libc's segments, made writable until this is dropped.
struct Writable {
    start: *mut c_void,
    len: usize,
    access: MprotectFlags,
}

impl Writable {
    fn segment_at(libc: Object, address: usize) -> Option<Self> {
        let offset = (address - libc.bias()) as u64;
        // SAFETY: libc is an ordinary library.
        let segment = unsafe { libc.segments() }.iter().find(|segment| {
            segment.p_type == libc::PT_LOAD && offset.wrapping_sub(segment.p_vaddr) < segment.p_memsz
        })?;
        let mut access = MprotectFlags::READ;
        access.set(MprotectFlags::WRITE, segment.p_flags & libc::PF_W != 0);
        access.set(MprotectFlags::EXEC, segment.p_flags & libc::PF_X != 0);
        let first = libc.bias() + usize::try_from(segment.p_vaddr).ok()?;
        let lead = first % crate::page_size();
        let start = ptr::with_exposed_provenance_mut(first - lead);
        let len = lead + usize::try_from(segment.p_memsz).ok()?;
        // SAFETY: the segment keeps every right that it had.
        unsafe { mprotect(start, len, access | MprotectFlags::WRITE) }.ok()?;
        Some(Self { start, len, access })
    }
}

impl Drop for Writable {
    fn drop(&mut self) {
        // SAFETY: these are the rights that the loader gave the segment.
        let _ = unsafe { mprotect(self.start, self.len, self.access) };
    }
}
