//! Whether new spans may be made.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU8, AtomicUsize};

/// Why zIO is off for good.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Off {
    Refused = 1,
    Unsupported,
    NoThread,
    Seccomp,
    OwnUserfault,
    Vmsplice,
    HugePages,
    Memory,
}

const REASONS: [&str; 8] = [
    "userfaultfd was refused: it needs CAP_SYS_PTRACE, access to /dev/userfaultfd, or vm.unprivileged_userfaultfd=1",
    "this kernel's userfaultfd cannot move pages safely: zIO needs Linux 6.17, or 6.12.118",
    "the fault handler could not start: it needs unlocked memory, pidfd_getfd and leave to make a thread",
    "the program has installed a seccomp filter, which might kill it for zIO's calls",
    "the program uses userfaultfd itself",
    "the program lends its pages to pipes with vmsplice",
    "this kernel can hang on a pinned huge page: zIO needs Linux 6.18.63 or 7.3.4, or transparent_hugepage=madvise",
    "the process has a limit on its address space or data, or has run out of memory",
];

static OFF: AtomicU8 = AtomicU8::new(0);
/// How many [`Pause`](super::Pause)s there are.
pub(super) static PAUSES: AtomicUsize = AtomicUsize::new(0);

pub(super) fn turn_off(reason: Off) {
    let _ = OFF.compare_exchange(0, reason as u8, SeqCst, SeqCst);
}

pub(crate) fn is_off() -> bool {
    OFF.load(SeqCst) != 0
}

pub(crate) fn may_elide() -> bool {
    !is_off() && PAUSES.load(SeqCst) == 0
}

pub(super) fn reason() -> Option<&'static str> {
    REASONS.get(usize::from(OFF.load(SeqCst)).checked_sub(1)?).copied()
}
