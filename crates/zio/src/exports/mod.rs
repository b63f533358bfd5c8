//! The C functions that the library exports. Each converts its arguments and passes them on.
//!
//! They all have the contract of the libc function whose name they bear.

mod arguments;
mod copies;
mod descriptors;
mod files;
mod heap;
mod pause_hooks;
mod reads;
mod signals;
mod streams;
mod writes;

use crate::guard;

pub(crate) fn start() {
    copies::start();
    heap::start();
    guard::HAS_STARTED.store(true, std::sync::atomic::Ordering::Relaxed);
}
