//! What each descriptor number stands for.
//!
//! An entry is an `Arc` with its kind in the pointer's low bits. An exported function tells with one load that a
//! descriptor is not ours. Neighbouring entries share a cache line, so their locks are elsewhere, in [`slots`].

use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize};

use tasio_interpose::is_single_threaded;

use crate::object::{Kind, Object};
use crate::outcome::{Outcome, Stop};
use crate::wait::Interruptible;
use crate::{kernel, slots, stats};

/// Linux's default for `fs.nr_open`. Untouched entries take no memory.
pub(crate) const SIZE: usize = 1 << 20;

const TAG: usize = 0b0111;
const _: () = assert!(align_of::<Object>() > TAG);

tasio_interpose::sparse! {
    static ENTRIES: [AtomicUsize; SIZE] = [const { AtomicUsize::new(0) }; SIZE];
}

/// No entry at or past this number has ever been used.
static END: AtomicI32 = AtomicI32::new(0);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tag {
    Unconnected,
    Kernel,
    Spliced,
    Stream,
    Listening,
    Epoll,
    Ring,
}

impl Tag {
    /// Whether a take-over or its end could change the file at the number.
    #[inline(always)]
    pub(crate) fn may_change(self) -> bool {
        matches!(self, Self::Unconnected | Self::Kernel | Self::Spliced)
    }
}

#[inline(always)]
fn entry(fd: c_int) -> Option<&'static AtomicUsize> {
    ENTRIES.get(fd.cast_unsigned() as usize)
}

/// Whether this number can have an entry.
pub(crate) fn fits(fd: c_int) -> bool {
    entry(fd).is_some()
}

#[inline(always)]
pub(crate) fn tag(fd: c_int) -> Option<Tag> {
    use Tag::{Epoll, Kernel, Listening, Ring, Spliced, Stream, Unconnected};
    let word = entry(fd)?.load(Relaxed);
    (word != 0).then(|| [Unconnected, Kernel, Spliced, Stream, Listening, Epoll, Ring, Ring][word & TAG])
}

/// Like [`tag`], but waits for another thread's `connect`. The peer can see the connection before that call has
/// changed the entry, and the kernel's socket would still say that it is not connected.
#[inline(always)]
pub(crate) fn settled_tag(fd: c_int) -> Option<Tag> {
    #[cold]
    fn await_connect(fd: c_int) -> Option<Tag> {
        crate::entry::inside(|| {
            while get(fd).is_some_and(|socket| socket.is_connecting.load(Acquire)) {
                pause();
            }
        });
        tag(fd)
    }
    match tag(fd) {
        Some(Tag::Unconnected) => await_connect(fd),
        other => other,
    }
}

fn encode(object: Arc<Object>) -> usize {
    let tag = match object.kind {
        Kind::Unconnected(_) => Tag::Unconnected,
        Kind::Kernel(_) => Tag::Kernel,
        Kind::Spliced(_) => Tag::Spliced,
        Kind::Stream(_) => Tag::Stream,
        Kind::Ring(_) => Tag::Ring,
        Kind::Listening { .. } => Tag::Listening,
        Kind::Epoll(_) => Tag::Epoll,
    };
    Arc::into_raw(object).expose_provenance() | tag as usize
}

#[inline(always)]
fn pointer(word: usize) -> *const Object {
    std::ptr::with_exposed_provenance(word & !TAG)
}

/// Does something to a number's entry under its lock, which is held for a few instructions.
#[inline(always)]
fn locked<T>(fd: c_int, work: impl FnOnce() -> T) -> T {
    let is_locked = &slots::of(fd).is_locked;
    while is_locked.swap(true, Acquire) {
        back_off(is_locked);
    }
    let result = work();
    is_locked.store(false, Release);
    result
}

/// Sleeps for as short a time as the kernel will, so that another thread can finish.
#[cold]
pub(crate) fn pause() {
    let _ = rustix::event::poll(&mut [], Some(&rustix::event::Timespec { tv_sec: 0, tv_nsec: 1 }));
}

#[cold]
fn back_off(is_locked: &AtomicBool) {
    if (0..200).all(|_| is_locked.load(Relaxed)) {
        pause();
    }
}

#[inline(always)]
pub(crate) fn get(fd: c_int) -> Option<Arc<Object>> {
    let entry = entry(fd).filter(|entry| entry.load(Relaxed) != 0)?;
    locked(fd, || {
        let word = entry.load(Relaxed);
        // SAFETY: the entry owns a count, which cannot be given up while it is locked.
        (word != 0).then(|| unsafe {
            Arc::increment_strong_count(pointer(word));
            Arc::from_raw(pointer(word))
        })
    })
}

