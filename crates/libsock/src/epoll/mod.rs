//! `epoll`: the program's own kernel set, with the accelerated sockets kept beside it.
//!
//! A connection is only here, so `epoll_ctl` on one makes no system call. A listener, a socket that
//! has yet to connect, and a nested set are in the kernel's set as the program asked, and shadowed
//! here. The kernel's set also holds a doorbell, so that one sleep covers both.

mod control;
mod sets;
mod waiting;

pub(crate) use control::{Registration, after_kernel_control, control};
pub(crate) use sets::{expose, move_items, track};
pub(crate) use waiting::{Events, wait};
