//! The process's state, and the way in to it.
//!
//! Until a copy is worth eliding there is no descriptor, thread or table, and a [`Pause`] takes the
//! process back to that.

mod child;
mod descriptors;
mod steps;

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize};

use rustix::io::Errno;
use rustix::mm::{self, Advice};
use rustix::process::{Resource, getrlimit};
use tasio_interpose::{borrows_memory, errno};

use self::child::ARE_SPANS_WITHHELD;
pub(crate) use self::child::restore_spans_in_child;
use self::descriptors::Descriptors;
pub(crate) use self::steps::Steps;
use crate::content::Content;
use crate::critical::Critical;
use crate::hints::{self, SpanMap};
use crate::index::{Index, Window};
use crate::policy::{self, Buffers, Cost};
use crate::signals::{self, alternate_stack};
use crate::space::{EVERYTHING, Space};
use crate::userfault::Userfault;
use crate::visit::{self, Visit};
use crate::{Range, handler, original, pages, persist, raw, threads};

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
/// False if the handler is neither running nor starting.
static MAY_BE_RUNNING: AtomicBool = AtomicBool::new(false);
static PAUSES: AtomicUsize = AtomicUsize::new(0);
static ENGINE: Critical<Engine> = Critical::new(Engine::new());

struct Engine {
    descriptors: Option<Descriptors>,
    /// The program may have given up the privilege to open it again.
    keep_descriptor: bool,
    /// Present exactly while the handler serves.
    running: Option<Running>,
    /// A page whose fault tells the handler to fill every span and end, or zero. Unlike a descriptor,
    /// the program cannot close it. The page after it is the fork barrier's.
    doorbell: usize,
}

struct Running {
    space: Space,
    buffers: Buffers,
    /// When to look for idle spans again.
    next_collection: u64,
}

impl Engine {
    const fn new() -> Self {
        Self { descriptors: None, keep_descriptor: false, running: None, doorbell: 0 }
    }

    /// Everything that is done under the lock goes through here.
    fn without_visitors<R>(&mut self, work: impl FnOnce(&mut Self) -> R) -> R {
        if let Some(running) = &mut self.running {
            running.space.index.close();
        }
        let result = work(self);
        if let (Some(running), Some(descriptors)) = (&mut self.running, &self.descriptors) {
            running.space.index.open(descriptors.spans.as_raw_fd());
        }
        result
    }

    fn start(&mut self, map: &'static SpanMap) {
        if self.running.is_some() {
            return;
        }
        // A pause does these two the other way round, so one always sees the other.
        MAY_BE_RUNNING.store(true, SeqCst);
        if !may_elide() || borrows_memory() {
            return;
        }
        self.forget_if_lost();
        if self.descriptors.is_none() {
            self.descriptors = open_or_turn_off();
        }
        let Some(descriptors) = &self.descriptors else { return };
        let Some([doorbell, barrier_page]) = prepare_doorbell(&mut self.doorbell) else { return };
        let (kernel, barrier) = (descriptors.kernel(), descriptors.barrier());
        if !(discard(&doorbell).is_ok()
            && kernel.register(&doorbell).is_ok()
            && barrier.is_none_or(|barrier| barrier.register(&barrier_page).is_ok())
            && handler::start(kernel, barrier))
        {
            self.descriptors = None;
            return turn_off(Off::NoThread);
        }
        policy::charge(Cost::Start);
        signals::catch(signals::DUMPING);
        alternate_stack::provide();
        ARE_SPANS_WITHHELD.store(barrier.is_none(), SeqCst);
        let space = Space::new(Index::default(), Some(map), barrier.is_none());
        self.running = Some(Running { space, buffers: Buffers::new(), next_collection: 0 });
    }

    fn forget_if_lost(&mut self) {
        self.descriptors = self.descriptors.take().and_then(Descriptors::unless_lost);
    }

