//! The accelerated half of an epoll set, with Linux's order of events, edges and one-shot items.
//!
//! The adapter keeps the kernel's half. That holds a doorbell too, so that one sleep covers both.

mod interest;
mod item;
mod kernel_share;
mod kernel_sockets;
mod poll_backoff;
mod waiters;

pub use interest::{Interest, Wakers};
pub use item::{Item, Member, Role};
pub use kernel_share::KernelShare;
pub use kernel_sockets::KERNEL_SOCKETS;
pub use waiters::{DOORBELL, Waiters};
