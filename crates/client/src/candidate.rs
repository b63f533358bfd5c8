//! A connection that the kernel has opened, and the steps by which it comes to be spliced.
//!
//! It is spliced only once it has been used enough to repay that, and only if the client sees all of its use: no other
//! process holds it, the client's byte counts equal the kernel's, and the program waits for it through the client.

use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, Weak};

use rustix::fs::{OFlags, fcntl_getfl};
use tasio_queues::control::{Refusal, Traffic};
use tasio_queues::stats::{Cause, OptionName};
use tasio_queues::{Stage, Terms};

use crate::budget::{Budget, FREEZES, SPLICES};
use crate::fallback::Tally;
use crate::holders::{Holders, Ticket, Transit};
use crate::kernel::{Opener, Totals, has_loopback_peer};
use crate::messages::MessageScore;
use crate::splice::{Grant, Offer, Outcome, Unmatched};
use crate::{Client, Fallback, KeptFd, RingSearch, Splice, Urgency, coarse_now, options};

/// A call counts once more for each so many bytes, whose copies a splice halves.
const BYTES_PER_CALL: usize = 64 << 10;
/// How many calls must agree with the kernel's counts, after a time in which others may have used the socket.
const CALLS_TO_VERIFY: u64 = 8;
/// The most calls between two reviews.
const MAX_GAP: u64 = 1024;
/// The same while the peer may join at any moment. It then waits for this end for only a few hundred calls of its own. This
/// holds under `tasio off` too, so that `tasio on` soon takes effect.
const MAX_GAP_WITH_A_GRANT: u64 = 32;
/// A splice that ends before it has moved this many bytes doubles the wait for the next, up to the limit.
const BYTES_OF_A_GOOD_SPLICE: u64 = 16 << 10;
const MAX_DOUBLINGS: u32 = 10;
/// A splice on the device doubles it if it ends within this time, since each freeze and each thaw is a pause.
const MILLIS_OF_A_GOOD_FREEZE: u64 = 1000;
/// A connection whose other end has not been offered after both of these is taken to lead to another host.
const CALLS_FOR_A_MATCH: u64 = 4096;
const MILLIS_FOR_A_MATCH: u64 = 10_000;
/// A service that has not taken a connection onto its device is asked again after this long, which doubles.
const MILLIS_BEFORE_ASKING_AGAIN: u64 = 250;
const NO_ROUTE: Fallback = Fallback::Refused(Refusal::NoRoute);

/// One of a connection's two directions, as one end sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// The bytes that it reads.
    In,
    /// The bytes that it writes.
    Out,
}

/// What a review has found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Review {
    /// The connection stays with the kernel for now.
    Wait,
    /// It can be [taken over](Candidate::take_over).
    Ready,
    /// It stays with the kernel for good.
    Never,
}

#[derive(Default)]
enum Step {
    #[default]
    Idle,
    Offered(Offer),
    Unmatched(Unmatched),
    Granted(Grant),
}

#[derive(Default)]
struct Plan {
    step: Step,
    /// The count of calls when this step began.
    since: u64,
    /// How many bytes the kernel has counted beyond the client, in each direction.
    unseen: [u64; 2],
    /// How many requests the hidden rings have had, and how many bytes had been read when that count was first seen.
    ring_sample: Option<(u64, u64)>,
    /// The last splice, in which a thread may still be blocked.
    last: Weak<Splice>,
    doublings: u32,
    /// What the last offer said of the traffic, and how many in a row have not been granted.
    offered: Option<Traffic>,
    refusals: u32,
    /// When the last splice began, by the coarse clock.
    spliced_at: u64,
    /// The budget that is to hear how long the connection lasted, if it was offered and may have been granted.
    budget: Option<&'static Budget>,
}

/// What the client keeps beside a kernel connection, from its opening to its close.
pub struct Candidate {
    pub(crate) holders: Holders,
    pub(crate) tally: Tally,
    /// The bytes that the client has seen go through the kernel, and those that splices have carried.
    seen: [AtomicU64; 2],
    carried: [AtomicU64; 2],
    calls: AtomicU64,
    messages: MessageScore,
    next_review: AtomicU64,
    /// Whether bytes may have moved that `seen` was never going to count.
    has_lost_count: AtomicBool,
    has_waited: AtomicBool,
    has_polled: AtomicBool,
    is_ready: AtomicBool,
    is_forbidden: AtomicBool,
    /// Only ever tried, since a forked child may find it locked for good.
    plan: Mutex<Plan>,
}

