//! The process's state, and the functions that take its lock.
//!
//! Until a copy is worth eliding there is no descriptor or thread, and a [`Pause`] takes the process back
//! to that.

mod child;
mod descriptors;
mod handler;
mod operations;
mod status;
mod steps;

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use rustix::io::Errno;
use rustix::mm::Advice;
use tasio_interpose::{borrows_memory, errno};

use self::child::MAY_HAVE_SPANS;
use self::descriptors::Descriptors;
pub(crate) use self::descriptors::is_memory_limited;
pub(crate) use self::handler::DESCRIPTORS_NEEDED;
use self::handler::Next;
pub(crate) use self::operations::{absent, consider_adopting, give_up, overwrite, settle, vacate};
pub(crate) use self::status::{Off, is_off, may_elide};
use self::status::{PAUSES, turn_off};
pub(crate) use self::steps::Steps;
use self::steps::{DescriptorState, Running};
use crate::mappings::decoy::Decoy;
use crate::range::{EVERYTHING, Range};
use crate::signals::{self, alternate_stack};
use crate::spans::lockless_read::{self, Attempt};
use crate::spans::{Busy, Index, Space, SpanMap, original};
use crate::stats::{self, Counter};
use crate::sys::critical::Critical;
use crate::sys::{Userfault, libraries, pages, raw};

/// False if the handler is neither running nor starting.
static MAY_BE_RUNNING: AtomicBool = AtomicBool::new(false);
// SAFETY: this is the only one.
static ENGINE: Critical<Engine> = unsafe { Critical::new(Engine::new()) };

struct Engine {
    descriptors: Option<Descriptors>,
    /// Whether the descriptors stay open during a pause, because the program may lose the right to open them.
    keep_descriptor: bool,
    /// Present exactly while the handler serves.
    running: Option<Running>,
    /// A page whose fault tells the handler to fill every span and end, or zero. Unlike a descriptor,
    /// the program cannot close it. The page after it is the fork barrier's.
    doorbell: usize,
    /// It outlasts a pause, since the program would map its memory in the decoy's place.
    decoy: Option<Decoy>,
}

impl Engine {
    const fn new() -> Self {
        Self { descriptors: None, keep_descriptor: false, running: None, doorbell: 0, decoy: None }
    }

    /// Runs `work`, and leaves the index open to lockless readers. Everything that is done under the lock goes through
    /// here.
    fn then_open<R>(&mut self, work: impl FnOnce(&mut Self) -> R) -> R {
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
        // This sets the flag and then reads the count of pauses. A pause does the reverse, so one sees the other.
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
        let kernel = descriptors.kernel();
        let barrier = descriptors.barrier();
        let mut decoy = None;
        if barrier.is_none() {
            self.decoy = self.decoy.or_else(Decoy::reserve);
            decoy = self.decoy;
            if decoy.is_none() {
                self.descriptors = None;
                return turn_off(Off::Memory);
            }
        }
        // SAFETY: the page is ours, and holds nothing.
        if !(unsafe { pages::advise(&doorbell, Advice::LinuxDontNeed) }.is_ok()
            && kernel.register(&doorbell).is_ok()
            && barrier.is_none_or(|barrier| barrier.register(&barrier_page).is_ok())
            && handler::start(kernel, barrier, serve))
        {
            self.descriptors = None;
            return turn_off(Off::NoThread);
        }
        signals::catch(signals::DUMPING);
        alternate_stack::provide();
        MAY_HAVE_SPANS.store(true, SeqCst);
        self.running = Some(Running::new(Space::new(Index::default(), Some(map), decoy)));
    }

    /// There must be no span.
    fn release_decoy(&mut self) {
        if let Some(decoy) = self.decoy.take() {
            // SAFETY: a child enters the engine only once that has been reset.
            unsafe { decoy.release() };
        }
    }

    fn forget_if_lost(&mut self) {
        self.descriptors = self.descriptors.take().and_then(Descriptors::unless_lost);
    }