    /// Fills every span, and leaves nothing registered and nobody waiting.
    fn stop(&mut self, kernel: Userfault<'_>, barrier: Option<Userfault<'_>>, mut faults: Vec<usize>) {
        let Some(Running { space, .. }) = &mut self.running else { return };
        // The handler's own descriptor cannot be lost. This fails only while it may have no more.
        while space.fill(kernel, &EVERYTHING).is_err() {
            raw::give_way(u32::MAX);
        }
        let _ = kernel.unregister(&pages::around(self.doorbell));
        let _ = barrier.map(|barrier| barrier.unregister(&pages::around(self.doorbell + pages::size())));
        let _ = space.catch_up(kernel);
        let _ = space.read_events(kernel, &mut faults);
        faults.into_iter().for_each(|address| kernel.wake(&pages::around(address)));
        while let Some(barrier) = barrier.filter(|barrier| barrier.probe() == Err(Errno::AGAIN)) {
            barrier.release_forks();
            raw::give_way(u32::MAX);
        }
        // Only closing the descriptor ends a registration that we have lost track of.
        self.keep_descriptor &= !space.has_strays;
        ARE_SPANS_WITHHELD.store(false, SeqCst);
        self.running = None;
        original::empty_pool();
    }

    fn serve(&mut self, kernel: Userfault<'_>, barrier: Option<Userfault<'_>>) -> Next {
        let Some(running) = &mut self.running else { return Next::Exit };
        let (doorbell, mut faults) = (pages::around(self.doorbell), Vec::new());
        let _ = running.space.read_events(kernel, &mut faults);
        // A fork reaches the barrier after its first event is read, and the reader fills the child under the lock.
        if let Some(barrier) = barrier {
            barrier.release_forks();
        }
        if faults.iter().any(|address| doorbell.contains(address)) {
            self.stop(kernel, barrier, faults);
            return Next::Exit;
        }
        let mut steps = Steps::new(running, kernel);
        faults.into_iter().for_each(|address| steps.serve_fault(address));
        steps.collect_idle();
        steps.enforce_limits();
        Next::Tick(if running.space.index.len() == 0 { 10 } else { 1 })
    }

