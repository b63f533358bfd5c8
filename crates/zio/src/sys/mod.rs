//! System calls, locks and threads that work inside an allocator or a signal handler.

pub(crate) mod address_set;
pub(crate) mod bare_thread;
pub(crate) mod critical;
pub(crate) mod lanes;
pub(crate) mod libraries;
pub(crate) mod pages;
pub(crate) mod raw;
mod spin_lock;
pub(crate) mod userfault;

pub(crate) use self::libraries::copy_bytes;
pub(crate) use self::spin_lock::{SpinLock, try_lock_briefly};
pub(crate) use self::userfault::Userfault;
