//! `fork`: the child gets a session of its own, and a table rebuilt on it.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, MutexGuard};

use foldhash::HashMap;
use tasio_client::{Attachment, Fork, Inheritance, Session, lock};
use tasio_interpose::{Guard, errno, next};

use crate::headroom::Headroom;
use crate::object::{Kind, Object, Stream};
use crate::service::{self, LINK, Link};
use crate::table::{self, Tag};
use crate::{cancel, epoll, report, signals, thread};

/// What is held from just before a fork until just after it.
struct Underway {
    link: MutexGuard<'static, Link>,
    child: Child,
    headroom: Option<Headroom>,
    actions: MutexGuard<'static, ()>,
    guard: Guard,
}

enum Child {
    DetachedFlow,
    Attached(Attachment),
    Forked(Fork),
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
    let Some(guard) = (crate::is_active() && !thread::is_vfork_child()).then(Guard::enter).flatten() else {
        return;
    };
    errno::preserved(|| {
        let link = lock(&LINK);
        let has_connections = survey_table();
        // Under a system-call filter, nothing is risked for a child that has no socket to inherit.
        let needless = service::is_confined() && !has_connections;
        let headroom = has_connections.then(Headroom::make).flatten();
        let child = match &*link {
            Link::Attached(attachment) if !needless => attachment.derive().map(Child::Attached),
            Link::Open(session) if !needless => session.prepare_fork().map(Child::Forked),
            _ => None,
        };
        let child = child.unwrap_or(Child::DetachedFlow);
        let underway = Box::new(Underway { link, child, headroom, actions: signals::hold_actions(), guard });
        signals::block_until_exit();
        UNDERWAY.with(|slot| slot.set(Box::into_raw(underway)));
    });
}

/// Marks the unconnected sockets as shared, and says whether there are any connections.
fn survey_table() -> bool {
    for object in table::numbers().filter(|&fd| table::tag(fd) == Some(Tag::Fresh)).filter_map(table::get) {
        if let Kind::Fresh(fresh) = &object.kind {
            fresh.shared.store(true, Relaxed);
        }
    }
    table::numbers().any(|fd| table::tag(fd) == Some(Tag::Stream))
}

fn finish(work: impl FnOnce(&mut Link, Child)) {
    let underway = UNDERWAY.with(Cell::take);
    if !underway.is_null() {
        // SAFETY: `prepare` leaked this box on this thread, and the slot no longer points to it.
        let Underway { mut link, child, headroom, actions, guard } = *unsafe { Box::from_raw(underway) };
        errno::preserved(|| {
            work(&mut link, child);
            drop(headroom);
        });
        drop((link, actions, guard));
        signals::deliver();
    }
}

pub(crate) extern "C" fn in_parent() {
    finish(|_, _| ());
}

pub(crate) extern "C" fn in_child() {
    report::reset();
    finish(|link, child| {
        signals::forget_in_child();
        cancel::reset_in_child();
        table::unlock_all();
        let parent = match std::mem::replace(link, Link::DetachedFlow(None)) {
            Link::Open(session) => Some(session),
            _ => None,
        };
        parent.iter().for_each(|session| session.abandon());
        let mut inheritance = open_link(link, child, parent.as_ref());
        rebuild_table(inheritance.as_mut());
    });
}

fn open_link(link: &mut Link, child: Child, parent: Option<&Arc<Session>>) -> Option<Inheritance> {
    let attachment = match child {
        Child::DetachedFlow => return None,
        Child::Attached(attachment) => Ok(attachment),
        Child::Forked(fork) => fork.into_attachment(),
    };
    let inheritance = attachment.map(|attachment| *link = Link::Attached(attachment)).err()?.open(parent?)?;
    *link = Link::Open(inheritance.session().clone());
    Some(inheritance)
}

/// Replaces every object, since the parent's may be locked or counted by threads that are not here.
fn rebuild_table(mut inheritance: Option<&mut Inheritance>) {
    let mut successors: HashMap<*const Object, (Arc<Object>, Arc<Object>)> = HashMap::default();
    for fd in table::numbers() {
        let Some(old) = table::get(fd) else { continue };
        let inherit = || (old.clone(), Object::new(inherit(&old.kind, inheritance.as_deref_mut())));
        table::exchange(fd, Some(successors.entry(Arc::as_ptr(&old)).or_insert_with(inherit).1.clone()));
    }
    for (old, new) in successors.values() {
        epoll::inherit_items(old, new, |member| {
            successors.get(&std::ptr::from_ref(member)).map(|(_, new)| new.clone())
        });
    }
}

fn inherit(kind: &Kind, inheritance: Option<&mut Inheritance>) -> Kind {
    match kind {
        Kind::Fresh(fresh) => Kind::Fresh(Box::new(fresh.inherit())),
        Kind::Stream(stream) => {
            Kind::Stream(Stream::new(stream.connection.inherit(inheritance), stream.ipv6))
        }
        Kind::Listening(listening) => Kind::Listening(Box::new(listening.inherit(inheritance))),
        Kind::Epoll(epoll) => Kind::Epoll(Box::new(epoll::Epoll::new(epoll.last_number()))),
    }
}
