//! Members that move between the kernel's half of a set and the library's.
//!
//! A `fork` shares the kernel's half, and copies the library's. The copies stay alike, because a member that both
//! processes hold goes back to the kernel before either changes its item in any way but `EPOLLOUT`, which is shared. The
//! first holder to give it back restores its items there, for all of them.

use std::ffi::c_int;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, EPOLLONESHOT};
use rustix::io::fcntl_dupfd_cloexec;
use rustix::net::sockopt;
use smallvec::SmallVec;
use tasio_client::Fallback;
use tasio_client::epoll::{DOORBELL, Item};
use tasio_queues::Stage;

use super::Registration;
use super::sets::number_of;
use crate::client::CLIENT;
use crate::kernel::{self, borrow};
use crate::object::{Epoll, Object};
use crate::table;

const OUT: u32 = libc::EPOLLOUT.cast_unsigned();

/// The spare numbers for items whose own have been closed start here, and there are as many.
const SPARE_NUMBERS: c_int = 256;

/// A set's registered members, each with the number by which it was added.
pub(crate) fn members(set: &Object) -> Vec<(c_int, Arc<Object>)> {
    let Some(interest) = set.epoll().map(|epoll| epoll.interest.lock()) else { return Vec::new() };
    interest.items().filter(|item| item.is_registered).map(|item| (item.fd, item.member.clone())).collect()
}

/// Whether a process that has this forked set too may be using this spliced member there.
pub(crate) fn is_shared_member(set: &Object, member: &Object) -> bool {
    let is_foreign = set.epoll().is_none_or(|epoll| epoll.is_foreign.load(Relaxed));
    member.splice().is_some_and(|splice| {
        is_foreign || splice.end().has(Stage::REGISTERED) || splice.candidate().is_shared(splice.socket())
    })
}

/// Tells the other holders whether a spliced member's item is about to wait for room. It is true if nothing else changes,
/// so that their copies stay right. Servers make that change all the time, also while a child writes a snapshot.
pub(crate) fn share_change(set: &Object, member: &Object, call: Registration) -> bool {
    let Some((epoll, splice)) = set.epoll().zip(member.splice()) else { return false };
    let is_alike = |item: &Item<Object>| {
        (item.fd, item.data, item.events | OUT) == (call.fd, call.data, call.events | OUT)
            && !item.is_one_shot()
    };
    let is_toggle = call.operation == EPOLL_CTL_MOD
        && !epoll.is_parents.load(Relaxed)
        && !epoll.is_foreign.load(Relaxed)
        && member.epolls().len() == 1
        && epoll.interest.lock().items_of(member).map(is_alike).eq([true]);
    if is_toggle {
        splice.end().set_wants_room(Some(call.events & OUT != 0));
    }
    // A holder seals the rings before it reads that.
    is_toggle && !splice.is_sealed()
}

fn is_rearmed(set: &Object, rearmed: Option<c_int>) -> bool {
    rearmed.is_some_and(|fd| std::ptr::eq(table::identity(fd), set))
}

/// Fails if the library could not take over all of a kernel connection's items. Its error is the reason, if that lasts.
pub(crate) fn check_items(
    socket: &Object,
    numbers: &[c_int],
    rearmed: Option<c_int>,
) -> Result<(), Option<Fallback>> {
    for set in socket.epolls() {
        let Some(epoll) = set.epoll().filter(|_| !set.is_closed()) else { continue };
        for item in epoll.interest.lock().items_of(socket) {
            // The kernel deletes an item only by the number that it was added under.
            if epoll.is_foreign.load(Relaxed) || !numbers.contains(&item.fd) {
                return Err(Some(Fallback::Bypassed));
            }
            if epoll.may_be_waited_on_elsewhere() || item.is_one_shot() && !is_rearmed(&set, rearmed) {
                return Err(None);
            }
        }
    }
    Ok(())
}