impl Client {
    /// Starts following a connection that the kernel has opened, for this `reason`. If it can never be spliced, it is
    /// only counted, and the error says why.
    pub fn follow(&self, opener: Opener, reason: Fallback) -> Result<Arc<Candidate>, Fallback> {
        let reason = self.shut_out().unwrap_or(reason);
        if reason.is_final() {
            self.count_fallback(reason);
            return Err(reason);
        }
        let reason = if reason == Fallback::OtherNamespace { Fallback::ShortLived } else { reason };
        Ok(Candidate::new(self, Holders::new(opener), self.counts.open_tally(reason)))
    }

    /// Starts following a connection that has come by `exec` or `SCM_RIGHTS`, if all its holders so far had the client.
    pub fn follow_received(&self, socket: BorrowedFd<'_>, transit: Transit) -> Option<Arc<Candidate>> {
        let holders = Holders::adopt(socket, transit).filter(|_| self.shut_out().is_none())?;
        let candidate = Candidate::new(self, holders, Tally::default());
        candidate.has_lost_count.store(true, Relaxed);
        Some(candidate)
    }
}

impl Candidate {
    fn new(client: &Client, holders: Holders, tally: Tally) -> Arc<Self> {
        Arc::new(Self {
            holders,
            tally,
            seen: Default::default(),
            carried: Default::default(),
            calls: AtomicU64::new(0),
            messages: MessageScore::default(),
            next_review: AtomicU64::new(if client.is_eager() { 0 } else { SPLICES.calls_before }),
            has_lost_count: false.into(),
            has_waited: false.into(),
            has_polled: false.into(),
            is_ready: false.into(),
            is_forbidden: false.into(),
            plan: Mutex::default(),
        })
    }

    /// Notes a call that has moved this many bytes through the kernel.
    #[inline]
    pub fn note(&self, socket: BorrowedFd<'_>, direction: Direction, bytes: usize) {
        self.seen[direction as usize].fetch_add(bytes as u64, Relaxed);
        self.calls.store(self.calls.load(Relaxed) + 1 + (bytes / BYTES_PER_CALL) as u64, Relaxed);
        self.messages.note(direction, bytes);
        self.stay(socket);
    }

    /// Notes that the program waits for the socket in a way that the client can serve.
    #[inline]
    pub fn note_wait(&self) {
        self.has_waited.store(true, Relaxed);
    }

    /// Notes that the program will send or receive large messages, so that no run of small ones moves it to a device.
    pub fn expect_bulk(&self) {
        self.messages.expect_bulk();
    }

    /// Notes one `poll` or `select`. Each step needs a new one, since a program may poll once and then wait elsewhere.
    pub fn note_poll(&self) {
        self.has_polled.store(true, Relaxed);
    }

    /// The last reason for which the kernel has the connection.
    pub fn cause(&self) -> Cause {
        self.tally.latest()
    }

    /// Whether it is time for [`Self::review`].
    #[inline]
    pub fn is_due(&self) -> bool {
        self.calls.load(Relaxed) >= self.next_review.load(Relaxed)
    }

    /// Puts off the next review a little, since this one could not be made or acted on.
    pub fn postpone(&self) {
        self.next_review.store(self.calls.load(Relaxed) + 1, Relaxed);
    }

    /// Whether the last review was [ready](Review::Ready), and nothing has come of it yet.
    pub fn is_ready(&self) -> bool {
        self.is_ready.load(Relaxed)
    }

    /// Says that the caller could not act on a review that was ready. The peer is told not to wait.
    pub fn decline(&self, client: &Client, reason: Fallback) {
        self.is_ready.store(false, Relaxed);
        if reason.is_lasting() {
            return self.forbid(client, reason);
        }
        client.counts.move_tally(&self.tally, reason);
        if let Ok(mut plan) = self.plan.try_lock() {
            self.back_off(&mut plan, SPLICES.calls_before);
        }
    }

