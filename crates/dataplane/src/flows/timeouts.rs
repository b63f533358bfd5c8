//! What to do when a peer is silent: retransmit, probe its window, keep alive, resume, or give up.
//!
//! The fast path never touches a timer. When one runs out, its handler checks the flow's
//! progress, so a busy flow costs one check per retransmission timeout, and an idle one none.

use std::time::Duration;

use rustix::io::Errno;
use tasio_fastpath::{FlowId, FlowInfo};
use tasio_queues::{MAX_BACKLOG, SocketOption};
use tasio_wire::Mac;

use super::{Flows, Timer, TimerKind};
use crate::orders::{Cause, Ending, Report};
use crate::rtt::backed_off;

/// Linux's limits: about 15 minutes for an open connection, and 100 seconds for a closed one.
const RETRIES: u8 = 15;
const ORPHAN_RETRIES: u8 = 8;

/// The kernel knows more ways round a broken path, and has the limits that the program has set.
const TIMEOUTS_BEFORE_GIVING_BACK: u8 = 2;

/// Longer than a closed connection's retransmissions or window probes take.
const ORPHAN_CHECK_GAP: Duration = Duration::from_secs(30 * 60);

/// The fast path tells a stall in whole milliseconds, so looking again any sooner would spin.
const TICK: Duration = Duration::from_millis(1);

/// Linux's defaults, in seconds and probes.
const KEEP_IDLE: u64 = 7200;
const KEEP_INTERVAL: u64 = 75;
const KEEP_COUNT: u64 = 9;

/// A flow's timer misses the cache many times. At one timer in this time, they take a small part of the CPU.
const TIME_PER_TIMER: Duration = Duration::from_micros(15);

/// The longest that a timeout is stretched to. RFC 6298 recommends no less than this anyway, so one user's many
/// flows cannot delay another's retransmissions beyond the standard.
const MAX_STRETCH: Duration = Duration::from_secs(1);

/// The least retransmission timeout. Data that has waited this long may be going to the wrong station.
const SUSPICIOUS_STALL: Duration = Duration::from_millis(200);

/// Resuming restarts the count of timeouts. After a stall this long it does not, so that a link that keeps
/// coming and going cannot keep a dead peer's connection for ever.
const MAX_OUTAGE: Duration = Duration::from_secs(15 * 60);

impl Flows {
    pub(super) fn progress(&mut self, flow: FlowId) -> FlowInfo {
        self.fast.progress(flow, self.now).expect("a flow's timers and name go when it does")
    }

    pub(super) fn wait(&mut self, flow: FlowId, kind: TimerKind, time: Duration) {
        self.timers.set(Timer(flow, kind), self.now + time);
    }

    /// Lengthens a wait in proportion to the number of flows that run this kind of timer. With tens of thousands,
    /// short timers would use up the CPU time that is needed to handle the ACKs which stop them.
    fn stretched(&self, flow: FlowId, kind: TimerKind, wait: Duration) -> Duration {
        wait.max((TIME_PER_TIMER * self.timers.running(Timer(flow, kind))).min(MAX_STRETCH))
    }

    fn rto(&self, flow: FlowId) -> Duration {
        self.stretched(flow, TimerKind::Retransmit, self.connections[flow].rtt.rto())
    }

    pub(super) fn probe_timeout(&self, flow: FlowId) -> Duration {
        self.stretched(flow, TimerKind::TailProbe, self.connections[flow].rtt.probe_timeout())
    }

    fn option(&self, flow: FlowId, setting: SocketOption) -> Option<u64> {
        self.end(flow)?.peer().options.enabled(setting)
    }

    fn user_timeout(&self, flow: FlowId) -> Option<Duration> {
        self.option(flow, SocketOption::UserTimeout).map(Duration::from_millis)
    }

    pub(super) fn handle_timer(&mut self, Timer(flow, kind): Timer) {
        match kind {
            TimerKind::Retransmit => self.handle_retransmit_timer(flow),
            TimerKind::TailProbe => self.handle_probe_timer(flow),
            TimerKind::Keepalive => self.handle_keepalive_timer(flow),
            TimerKind::Expire => self.finish(flow, Ending::Closed),
            TimerKind::Reset => self.reset(flow, Errno::CONNRESET),
            TimerKind::Orphan => self.handle_orphan_timer(flow),
            TimerKind::Review => self.review(flow),
        }
    }

