//! Carries out the slow path's orders.

use std::time::Duration;

use tasio_fastpath::FlowId;
use tasio_queues::control::ConnectionInfo;

use super::{Flows, TcpState, shed_if_at};
use crate::orders::{Cause, Ending, Order, Report, TcbId};

impl Flows {
    /// The flow may be gone, since an order can cross the report of its end.
    #[inline]
    pub(crate) fn handle_order(&mut self, tcb: TcbId, order: Order) {
        let Some(flow) = self.find(tcb) else {
            if let Order::Info(requester) = order {
                let closed = ConnectionInfo { state: TcpState::Closed as u8, ..ConnectionInfo::default() };
                self.reports.push_back((tcb, Report::Info(requester, Box::new(closed))));
            }
            return;
        };
        match order {
            Order::Kick(change) => self.kick(flow, change),
            Order::Options => self.apply_options(flow),
            Order::Holder(holder) => self.tags[flow].holder = holder,
            Order::Close => self.close(flow),
            Order::Reset(error) => self.reset(flow, error),
            Order::GiveBack(cause) if self.buffers(flow).is_taken_over() => self.give_back(flow, cause),
            Order::GiveBack(_) => {}
            Order::Fail(_) if self.buffers(flow).is_taken_over() => self.give_back(flow, Cause::Network),
            Order::Fail(error) => self.finish(flow, Ending::Failed(error)),
            Order::NextHop(mac) => self.redirect(flow, mac),
            Order::Mtu(mtu) => self.follow_mtu(flow, mtu),
            Order::TooBig(seq, mtu) => self.handle_too_big(flow, seq, mtu),
            Order::Resume => self.resume(flow),
            Order::Shed(stood) => {
                if let Some(end) = self.end(flow) {
                    shed_if_at(end, stood);
                }
            }
            Order::Info(requester) => {
                let info = Box::new(self.info(flow));
                self.report(flow, Report::Info(requester, info));
            }
        }
    }

    fn info(&mut self, flow: FlowId) -> ConnectionInfo {
        let micros = |time: Duration| time.as_micros().try_into().unwrap_or(u32::MAX);
        let progress = self.progress(flow);
        let connection = self.connection(flow);
        ConnectionInfo {
            state: connection.state as u8,
            mss: progress.mss.into(),
            rtt: micros(connection.rtt.smoothed.unwrap_or_default()),
            rtt_variation: micros(connection.rtt.variation),
            rto: micros(connection.rtt.rto()),
            congestion_window: progress.congestion_window,
            in_flight: progress.outstanding,
            retransmissions: progress.retransmissions,
        }
    }
}