    /// Starts again after a wait that doubles each time, from this many calls.
    fn back_off(&self, plan: &mut Plan, calls: u64) {
        plan.step = Step::Idle;
        plan.doublings = (plan.doublings + 1).min(MAX_DOUBLINGS);
        self.review_after(plan, calls << plan.doublings);
    }

    fn review_after(&self, plan: &mut Plan, calls: u64) {
        plan.since = self.calls.load(Relaxed) + calls;
        self.next_review.store(plan.since, Relaxed);
    }

    /// The bytes that earlier splices have carried in one direction, which the kernel has not counted.
    pub fn carried(&self, direction: Direction) -> u64 {
        self.carried[direction as usize].load(Relaxed)
    }

    /// Leaves the connection to the kernel for good, in every process.
    pub fn forbid(&self, client: &Client, reason: Fallback) {
        client.counts.move_tally(&self.tally, reason);
        self.lose_track();
    }

    /// A process that has lost track never gives up its ticket, so the other holders do not splice either.
    fn lose_track(&self) {
        self.is_forbidden.store(true, Relaxed);
        self.next_review.store(0, Relaxed);
        if let Ok(mut plan) = self.plan.try_lock() {
            plan.step = Step::Idle;
        }
    }

    /// Whether [`Self::forbid`] has been called.
    pub fn is_forbidden(&self) -> bool {
        self.is_forbidden.load(Relaxed)
    }

    /// Whether another process may hold the socket too.
    pub fn is_shared(&self, socket: BorrowedFd<'_>) -> bool {
        !self.holders.is_sole(socket)
    }

    /// Says that another process is about to get the socket, by `fork`, a spawn or `SCM_RIGHTS`.
    pub fn share(&self, socket: BorrowedFd<'_>, ticket: Ticket) {
        self.stay(socket);
        if !self.holders.add_ticket(socket, ticket) {
            self.lose_track();
        }
        self.has_lost_count.store(true, SeqCst);
    }

    /// Like [`Self::share`], for a process that may lack the client.
    pub fn hand_on(&self, socket: BorrowedFd<'_>, ticket: Ticket, transit: Transit) {
        self.share(socket, ticket);
        if !self.holders.begin_transit(socket, ticket, transit) {
            self.lose_track();
        }
    }

    /// Undoes [`Self::hand_on`], for a message that was not sent.
    pub fn unshare(&self, socket: BorrowedFd<'_>, transit: Transit) {
        if !self.is_forbidden() {
            self.holders.cancel_message(socket, transit);
        }
    }

    /// Says that this process is about to leave the socket to a new program.
    pub fn begin_exec(&self, socket: BorrowedFd<'_>) {
        if self.is_forbidden() {
            self.share(socket, Ticket::unique());
        } else if !(self.holders.stay(socket) && self.holders.begin_exec(socket)) {
            self.lose_track();
        }
    }

    #[inline]
    pub(crate) fn stay(&self, socket: BorrowedFd<'_>) {
        if !self.holders.stay(socket) {
            self.lose_track();
        }
    }

    /// Says that this process is about to close the socket. It is true if no other is known to hold it.
    pub fn leave(&self, client: &Client, socket: BorrowedFd<'_>) -> bool {
        client.close_tally(&self.tally);
        self.settle(0);
        if self.is_forbidden() || client.is_sandboxed() {
            !self.holders.is_shared()
        } else {
            self.holders.leave(socket)
        }
    }

    /// Tells the budget, once, how many calls the connection has had. The splice that is still in use has had so many bytes.
    pub(crate) fn settle(&self, in_last_splice: u64) {
        let Some(budget) = self.plan.try_lock().ok().and_then(|mut plan| plan.budget.take()) else { return };
        let total = |bytes: &[AtomicU64; 2]| bytes[0].load(Relaxed).saturating_add(bytes[1].load(Relaxed));
        // A splice does not count its calls. They are taken to be as large as the kernel's were.
        let calls = self.calls.load(Relaxed);
        let bytes_per_call = total(&self.seen) / calls.max(1);
        let carried = total(&self.carried).saturating_add(in_last_splice);
        budget.settle(calls.saturating_add(carried / bytes_per_call.max(1)), coarse_now());
    }

