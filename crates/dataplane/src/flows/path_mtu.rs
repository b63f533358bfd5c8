//! The size of a flow's segments: smaller for its route, for an ICMP error (RFC 1191 and RFC 8201), or for
//! a path that drops large ones without saying so (RFC 2923, 2.1), and full again later (RFC 1191, 6.3).

use std::time::Duration;

use tasio_fastpath::{FlowId, FlowInfo};
use tasio_wire::Seq;

use super::{Flows, PathMtu};
use crate::mss::{MIN_MTU_V6, payload_for};
use crate::orders::Report;

/// Linux's floor on a path's MTU, against forged reports.
const MIN_MTU: u16 = 552;

/// The MTU to fall back to once this many timeouts in a row have gone unanswered.
const FALLBACKS: [(u8, u16); 2] = [(2, MIN_MTU_V6), (4, 576)];

/// An outage looks like a path that drops large segments, so after the first suspicion they are soon tried again.
const AFTER_FIRST_SUSPICION: Duration = Duration::from_secs(1);
const AFTER_EVIDENCE: Duration = Duration::from_secs(600);

impl Flows {
    pub(super) fn follow_mtu(&mut self, flow: FlowId, mtu: u16) {
        self.connection(flow).path_mtu.route = mtu;
        self.fit_to_mtu(flow, mtu);
    }

    /// An error counts only if it quotes a number in flight (RFC 5927, 4.1).
    pub(super) fn handle_too_big(&mut self, flow: FlowId, seq: Seq, mtu: u16) {
        let progress = self.progress(flow);
        let ip = self.connection(flow).tuple.remote.ip;
        if seq.is_within(progress.unacknowledged, progress.outstanding) && (ip.is_v4() || mtu >= MIN_MTU_V6) {
            self.fit_to_mtu(flow, mtu.max(MIN_MTU));
        } else {
            self.report(flow, Report::Dropped("implausible_icmp"));
        }
    }

    /// RFC 1191, 6.4: what was too long is sent again at once, in smaller segments. It is not congestion.
    fn fit_to_mtu(&mut self, flow: FlowId, mtu: u16) {
        let progress = self.progress(flow);
        let mss = payload_for(mtu, self.connection(flow).tuple.remote.ip, &progress);
        self.fast.limit_mss(flow, mss);
        if mss < progress.mss && progress.outstanding != 0 {
            self.fast.go_back(flow);
        }
    }

    /// Shrinks the segments if the retransmission timer has run out `timeouts` times in a row.
    pub(super) fn suspect_black_hole(&mut self, flow: FlowId, timeouts: u8, progress: &FlowInfo) {
        let connection = self.connection(flow);
        let ip = connection.tuple.remote.ip;
        let state = &mut connection.path_mtu;
        let is_due = |&(after, mtu): &(u8, u16)| after == timeouts && (ip.is_v4() || mtu >= MIN_MTU_V6);
        let mss = FALLBACKS.into_iter().find(is_due).map(|(_, mtu)| payload_for(mtu, ip, progress));
        let failed = state.trial.take().filter(|&(first, _)| progress.unacknowledged <= first);
        let mss = failed.map(|(_, worked)| worked).or(mss);
        if let Some(mss) = mss.filter(|&mss| mss < progress.mss && u32::from(mss) < progress.outstanding) {
            state.suspected = true;
            state.small_since = None;
            self.fast.limit_mss(flow, mss);
        }
    }

    /// Tries full segments again, if the flow has made progress with small ones for long enough.
    pub(super) fn review_mss(&mut self, flow: FlowId, progress: &FlowInfo) {
        let now = self.now;
        let connection = self.connection(flow);
        let ip = connection.tuple.remote.ip;
        let state = &mut connection.path_mtu;
        state.trial.take_if(|&mut (first, _)| first < progress.unacknowledged);
        let is_first = state.suspected && state.retried.is_none_or(|then| now - then >= AFTER_EVIDENCE);
        let wait = if is_first { AFTER_FIRST_SUSPICION } else { AFTER_EVIDENCE };
        if progress.mss < progress.full_mss && now - *state.small_since.get_or_insert(now) >= wait {
            let trial =
                state.suspected.then_some((progress.unacknowledged + progress.outstanding, progress.mss));
            let retried = state.suspected.then_some(now);
            *state = PathMtu { route: state.route, retried, trial, ..PathMtu::default() };
            let most = payload_for(state.route, ip, progress);
            self.fast.restore_mss(flow);
            self.fast.limit_mss(flow, most);
        }
    }
}