    /// Fills every span, and leaves nothing registered and nobody waiting.
    fn stop(&mut self, kernel: Userfault<'_>, barrier: Option<Userfault<'_>>, mut faults: Vec<usize>) {
        let Some(Running { space, .. }) = &mut self.running else { return };
        // The handler's own descriptor cannot be lost, so this fails only while it has no number free for a child's.
        while space.fill(kernel, &EVERYTHING).is_err() {
            raw::yield_cpu(u32::MAX);
        }
        let _ = kernel.unregister(&pages::around(self.doorbell));
        if let Some(barrier) = barrier {
            let _ = barrier.unregister(&pages::around(self.doorbell + pages::size()));
        }
        let _ = space.catch_up(kernel);
        let _ = space.read_events(kernel, &mut faults);
        faults.into_iter().for_each(|address| kernel.wake(&pages::around(address)));
        while let Some(barrier) = barrier.filter(|barrier| barrier.probe() == Err(Errno::AGAIN)) {
            barrier.release_forks();
            raw::yield_cpu(u32::MAX);
        }
        // Only closing the descriptor ends a registration that we have lost track of.
        self.keep_descriptor &= !space.has_stray_registrations;
        MAY_HAVE_SPANS.store(false, SeqCst);
        self.running = None;
        original::empty_pool();
    }