    /// Takes the next step towards a splice. No call on the socket may be under way in any thread.
    pub fn review(&self, client: &Client, socket: BorrowedFd<'_>) -> Review {
        let Ok(mut plan) = self.plan.try_lock() else { return Review::Wait };
        let calls = self.calls.load(Relaxed);
        let outcome =
            if self.is_forbidden() { Ok(Review::Never) } else { self.advance(client, socket, &mut plan) };
        // The gap grows with the time that this step has taken, so that a step which never ends costs little.
        let awaits_peer = matches!(&plan.step, Step::Granted(grant) if !grant.is_on_device());
        let is_off = outcome == Err(Fallback::Refused(Refusal::Off));
        let most = if awaits_peer && outcome.is_ok() || is_off { MAX_GAP_WITH_A_GRANT } else { MAX_GAP };
        let gap = ((calls - plan.since.min(calls)) / 4).clamp(1, most);
        self.next_review.fetch_max(calls + gap, Relaxed);
        let review = outcome.unwrap_or_else(|reason| {
            // A session that is being opened again does not undo the reason for which the last try failed.
            if reason != Fallback::ShortLived {
                client.counts.move_tally(&self.tally, reason);
            }
            if reason.is_lasting() { Review::Never } else { Review::Wait }
        });
        self.is_ready.store(review == Review::Ready, Relaxed);
        if review == Review::Never {
            self.holders.stop_counting(socket);
            plan.step = Step::Idle;
            self.is_forbidden.store(true, Relaxed);
            self.next_review.store(u64::MAX, Relaxed);
        }
        review
    }

    fn advance(&self, client: &Client, socket: BorrowedFd<'_>, plan: &mut Plan) -> Result<Review, Fallback> {
        client.check_splicing()?;
        if !self.holders.is_sole(socket) {
            return Err(Fallback::HeldElsewhere);
        }
        if plan.last.strong_count() != 0 {
            return Ok(Review::Wait);
        }
        if let Step::Unmatched(unmatched) = &plan.step {
            if !unmatched.is_stale() && !self.is_worth_asking_again(client, unmatched, plan) {
                return self.wait_for_match(unmatched, plan.since);
            }
            plan.step = Step::Idle;
        }
        if matches!(plan.step, Step::Idle) {
            let session = client.session_for_splice()?;
            if session.terms().contains(Terms::OFF) {
                return Err(Fallback::Refused(Refusal::Off));
            }
            let traffic = self.traffic(client, session.terms());
            let may_freeze = session.terms().contains(Terms::TAKES_OVER) && !has_loopback_peer(socket);
            let budget = if may_freeze && traffic == Traffic::Messages { &FREEZES } else { &SPLICES };
            // The counts are checked before the offer too, since the peer acts on that.
            if traffic != Traffic::Any && !self.is_worth_offering(plan, budget, may_freeze)
                || !self.verify(client, socket, plan)?
            {
                return Ok(Review::Wait);
            }
            budget.spend(coarse_now());
            plan.budget = Some(budget);
            plan.since = self.calls.load(Relaxed);
            plan.offered = Some(traffic);
            plan.step = Step::Offered(session.offer(socket, traffic)?);
        }
        if let Step::Offered(offer) = &plan.step {
            let Some(answer) = offer.answer(client.is_eager()) else { return Ok(Review::Wait) };
            plan.step = Step::Idle;
            plan.step = match answer? {
                Outcome::Granted(grant) => {
                    plan.refusals = 0;
                    plan.budget = Some(if grant.is_on_device() { &FREEZES } else { &SPLICES });
                    Step::Granted(grant)
                }
                Outcome::Unmatched(unmatched) => {
                    client.counts.move_tally(&self.tally, NO_ROUTE);
                    plan.refusals += 1;
                    plan.budget = None;
                    Step::Unmatched(unmatched)
                }
            };
            plan.since = self.calls.load(Relaxed);
        }
        let Step::Granted(grant) = &plan.step else { return Ok(Review::Wait) };
        if grant.is_stale() {
            self.back_off(plan, if client.is_eager() { 0 } else { CALLS_TO_VERIFY });
            return Ok(Review::Wait);
        }
        grant.end().reach(Stage::JOINED);
        let absence = match self.holders.opener {
            _ if grant.is_out_of_reach() => Fallback::OtherUser,
            Opener::Active => Fallback::Refused(Refusal::NoListener),
            Opener::Passive => Fallback::PeerOnKernel,
        };
        client.counts.move_tally(&self.tally, absence);
        let is_wanted = client.is_eager() || grant.peer().has(Stage::JOINED);
        Ok(if is_wanted && self.verify(client, socket, plan)? { Review::Ready } else { Review::Wait })
    }