fn add_to_kernel(epoll: &Epoll, epoll_fd: c_int, item: &Item<Object>, fd: c_int) {
    let (events, data) = if item.is_armed {
        let is_copy = epoll.is_parents.load(Relaxed);
        let wants_room =
            item.member.splice().filter(|_| is_copy).and_then(|splice| splice.end().wants_room());
        (
            wants_room
                .map_or(item.events, |wants| if wants { item.events | OUT } else { item.events & !OUT }),
            item.data,
        )
    } else {
        // The kernel has no way to add an item disarmed, and reports its hang-up. The library drops that event.
        let is_filtered = !epoll.is_foreign.load(Relaxed) && CLIENT.shut_out().is_none();
        (EPOLLONESHOT.cast_unsigned(), if is_filtered { DOORBELL } else { item.data })
    };
    // An item outlives the number that it was added under, and any other number will then do.
    let is_gone = sockopt::socket_cookie(borrow(item.fd)) != sockopt::socket_cookie(borrow(fd));
    let spare = is_gone
        .then(|| fcntl_dupfd_cloexec(borrow(fd), SPARE_NUMBERS + item.fd % SPARE_NUMBERS).ok())
        .flatten();
    let fd = spare.as_ref().map_or(if is_gone { fd } else { item.fd }, AsRawFd::as_raw_fd);
    let _ = kernel::epoll_ctl(epoll_fd, EPOLL_CTL_ADD, fd, events, data);
}

/// Deletes a socket's items from the kernel's sets, while it is still at its numbers. If one is not there, the program
/// has changed a set unseen, and this changes nothing.
pub(crate) fn leave_kernel(socket: &Object) -> bool {
    let mut deleted = SmallVec::<[_; 2]>::new();
    for set in socket.epolls() {
        let Some(epoll) = set.epoll().filter(|_| !set.is_closed()) else { continue };
        let epoll_fd = number_of(&set);
        for item in epoll.interest.lock().items_of(socket) {
            if kernel::epoll_ctl(epoll_fd, EPOLL_CTL_DEL, item.fd, 0, 0).is_err() {
                for (epoll_fd, fd, events, data) in deleted {
                    let _ = kernel::epoll_ctl(epoll_fd, EPOLL_CTL_ADD, fd, events, data);
                }
                return false;
            }
            deleted.push((epoll_fd, item.fd, item.events, item.data));
        }
    }
    true
}

/// Moves a socket's registrations over as it becomes another kind, or the kernel's alone.
pub(crate) fn move_items(sets: &[Arc<Object>], old: &Object, new: Option<&Arc<Object>>) {
    let mut has_restored_shared = false;
    for set in sets {
        let Some(epoll) = set.epoll() else { continue };
        let epoll_fd = number_of(set);
        let mut interest = epoll.interest.lock();
        for mut item in interest.remove_all(old).into_iter().filter(|item| item.is_registered) {
            match (old.is_accelerated(), new) {
                (false, Some(new)) if new.connection().is_some() => {
                    _ = kernel::epoll_ctl(epoll_fd, EPOLL_CTL_DEL, item.fd, 0, 0)
                }
                // A one-shot item is taken over only as it is about to be armed.
                (false, Some(new)) if new.splice().is_some() => item.is_armed = !item.is_one_shot(),
                (true, new) if !new.is_some_and(|new| new.is_accelerated()) && !item.is_restored() => {
                    let fd = old.splice().map_or(item.fd, |splice| splice.socket().as_raw_fd());
                    add_to_kernel(epoll, epoll_fd, &item, fd);
                    has_restored_shared |= interest.is_forked();
                }
                _ => {}
            }
            if let Some(new) = new {
                new.join(set);
                interest.replace(&item, new, borrow(epoll_fd));
            }
        }
        interest.settle();
    }
    if let Some(splice) = old.splice().filter(|_| has_restored_shared) {
        splice.end().reach(Stage::REGISTERED);
    }
}

/// Puts a set's spliced members back in the kernel's half, from a `vfork` child that has given them back and has the set
/// at `epoll_fd`. Its parent finds them restored.
pub(crate) fn restore_from_vfork_child(set: &Object, epoll_fd: c_int) {
    let Some(epoll) = set.epoll() else { return };
    let interest = epoll.interest.lock();
    for item in interest.items().filter(|item| item.is_registered && !item.is_restored()) {
        if let Some(splice) = item.member.splice().filter(|splice| splice.is_given_back()) {
            add_to_kernel(epoll, epoll_fd, item, splice.socket().as_raw_fd());
            splice.end().reach(Stage::REGISTERED);
        }
    }
    interest.release_in_vfork_child(borrow(epoll_fd));
}