    fn serve(&mut self, kernel: Userfault<'_>, barrier: Option<Userfault<'_>>) -> Next {
        let Some(running) = &mut self.running else { return Next::Exit };
        let doorbell = pages::around(self.doorbell);
        let mut faults = Vec::new();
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

    /// Gives the result of `work` if it ran, and what became known of the descriptor, unless there are no spans.
    fn step<R>(&mut self, work: impl FnOnce(&mut Steps<'_>) -> R) -> Option<(Option<R>, DescriptorState)> {
        let mut steps = Steps::new(self.running.as_mut()?, self.descriptors.as_ref()?.kernel());
        stats::add(Counter::Locks, 1);
        // With one thread, every change of layout was reported before the call that made it returned.
        let result = (libraries::is_single_threaded() || steps.has_descriptor()).then(|| work(&mut steps));
        steps.enforce_limits();
        Some((result, steps.descriptor))
    }
}

/// Finishes a step. If the program has closed the descriptor, the handler still has its own and fills everything.
fn recover<R>((result, descriptor): (Option<R>, DescriptorState)) -> Option<R> {
    if descriptor == DescriptorState::Lost {
        drop(Pause::begin());
    }
    result
}

fn open_or_turn_off() -> Option<Descriptors> {
    Descriptors::open().inspect_err(|&reason| turn_off(reason)).ok()?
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

fn enter<R>(
    map: Option<&'static SpanMap>,
    work: impl FnOnce(&mut Engine, &'static SpanMap) -> R,
) -> Option<R> {
    let map = map.filter(|map| map.is_owned())?;
    Some(errno::preserved(|| ENGINE.enter(|engine| engine.then_open(|engine| work(engine, map)))))
}

/// Reserves the decoy if spans would need one. Only the memory that the program maps from now on is behind it.
pub(crate) fn prepare_for_unreported_forks() {
    if descriptors::would_miss_forks() {
        enter(SpanMap::get_or_create(), |engine, _| engine.decoy = Decoy::reserve());
    }
}

/// Runs `work` under the lock, on an index that is up to date. `None` means that there are no spans.
pub(crate) fn step<R>(work: impl FnOnce(&mut Steps<'_>) -> R) -> Option<R> {
    enter(SpanMap::get(), |engine, _| engine.step(work))?.and_then(recover)
}

/// Like [`step`], for work that needs only the index and may be run twice. It rarely takes the lock.
#[inline]
pub(crate) fn read_index<R>(work: impl Fn(&Index) -> Result<R, Busy>) -> Option<R> {
    SpanMap::get_owned()?;
    let attempt = lockless_read::attempt(|index, number| {
        // SAFETY: if the number is no longer ours, whatever has it refuses the request.
        let kernel = Userfault(unsafe { BorrowedFd::borrow_raw(number) });
        if libraries::is_single_threaded() || kernel.probe().is_ok() { work(index) } else { Err(Busy) }
    });
    let under_lock = || step(|steps| work(steps.index()).ok())?;
    match attempt {
        Attempt::Done(Ok(result)) => Some(result),
        Attempt::Done(Err(Busy)) | Attempt::Closed => under_lock(),
        Attempt::Evicted(_void, _old_index) => under_lock(),
    }
}

/// Like [`step`], but first starts the handler if it is not running and may.
pub(crate) fn start_and_step<R>(work: impl FnOnce(&mut Steps<'_>) -> R) -> Option<R> {
    let stepped = enter(SpanMap::get_or_create(), |engine, map| {
        engine.start(map);
        engine.step(work)
    });
    stepped?.and_then(recover)
}

/// Runs `work` while no thread is using the descriptor's number.
pub(crate) fn exclusively<R>(work: impl Fn() -> R) -> R {
    let without_readers = |engine: &mut Engine, _| {
        if let Some(running) = &mut engine.running {
            running.space.index.close();
        }
        work()
    };
    enter(SpanMap::get(), without_readers).unwrap_or_else(work)
}

/// One round of the handler's work.
fn serve(kernel: Userfault<'_>, barrier: Option<Userfault<'_>>) -> Next {
    ENGINE.enter_as_handler(|engine| engine.then_open(|engine| engine.serve(kernel, barrier)))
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
        let doorbell = enter(SpanMap::get(), |engine, _| engine.running.is_some().then_some(engine.doorbell));
        let Some(doorbell) = doorbell else { return Self(()) };
        if let Some(doorbell) = doorbell {
            // SAFETY: the doorbell stays mapped. The read returns when the handler has filled every span.
            unsafe { std::ptr::with_exposed_provenance::<u8>(doorbell).read_volatile() };
        }
        handler::THREAD.join();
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
                    engine.descriptors = Descriptors::open().ok().flatten();
                }
            });
        }
        Self::begin()
    }

    /// A pause for a call that counts all of the address space against a limit, so the decoy is given up.
    pub(crate) fn without_decoy() -> Self {
        let pause = Self::begin();
        enter(SpanMap::get(), |engine, _| engine.release_decoy());
        pause
    }

    /// Ends a pause that was passed to `mem::forget`.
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

/// Fills every span and stays out of the way from now on, making no further system call.
pub(crate) fn retire(reason: Off) {
    turn_off(reason);
    drop(Pause::without_decoy());
    if matches!(reason, Off::Seccomp) {
        signals::withdraw();
    }
    if let Some(map) = SpanMap::get() {
        map.set_owned(false);
    }
}

/// In the child of a `fork` that bypassed libc, makes ordinary memory of the spans. Returns true if it had to map them.
#[inline]
pub(crate) fn restore_spans_in_child() -> bool {
    // SAFETY: nothing enters the engine in such a child. The skiplist can be read at any point of a change.
    child::has_parents_spans() && child::restore(|| Some(&unsafe { ENGINE.peek() }.running.as_ref()?.space))
}

/// Why zIO is off, or would have been had it been needed.
pub(crate) fn why_off() -> Option<&'static str> {
    if !is_off() && !descriptors::EVER_OPENED.load(SeqCst) {
        open_or_turn_off();
    }
    status::reason()
}

/// The parent's descriptor would act on the parent's memory, so the child starts from nothing.
pub(crate) fn reset_in_child() {
    PAUSES.store(0, SeqCst);
    MAY_BE_RUNNING.store(false, SeqCst);
    let Some(map) = SpanMap::get() else { return };
    handler::THREAD.forget_in_child();
    // SAFETY: a child has one thread, and `fork` is never called under the lock.
    unsafe {
        let decoy = ENGINE.peek().decoy.filter(|_| !is_off()).and_then(|_parents| Decoy::reserve());
        ENGINE.reset_in_child(Engine { decoy, ..Engine::new() });
    }
    map.set_owned(!is_off());
}