/// Shows `work` what a number stands for. In a process of one thread that spares three locked
/// instructions.
///
/// # Safety
/// `work` neither changes that number's entry nor lets a signal handler run.
#[inline(always)]
pub(crate) unsafe fn with<T>(fd: c_int, work: impl FnOnce(Option<&Arc<Object>>) -> T) -> T {
    let word = entry(fd).map_or(0, |entry| entry.load(Relaxed));
    let is_alone = word != 0 && is_single_threaded();
    // SAFETY: the entry's count keeps the object, and nothing can give that up until `work` returns.
    let borrowed = is_alone.then(|| ManuallyDrop::new(unsafe { Arc::from_raw(pointer(word)) }));
    let counted = if is_alone { None } else { get(fd) };
    work(borrowed.as_deref().or(counted.as_ref()))
}

/// The address of what a number stands for. It can be compared, and takes no count.
#[inline(always)]
pub(crate) fn identity(fd: c_int) -> *const Object {
    pointer(entry(fd).map_or(0, |entry| entry.load(Relaxed)))
}

/// Changes what a number stands for, and gives what it stood for, with its descriptor not yet uncounted.
pub(crate) fn exchange(fd: c_int, object: Option<Arc<Object>>) -> Option<Arc<Object>> {
    let entry = entry(fd).filter(|entry| object.is_some() || entry.load(Relaxed) != 0)?;
    if let Some(object) = &object {
        object.descriptors.fetch_add(1, Relaxed);
        if END.load(Relaxed) <= fd {
            END.fetch_max(fd + 1, Relaxed);
        }
    }
    let new = object.map_or(0, encode);
    let old = locked(fd, || {
        let old = entry.load(Relaxed);
        entry.store(new, Release);
        old
    });
    // SAFETY: the entry's count passes to the caller.
    (old != 0).then(|| unsafe { Arc::from_raw(pointer(old)) })
}

/// Makes a number stand for another file, and lets go of what it stood for.
pub(crate) fn set(fd: c_int, object: Option<Arc<Object>>) {
    stats::close(fd);
    replace(fd, object);
}

/// The same, for a socket that has only changed its kind.
pub(crate) fn replace(fd: c_int, object: Option<Arc<Object>>) {
    object.as_ref().inspect(|object| object.publish(fd));
    if let Some(old) = exchange(fd, object) {
        old.close_descriptor();
    }
}

/// Like [`set`] with nothing, unless another thread has put something else at the number.
pub(crate) fn clear_if(fd: c_int, object: &Object) {
    let Some(entry) = entry(fd) else { return };
    let cleared = locked(fd, || std::ptr::eq(identity(fd), object).then(|| entry.swap(0, Release)));
    if let Some(old) = cleared {
        stats::close(fd);
        // SAFETY: the entry's count passes to this value.
        unsafe { Arc::from_raw(pointer(old)) }.close_descriptor();
    }
}

/// Closes a number that has an entry.
///
/// The entry goes first, since the number can be reused as soon as the kernel has closed it. The object goes last,
/// since the service may ask the kernel whether the socket is still open.
pub(crate) fn close(fd: c_int) -> Outcome<usize> {
    let object = exchange(fd, None).ok_or(Stop::Pass)?;
    stats::close(fd);
    if object.candidate().is_some() && object.descriptor_count() == 1 {
        object.leave(fd, true);
    }
    let result = kernel::close(fd);
    object.close_descriptor();
    if let Some(connection) = object.connection().filter(|_| object.is_closed()) {
        connection.linger::<Interruptible>();
    }
    Ok(result?)
}

/// The numbers that have an entry.
pub(crate) fn numbers() -> impl Iterator<Item = c_int> {
    (0..end()).filter(|&fd| tag(fd).is_some())
}

/// The objects of one kind, each with a number that stands for it.
pub(crate) fn objects(kind: Tag) -> impl Iterator<Item = (c_int, Arc<Object>)> {
    (0..end()).filter(move |&fd| tag(fd) == Some(kind)).filter_map(|fd| Some((fd, get(fd)?)))
}

/// Every object once, with a number that stands for it.
pub(crate) fn distinct_objects() -> impl Iterator<Item = (c_int, Arc<Object>)> {
    let mut duplicated = foldhash::HashSet::default();
    let all = numbers().filter_map(|fd| Some((fd, get(fd)?)));
    all.filter(move |(_, object)| object.descriptor_count() == 1 || duplicated.insert(Arc::as_ptr(object)))
}

/// One more than the highest number that has ever had an entry.
pub(crate) fn end() -> c_int {
    END.load(Relaxed)
}

/// The numbers that stand for `object`. If `hint` is the only one, nothing is searched.
pub(crate) fn numbers_of(object: &Object, hint: c_int) -> impl Iterator<Item = c_int> {
    let is_it = |fd: &c_int| std::ptr::eq(identity(*fd), object);
    let only = is_it(&hint) && object.descriptors.load(Relaxed) == 1;
    (if only { hint..hint + 1 } else { 0..end() }).filter(is_it)
}

/// In a forked child, frees the locks of threads that it does not have.
pub(crate) fn unlock_all() {
    for slot in (0..end()).map(slots::of).filter(|slot| slot.is_locked.load(Relaxed)) {
        slot.is_locked.store(false, Relaxed);
    }
}