    /// Whether the connection has been used enough, for how this process's earlier ones have fared.
    fn is_worth_offering(&self, plan: &mut Plan, budget: &Budget, may_freeze: bool) -> bool {
        let calls = self.calls.load(Relaxed);
        if may_freeze && calls < FREEZES.calls_before {
            self.review_after(plan, FREEZES.calls_before - calls);
            return false;
        }
        // An end that has been offered before has a peer which may be waiting for it.
        plan.offered.is_some() || budget.allows(calls, coarse_now())
    }

    fn traffic(&self, client: &Client, terms: Terms) -> Traffic {
        if client.is_eager() || terms.contains(Terms::PACED) {
            Traffic::Any
        } else if self.messages.are_small() && FREEZES.allows(self.calls.load(Relaxed), coarse_now()) {
            Traffic::Messages
        } else {
            Traffic::Bulk
        }
    }

    /// Whether the service's device might take the connection now.
    fn is_worth_asking_again(&self, client: &Client, unmatched: &Unmatched, plan: &Plan) -> bool {
        let wait = MILLIS_BEFORE_ASKING_AGAIN << plan.refusals.min(MAX_DOUBLINGS);
        unmatched.terms().contains(Terms::TAKES_OVER)
            && self.traffic(client, unmatched.terms()) != Traffic::Bulk
            && (plan.offered == Some(Traffic::Bulk) && plan.refusals <= MAX_DOUBLINGS
                || coarse_now().saturating_sub(unmatched.since) >= wait)
    }

    /// A peer on this host would have made its offer long before the end of this wait.
    fn wait_for_match(&self, unmatched: &Unmatched, since: u64) -> Result<Review, Fallback> {
        let is_in_vain = !unmatched.terms().contains(Terms::TAKES_OVER)
            && self.calls.load(Relaxed).saturating_sub(since) >= CALLS_FOR_A_MATCH
            && coarse_now().saturating_sub(unmatched.since) >= MILLIS_FOR_A_MATCH
            && self.carried(Direction::In) | self.carried(Direction::Out) == 0;
        if is_in_vain { Err(NO_ROUTE) } else { Ok(Review::Wait) }
    }

    /// Whether the client is known to see all of the socket's use. It is false if that cannot be told yet.
    fn verify(&self, client: &Client, socket: BorrowedFd<'_>, plan: &mut Plan) -> Result<bool, Fallback> {
        let has_lost_count = self.has_lost_count.swap(false, SeqCst);
        let totals = Totals::of(socket, self.holders.opener);
        // Another thread may have forked since the holders were counted, and its child's bytes prove nothing.
        let is_shared = self.holders.is_shared() || self.has_lost_count.load(SeqCst);
        let Some(totals) = totals.filter(|_| !is_shared) else {
            self.has_lost_count.fetch_or(has_lost_count, SeqCst);
            return Ok(false);
        };
        let seen = self.seen.each_ref().map(|bytes| bytes.load(Relaxed));
        let unseen = [totals.read.wrapping_sub(seen[0]), totals.written.wrapping_sub(seen[1])];
        if has_lost_count {
            plan.unseen = unseen;
            if !client.is_eager() {
                plan.since = self.calls.load(Relaxed);
                self.next_review.store(plan.since + CALLS_TO_VERIFY, Relaxed);
                return Ok(false);
            }
        }
        let flags = fcntl_getfl(socket).unwrap_or(OFlags::ASYNC);
        if unseen != plan.unseen {
            Err(Fallback::Bypassed)
        } else if flags.contains(OFlags::ASYNC) {
            Err(Fallback::SocketOption(OptionName::ASYNC))
        } else if let Some(option) = options::unfit_for_splice(socket) {
            Err(Fallback::SocketOption(option))
        } else {
            match client.hidden_rings(self.urgency(plan)) {
                RingSearch::Postponed => Ok(false),
                search if self.may_wait_elsewhere(client, search, flags, plan) => {
                    Err(Fallback::WaitsElsewhere)
                }
                _ => Ok(true),
            }
        }
    }