    pub(super) fn start_retransmit_timer(&mut self, flow: FlowId) {
        let now = self.now;
        let connection = self.connection(flow);
        connection.timeouts.0 = 0;
        connection.unanswered_probes = 0;
        let kept = std::mem::take(&mut connection.retransmitted);
        connection.rtt.doublings = connection.rtt.doublings.saturating_add(kept);
        // RFC 5681, 4.1: what the path could take before a silence says little about it now.
        if connection.idle_since.take().is_some_and(|since| now - since > connection.rtt.rto()) {
            self.control(flow, |congestion, path| congestion.handle_restart(path));
        }
        self.wait(flow, TimerKind::Retransmit, self.rto(flow));
    }

    /// Probes at doubling intervals while nothing is acknowledged, until the retransmission timeout.
    fn handle_probe_timer(&mut self, flow: FlowId) {
        let timeout = self.probe_timeout(flow);
        let rto = self.rto(flow);
        let progress = self.progress(flow);
        let probes = &mut self.connection(flow).tail_probes;
        if probes.1 != progress.unacknowledged {
            *probes = (0, progress.unacknowledged);
        }
        let due = backed_off(timeout, probes.0);
        if progress.outstanding == 0 || due >= rto {
            return self.fast.probe_timer_stopped(flow);
        }
        if progress.stalled >= due {
            probes.0 += 1;
            self.fast.probe_tail(flow, self.now);
        }
        self.wait(flow, TimerKind::TailProbe, due.saturating_sub(progress.stalled).clamp(TICK, timeout));
    }

    fn handle_retransmit_timer(&mut self, flow: FlowId) {
        let now = self.now;
        let rto = self.rto(flow);
        let progress = self.progress(flow);
        if progress.outstanding != 0 && progress.stalled >= SUSPICIOUS_STALL {
            self.report(flow, Report::Stalled);
        }
        let connection = self.connection(flow);
        if connection.timeouts.1 != progress.unacknowledged {
            connection.timeouts = (0, progress.unacknowledged);
            connection.unanswered_probes = 0;
            self.fast.measure_rtt(flow);
            self.review_mss(flow, &progress);
        }
        let connection = self.connection(flow);
        let timeouts = std::mem::take(&mut connection.timeouts.0);
        if progress.outstanding == 0 && !progress.window_shut {
            connection.idle_since = Some(now);
            return self.fast.timer_stopped(flow);
        }
        if progress.outstanding != 0 && progress.unanswered < rto {
            return self.wait(flow, TimerKind::Retransmit, (rto - progress.unanswered).max(TICK));
        }
        connection.timeouts.0 = timeouts.saturating_add(1);
        if timeouts >= TIMEOUTS_BEFORE_GIVING_BACK
            && !progress.window_shut
            && self.buffers(flow).is_taken_over()
        {
            return self.give_back(flow, Cause::Silent);
        }
        let connection = self.connection(flow);

        // A shut window's ACKs count as hearing from the peer, so its age is told by the timeouts.
        let waits = (0..=timeouts).map(|doublings| backed_off(connection.rtt.rto(), doublings));
        let waited = progress.stalled.max(waits.sum());
        let user_timeout = self.user_timeout(flow);
        let alive = if progress.window_shut {
            self.probe_window(flow, timeouts)
        } else {
            self.retransmit(flow, timeouts, &progress)
        };
        if user_timeout.map_or(!alive, |user_timeout| waited >= user_timeout) {
            return self.reset(flow, Errno::TIMEDOUT);
        }
        let wait = backed_off(rto, timeouts.saturating_add(1));
        let wait = user_timeout.map_or(wait, |user_timeout| wait.min(user_timeout - waited));
        self.wait(flow, TimerKind::Retransmit, wait);
    }

    /// RFC 6298, 5.4. Returns false once the retries are used up.
    fn retransmit(&mut self, flow: FlowId, timeouts: u8, progress: &FlowInfo) -> bool {
        let connection = self.connection(flow);
        connection.retransmitted = timeouts.saturating_add(1);
        let max_retries = if connection.orphan.is_some() { ORPHAN_RETRIES } else { RETRIES };
        self.report(flow, Report::TimedOut);
        self.suspect_black_hole(flow, timeouts, progress);
        if timeouts == 0 {
            self.control(flow, |congestion, path| congestion.handle_timeout(progress.outstanding, path));
        }
        self.fast.time_out(flow, self.now);
        timeouts < max_retries
    }

