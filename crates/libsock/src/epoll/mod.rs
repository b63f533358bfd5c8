//! `epoll`: the program's own kernel set, with the accelerated sockets kept beside it.
//!
//! An accelerated connection is only here, so `epoll_ctl` on one makes no system call. Any other
//! socket and a nested set are in the kernel's set as the program asked, and shadowed
//! here. The kernel's set also holds a doorbell, so that one sleep covers both.

mod control;
mod members;
mod sets;
mod waiting;

pub(crate) use control::{Registration, after_kernel_control, control};
pub(crate) use members::{
    check_items, is_shared_member, leave_kernel, members, move_items, restore_from_vfork_child, share_change,
};
pub(crate) use sets::{expose, is_forked, release, track};
pub(crate) use waiting::{Events, wait};
