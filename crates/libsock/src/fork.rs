//! `fork`: the child gets a session of its own, and a table rebuilt on it.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, MutexGuard};

use foldhash::HashMap;
use tasio_client::{Fork, Inheritance, Splice, Ticket};
use tasio_interpose::{Guard, errno, next};

use crate::client::CLIENT;
use crate::headroom::{Headroom, hold_hiding};
use crate::kernel::borrow;
use crate::object::{Epoll, Kind, Object, Spliced};
use crate::set_waiters::SetWaiters;
use crate::stats::Inherited;
use crate::table::{self, Tag};
use crate::takeover::Switching;
use crate::{cancel, deferred, entry, signals, thread, usage};

/// What is held from just before a fork until just after it.
struct Underway {
    switching: Switching,
    fork: Fork<'static>,
    stats: Inherited,
    headroom: Option<Headroom>,
    actions: MutexGuard<'static, ()>,
    hiding: MutexGuard<'static, ()>,
    guard: Guard,
}

tasio_interpose::initial_exec! {
    static UNDERWAY: Cell<*mut Underway>;
}

/// Registers the handlers, which must come before any other. They then run nearest to the fork, so
/// that the program's own handlers can use and close sockets.
pub(crate) fn start() {
    static STARTED: AtomicBool = AtomicBool::new(false);
    type Handler = extern "C" fn();
    if !STARTED.swap(true, Relaxed) {
        let register = next!(__register_atfork: fn(Handler, Handler, Handler, usize) -> c_int);
        // SAFETY: this is its signature, and the handlers are in a library that is never unloaded.
        unsafe { register(prepare, in_parent, in_child, 0) };
    }
}

pub(crate) extern "C" fn prepare() {
    // Asking also forgets an earlier `vfork`, which the child would take for its own beginning.
    let takes_part = entry::is_active() && !thread::is_vfork_child();
    let Some(guard) = takes_part.then(Guard::enter).flatten() else { return };
    errno::preserved(|| {
        let switching = Switching::lock();
        share_all();
        let mut fork = CLIENT.begin_fork();
        let has_connections = table::numbers().any(|fd| table::tag(fd) == Some(Tag::Stream));
        let headroom = (has_connections && !CLIENT.is_sandboxed()).then(Headroom::make).flatten();
        // Under a seccomp filter, nothing is risked for a child that has no connection to inherit.
        if has_connections || !CLIENT.is_sandboxed() {
            fork.pass_on_sockets();
        }
        let actions = signals::hold_actions();
        let underway = Box::new(Underway {
            switching,
            fork,
            stats: Inherited::take(),
            headroom,
            actions,
            hiding: hold_hiding(),
            guard,
        });
        deferred::block_until_exit();
        UNDERWAY.with(|slot| slot.set(Box::into_raw(underway)));
    });
}

/// Notes on each socket and epoll set that a child is about to hold it too.
fn share_all() {
    let mut ticket = None;
    for (fd, object) in table::distinct_objects() {
        match &object.kind {
            Kind::Unconnected(socket) => socket.is_shared.store(true, Relaxed),
            Kind::Epoll(epoll) => share_set(epoll),
            _ if CLIENT.is_sandboxed() => {}
            Kind::Kernel(candidate) => {
                candidate.share(borrow(fd), *ticket.get_or_insert_with(Ticket::unique))
            }
            Kind::Spliced(Spliced { splice, .. }) => {
                // With no earlier child, the only copy of its epoll items is about to be a fresh one.
                if splice.end().wants_room().is_some() && !splice.candidate().is_shared(splice.socket()) {
                    splice.end().set_wants_room(None);
                }
                splice.candidate().share(splice.socket(), *ticket.get_or_insert_with(Ticket::unique))
            }
            _ => {}
        }
    }
}

fn share_set(epoll: &Epoll) {
    epoll.note_fork();
    match epoll.waiters.get() {
        Some(waiters) => waiters.step_back(),
        None if CLIENT.shut_out().is_some() => {}
        None => _ = SetWaiters::new().map(|waiters| epoll.waiters.set(waiters)),
    }
}

fn finish(work: impl FnOnce(Fork<'static>, Inherited)) {
    let underway = UNDERWAY.with(Cell::take);
    if !underway.is_null() {
        // SAFETY: `prepare` leaked this box on this thread, and the slot no longer points to it.
        let Underway { switching, fork, stats, headroom, actions, hiding, guard } =
            *unsafe { Box::from_raw(underway) };
        drop(hiding);
        errno::preserved(|| {
            work(fork, stats);
            drop(headroom);
        });
        drop((switching, actions, guard));
        deferred::deliver();
    }
}

pub(crate) extern "C" fn in_parent() {
    finish(|_, _| ());
}

pub(crate) extern "C" fn in_child() {
    CLIENT.counts.reset();
    finish(|fork, stats| {
        stats.start_child();
        deferred::forget_in_child();
        cancel::reset_in_child();
        table::unlock_all();
        rebuild_table(fork.finish_in_child().as_mut());
    });
}

/// Replaces every object, since the parent's may be locked or counted by threads that are not here.
fn rebuild_table(mut inheritance: Option<&mut Inheritance>) {
    let mut successors: HashMap<*const Object, (Arc<Object>, Arc<Object>)> = HashMap::default();
    for fd in table::numbers() {
        let Some(old) = table::get(fd) else { continue };
        usage::renew(fd);
        let inherit = || (old.clone(), Object::new(inherit(&old.kind, inheritance.as_deref_mut()), old.ipv6));
        table::exchange(fd, Some(successors.entry(Arc::as_ptr(&old)).or_insert_with(inherit).1.clone()));
    }
    for (old, set) in successors.values() {
        set.is_spawned.store(old.is_spawned.load(Relaxed), Relaxed);
        // If another thread was in the middle of using a set, there is no telling what is in it.
        if let Some((old, new)) = old.epoll().zip(set.epoll())
            && let Some(old) = old.interest.try_lock()
        {
            *new.interest.lock() = old.inherit(|member| {
                let (_, successor) = successors.get(&std::ptr::from_ref(member))?;
                successor.join(set);
                Some(successor.clone())
            });
        }
    }
}

fn inherit(kind: &Kind, inheritance: Option<&mut Inheritance>) -> Kind {
    match kind {
        Kind::Unconnected(socket) => Kind::Unconnected(Box::new(socket.inherit())),
        Kind::Stream(connection) => Kind::Stream(connection.inherit(inheritance)),
        Kind::Listening { listening, port } => {
            Kind::Listening { listening: Box::new(listening.inherit(inheritance)), port: *port }
        }
        Kind::Kernel(candidate) => {
            // SAFETY: this is the child's only thread.
            unsafe { candidate.forget_last_splice() };
            Kind::Kernel(candidate.clone())
        }
        Kind::Spliced(spliced) => {
            // SAFETY: this is the child's only thread, and the parent's object is about to leave the table.
            let splice = unsafe { Splice::inherit(&spliced.splice) };
            Kind::Spliced(Spliced { splice, ..*spliced })
        }
        Kind::Ring(queue) => Kind::Ring(queue.clone()),
        Kind::Epoll(epoll) => {
            let child = Kind::epoll(epoll.number.load(Relaxed), epoll.is_foreign.load(Relaxed));
            if let Kind::Epoll(child) = &child {
                child.note_fork();
                child.is_inherited.store(true, Relaxed);
                child.is_parents.store(true, Relaxed);
                if let Some(waiters) = epoll.waiters.get() {
                    let _ = child.waiters.set(waiters.inherit());
                }
            }
            child
        }
    }
}