    fn step<R>(&mut self, work: impl FnOnce(&mut Steps<'_>) -> R) -> Stepped<R> {
        let (Some(running), Some(descriptors)) = (&mut self.running, &self.descriptors) else {
            return Stepped { result: None, lost: false };
        };
        let mut steps = Steps::new(running, descriptors.kernel());
        policy::charge(Cost::Step);
        // A lone thread's changes of layout were all reported before its calls returned.
        let result = (threads::is_alone() || steps.has_descriptor()).then(|| work(&mut steps));
        steps.enforce_limits();
        Stepped { result, lost: steps.is_lost() }
    }
}

struct Stepped<R> {
    result: Option<R>,
    lost: bool,
}

impl<R> Stepped<R> {
    /// If our descriptor is lost the handler still has its own, and can fill everything.
    fn recover(self) -> Option<R> {
        if self.lost {
            drop(Pause::begin());
        }
        self.result
    }
}

fn open_or_turn_off() -> Option<Descriptors> {
    let opened = Descriptors::open();
    if let Err(Some(reason)) = opened {
        turn_off(reason);
    }
    opened.ok()
}

/// Maps the doorbell and the barrier's page if need be. Nobody serves a fault on the latter, so it is made present.
fn prepare_doorbell(address: &mut usize) -> Option<[Range; 2]> {
    if *address == 0 {
        *address = tasio_interpose::map_aside(2 * pages::size())?.expose_provenance();
    }
    let barrier_page = pages::around(*address + pages::size());
    // SAFETY: the page is ours, and not registered.
    unsafe { std::ptr::with_exposed_provenance_mut::<u8>(barrier_page.start).write_volatile(0) };
    Some([pages::around(*address), barrier_page])
}

fn discard(doorbell: &Range) -> Result<(), Errno> {
    let start = std::ptr::with_exposed_provenance_mut(doorbell.start);
    // SAFETY: the page is ours, and holds nothing.
    unsafe { mm::madvise(start, doorbell.len(), Advice::LinuxDontNeed) }
}

fn enter<R>(
    map: Option<&'static SpanMap>,
    work: impl FnOnce(&mut Engine, &'static SpanMap) -> R,
) -> Option<R> {
    let map = map.filter(|map| map.is_owned())?;
    Some(errno::preserved(|| ENGINE.enter(|engine| engine.without_visitors(|engine| work(engine, map)))))
}

/// Runs `work` under the lock, on an index that is up to date. `None` means that there are no spans.
pub(crate) fn step<R>(work: impl FnOnce(&mut Steps<'_>) -> R) -> Option<R> {
    enter(SpanMap::get(), |engine, _| engine.step(work))?.recover()
}

/// Like [`step`], for work that needs only the index and can be done twice. It rarely takes the lock.
#[inline]
pub(crate) fn glance<R>(work: impl Fn(&Index) -> R) -> Option<R> {
    SpanMap::get().filter(|map| map.is_owned())?;
    let attempt = visit::visit(|index, number| {
        // SAFETY: if the number is no longer ours, whatever has it refuses the request.
        let kernel = Userfault(unsafe { BorrowedFd::borrow_raw(number) });
        let is_current = || {
            policy::charge(Cost::Question);
            kernel.probe().is_ok()
        };
        policy::charge(Cost::Glance);
        (threads::is_alone() || is_current()).then(|| work(index))
    });
    match attempt {
        Visit::Done(Some(result)) if !policy::is_losing() => Some(result),
        // A loss is acted on under the lock.
        Visit::Done(_) | Visit::Closed => step(|steps| work(steps.index())),
        Visit::Evicted(_void, _old_index) => step(|steps| work(steps.index())),
    }
}

/// Like [`step`], but first starts the handler if it is not running and may.
pub(crate) fn start_and_step<R>(work: impl FnOnce(&mut Steps<'_>) -> R) -> Option<R> {
    let stepped = enter(SpanMap::get_or_create(), |engine, map| {
        engine.start(map);
        engine.step(work)
    });
    stepped?.recover()
}

/// Makes every copy that was skipped in the pages that `range` touches, and shuns them for a while.
pub(crate) fn settle(range: &Range) {
    if hints::may_be_elided(range) {
        step(|steps| steps.settle(range));
    }
}

/// Lets go of the originals behind freed memory. Its pages stay absent, for the next copy into them.
pub(crate) fn vacate(range: &Range) {
    let (nothing, now) = (Window::from(Content::vacant(range.len())), raw::now());
    if glance(|index| index.show(range, &nothing, usize::MAX, now)).flatten().is_none() {
        step(|steps| steps.assign(range.start, &nothing.content, std::slice::from_ref(range), &[]));
    }
}

/// Runs `work` while no thread is using the descriptor's number.
pub(crate) fn exclusively<R>(work: impl Fn() -> R) -> R {
    enter(SpanMap::get(), |_, _| work()).unwrap_or_else(work)
}

/// What the handler does after a round.
pub(crate) enum Next {
    /// Wait for a fault, for at most this many seconds.
    Tick(i64),
    Exit,
}

/// One round of the handler's work.
pub(crate) fn serve(kernel: Userfault<'_>, barrier: Option<Userfault<'_>>) -> Next {
    ENGINE.enter_as_handler(|engine| engine.without_visitors(|engine| engine.serve(kernel, barrier)))
}

/// While one of these exists there is no span and no handler.
pub(crate) struct Pause(());

impl Pause {
    pub(crate) fn begin() -> Self {
        PAUSES.fetch_add(1, SeqCst);
        Self::stop_handler()
    }

    /// A pause that makes no system call unless the handler is running. An idle descriptor stays open.
    pub(crate) fn begin_cheaply() -> Self {
        PAUSES.fetch_add(1, SeqCst);
        if MAY_BE_RUNNING.load(SeqCst) { Self::stop_handler() } else { Self(()) }
    }

    fn stop_handler() -> Self {
        // Nothing starts from here on, and whatever was starting has finished once we have had the lock.
        let Some(doorbell) =
            enter(SpanMap::get(), |engine, _| engine.running.is_some().then_some(engine.doorbell))
        else {
            return Self(());
        };
        if let Some(doorbell) = doorbell {
            // SAFETY: the doorbell stays mapped. The read returns when the handler has filled every span.
            unsafe { std::ptr::with_exposed_provenance::<u8>(doorbell).read_volatile() };
        }
        handler::join();
        enter(SpanMap::get(), |engine, _| {
            if !borrows_memory() {
                MAY_BE_RUNNING.store(false, SeqCst);
                engine.forget_if_lost();
                engine.descriptors.take_if(|_| !engine.keep_descriptor || is_off());
            }
        });
        Self(())
    }

    /// A pause for a call that may cost the process its privileges, so the descriptor is opened now.
    pub(crate) fn keeping_descriptor() -> Self {
        if !is_off() {
            enter(SpanMap::get_or_create(), |engine, _| {
                engine.keep_descriptor = true;
                if engine.descriptors.is_none() {
                    engine.descriptors = Descriptors::open().ok();
                }
            });
        }
        Self::begin()
    }

    /// Ends a pause that was forgotten.
    pub(crate) fn end() {
        // A child's count starts from zero, though its thread may be inside a pause.
        let _ = PAUSES.fetch_update(SeqCst, SeqCst, |pauses| pauses.checked_sub(1));
    }
}

impl Drop for Pause {
    fn drop(&mut self) {
        Self::end();
    }
}

fn turn_off(reason: Off) {
    let _ = OFF.compare_exchange(0, reason as u8, SeqCst, SeqCst);
}

/// Fills every span and stays out of the way from now on, making no further system call.
pub(crate) fn retire(reason: Off) {
    turn_off(reason);
    drop(Pause::begin());
    if matches!(reason, Off::Seccomp) {
        signals::withdraw();
    }
    if let Some(map) = SpanMap::get() {
        map.set_owned(false);
    }
}

/// Follows a change to one of the process's resource limits.
pub(crate) fn heed_limits() {
    if SpanMap::get().is_none() || is_off() || borrows_memory() {
        return;
    }
    if descriptors::is_memory_limited() {
        persist::finish();
        retire(Off::Memory);
    } else if getrlimit(Resource::Nofile).current.is_some_and(|limit| limit < handler::DESCRIPTORS_NEEDED) {
        drop(Pause::begin());
    }
}

pub(crate) fn is_off() -> bool {
    OFF.load(SeqCst) != 0
}

/// Whether new spans may be made.
pub(crate) fn may_elide() -> bool {
    !is_off() && PAUSES.load(SeqCst) == 0
}

/// Why zIO is off, or would have been had it been needed.
pub(crate) fn why_off() -> Option<&'static str> {
    if !is_off() && !descriptors::were_ever_opened() {
        open_or_turn_off();
    }
    REASONS.get(usize::from(OFF.load(SeqCst)).checked_sub(1)?).copied()
}

/// The parent's descriptor would act on the parent's memory, so the child starts from nothing.
pub(crate) fn reset_in_child() {
    PAUSES.store(0, SeqCst);
    MAY_BE_RUNNING.store(false, SeqCst);
    let Some(map) = SpanMap::get() else { return };
    handler::forget_in_child();
    // SAFETY: a child has one thread, and `fork` is never called under the lock.
    drop(unsafe { ENGINE.replace_in_child(Engine::new()) });
    map.set_owned(!is_off());
}