    /// RFC 9293, 3.8.6.1: a peer that answers may keep its window shut for ever, unless nobody here
    /// is left to wait for it. Returns false once the probes are used up.
    fn probe_window(&mut self, flow: FlowId, timeouts: u8) -> bool {
        let answered = self.fast.take_ack_seen(flow);
        // A peer that shrank its window has dropped what lay beyond it.
        self.fast.go_back(flow);
        self.fast.probe(flow);
        let connection = self.connection(flow);
        connection.unanswered_probes =
            if answered { 0 } else { connection.unanswered_probes.saturating_add(1) };
        connection.unanswered_probes < RETRIES && (connection.orphan.is_none() || timeouts < RETRIES)
    }

    /// Ends a closed connection that has stopped, or that sends more than it can have held. The other
    /// timers go by shared memory, which whoever closed it can still write.
    pub(super) fn handle_orphan_timer(&mut self, flow: FlowId) {
        let FlowInfo { unacknowledged, .. } = self.progress(flow);
        let connection = self.connection(flow);
        let left = connection.orphan.map_or(Some(MAX_BACKLOG + 1), |(seen, left)| {
            left.checked_sub(unacknowledged - seen).filter(|_| seen != unacknowledged)
        });
        let Some(left) = left else { return self.reset(flow, Errno::TIMEDOUT) };
        connection.orphan = Some((unacknowledged, left));
        self.wait(flow, TimerKind::Orphan, ORPHAN_CHECK_GAP);
    }

    /// RFC 9293, 3.8.4. Also called when the options change, to start or stop the timer.
    pub(super) fn handle_keepalive_timer(&mut self, flow: FlowId) {
        if self.option(flow, SocketOption::KeepAlive).is_none() {
            return self.timers.cancel(Timer(flow, TimerKind::Keepalive));
        }
        let seconds =
            |setting, default| Duration::from_secs(self.option(flow, setting).unwrap_or(default).min(32_767));
        let (idle, interval) =
            (seconds(SocketOption::KeepIdle, KEEP_IDLE), seconds(SocketOption::KeepInterval, KEEP_INTERVAL));
        let count = self.option(flow, SocketOption::KeepCount).unwrap_or(KEEP_COUNT).min(127);
        let user_timeout =
            self.user_timeout(flow).unwrap_or(idle + interval * u32::try_from(count).unwrap_or(1));
        let progress = self.progress(flow);
        let wait = if progress.outstanding != 0 || progress.window_shut {
            idle
        } else if progress.stalled < idle {
            idle - progress.stalled
        } else if progress.stalled >= user_timeout.max(idle + interval) {
            return self.reset(flow, Errno::TIMEDOUT);
        } else {
            self.fast.probe(flow);
            interval
        };
        self.wait(flow, TimerKind::Keepalive, wait);
    }

    pub(super) fn redirect(&mut self, flow: FlowId, mac: Mac) {
        self.connection(flow).remote_mac = mac;
        self.fast.set_remote_mac(flow, mac);
        self.end_backoff(flow);
    }

    /// Sends a segment at once. That repeats an ACK or a window that the outage swallowed, and draws a reset
    /// from a peer that has restarted meanwhile.
    pub(super) fn resume(&mut self, flow: FlowId) {
        if self.progress(flow).window_shut {
            return self.fast.probe(flow);
        }
        self.end_backoff(flow);
        self.fast.acknowledge(flow);
    }

    /// The silence had a cause that is gone, so the timeouts that it ran up say nothing about the path.
    fn end_backoff(&mut self, flow: FlowId) {
        let progress = self.progress(flow);
        let connection = self.connection(flow);
        let (timeouts, unacknowledged) = connection.timeouts;
        let is_backed_off =
            timeouts != 0 && unacknowledged == progress.unacknowledged && progress.outstanding != 0;
        if is_backed_off && !progress.window_shut && progress.stalled < MAX_OUTAGE {
            connection.retransmitted = 0;
            self.fast.go_back(flow);
            self.start_retransmit_timer(flow);
        }
    }
}