    /// How much it matters that a search for hidden rings is fresh.
    fn urgency(&self, plan: &Plan) -> Urgency {
        if self.has_waited.load(Relaxed) || self.has_polled.load(Relaxed) {
            // A program that waits for the socket through the client is unlikely to wait for it in a ring too.
            Urgency::Low
        } else if matches!(plan.step, Step::Granted(_)) {
            // The peer does not wait long, and the search before the offer has kept this one from coming often.
            Urgency::High
        } else {
            Urgency::Normal
        }
    }

    /// Whether the program may be waiting for the socket in a way that the client cannot serve.
    fn may_wait_elsewhere(
        &self,
        client: &Client,
        search: RingSearch,
        flags: OFlags,
        plan: &mut Plan,
    ) -> bool {
        let is_seen_waiting = || self.has_waited.load(Relaxed) || self.has_polled.swap(false, Relaxed);
        match search {
            RingSearch::Found(rings) if rings.is_waiting => true,
            _ if flags.contains(OFlags::NONBLOCK) => !is_seen_waiting() && !client.is_eager(),
            // A program that waits in a ring before each read makes a request for each.
            RingSearch::Found(rings) if !is_seen_waiting() => {
                let read = self.seen[Direction::In as usize].load(Relaxed);
                if plan.ring_sample.is_none_or(|(requests, _)| requests != rings.requests) {
                    plan.ring_sample = Some((rings.requests, read));
                }
                read != 0 && plan.ring_sample == Some((rings.requests, read))
            }
            _ => false,
        }
    }

    /// Follows a review that was [ready](Review::Ready), with no call on the socket in between. The caller must send all
    /// later calls to the splice, and then [begin](Splice::begin) it.
    pub fn take_over(self: &Arc<Self>, socket: KeptFd) -> Option<Arc<Splice>> {
        let mut plan = self.plan.try_lock().ok()?;
        let Step::Granted(grant) = std::mem::take(&mut plan.step) else { return None };
        self.is_ready.store(false, Relaxed);
        let splice = Splice::new(grant, socket, self.clone());
        plan.last = Arc::downgrade(&splice);
        plan.spliced_at = coarse_now();
        Some(splice)
    }

    /// Closes the socket of a splice that has been given back, in a forked child. A thread that the child lacks was
    /// still blocked in it.
    ///
    /// # Safety
    /// As [`Splice::inherit`].
    pub unsafe fn forget_last_splice(&self) {
        if let Some(last) = self.plan.try_lock().ok().and_then(|plan| plan.last.upgrade()) {
            // SAFETY: the caller's promise.
            drop(unsafe { Splice::inherit(&last) });
        }
    }

    pub(crate) fn replace_splice(&self, splice: &Arc<Splice>) {
        if let Ok(mut plan) = self.plan.try_lock() {
            plan.last = Arc::downgrade(splice);
        }
    }

    /// Follows the end of a splice that has carried so many bytes in each direction.
    pub(crate) fn resume(&self, client: &Client, carried: [u64; 2], was_on_device: bool) {
        self.messages.reset();
        for (total, bytes) in self.carried.iter().zip(carried) {
            total.fetch_add(bytes, Relaxed);
        }
        self.has_lost_count.store(true, Relaxed);
        let Ok(mut plan) = self.plan.try_lock() else { return };
        let was_good = carried.iter().any(|&bytes| bytes >= BYTES_OF_A_GOOD_SPLICE)
            && (!was_on_device || coarse_now().saturating_sub(plan.spliced_at) >= MILLIS_OF_A_GOOD_FREEZE);
        let wait = if client.is_eager() {
            0
        } else if was_on_device {
            SPLICES.calls_before
        } else {
            CALLS_TO_VERIFY
        };
        if was_good {
            plan.doublings = 0;
            self.review_after(&mut plan, wait);
        } else {
            self.back_off(&mut plan, wait);
        }
    }
}
