//! What the slow path tells a flow, and what it is told in return.

use std::time::Duration;

use rustix::io::Errno;
use tasio_fastpath::FlowId;
use tasio_queues::control::ConnectionInfo;
use tasio_queues::{Change, ClientId, Cursor};
use tasio_wire::{Mac, Seq};

use super::{Ending, FlowKey, Flows, State};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Order {
    /// The program has written, or made room.
    Kick(Change),
    /// The socket's options have changed.
    Options,
    /// This client holds the socket, or none does.
    Holder(Option<ClientId>),
    /// RFC 9293's CLOSE, by the socket's last holder.
    Close,
    /// Its ABORT, with the error for the program.
    Reset(Errno),
    /// The same without a word to the peer.
    Fail(Errno),
    /// The next hop has been found, has moved or is back.
    NextHop(Mac),
    /// The route has this MTU.
    Mtu(u16),
    /// A router says that the segment with this number was longer than this MTU.
    TooBig(Seq, u16),
    /// The link is back.
    Resume,
    /// The receive stream gives back its pages, if it still stands here. Only its writer can do that.
    Shed(Cursor),
    /// Someone waits for the figures of `TCP_INFO`.
    Info(Asker),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Asker {
    pub(crate) client: ClientId,
    /// Where in the client's page of connections they go, if they are for that.
    pub(crate) entry: Option<u8>,
}

pub(crate) enum Report {
    /// The flow is gone, and its streams will not be touched again.
    Ended(Ending),
    /// Someone besides the known holder may be watching for this.
    Changed(Change),
    /// A holder has corrupted the connection's memory.
    Corrupt,
    /// Data has waited so long that it may be going to the wrong station.
    Stalled,
    /// Data has been sent again for a timeout.
    TimedOut,
    /// A frame was dropped for this reason.
    Dropped(&'static str),
    Info(Asker, Box<ConnectionInfo>),
}

impl Flows {
    /// Does as it is told. An order may have crossed the report of its flow's end.
    #[inline]
    pub(crate) fn obey(&mut self, key: FlowKey, order: Order) {
        // An order that was held up for its group's move can find its number reused in another group.
        let found =
            self.by_tcb.get(key.tcb.index()).copied().flatten().filter(|&(_, group)| group == key.group);
        match (found, order) {
            (Some((flow, _)), _) => self.carry_out(flow, order),
            (None, Order::Info(asker)) => {
                let closed = ConnectionInfo { state: State::Closed as u8, ..ConnectionInfo::default() };
                self.reports.push_back((key.tcb, Report::Info(asker, Box::new(closed))));
            }
            (None, _) => {}
        }
    }

    #[inline]
    fn carry_out(&mut self, flow: FlowId, order: Order) {
        match order {
            Order::Kick(change) => self.fast.handle_kick(flow, change),
            Order::Options => self.apply_options(flow),
            Order::Holder(holder) => self.tags[flow].holder = holder,
            Order::Close => self.close(flow),
            Order::Reset(error) => self.reset(flow, error),
            Order::Fail(error) => self.finish(flow, Ending::Failed(error)),
            Order::NextHop(mac) => self.redirect(flow, mac),
            Order::Mtu(mtu) => self.follow_mtu(flow, mtu),
            Order::TooBig(seq, mtu) => self.handle_too_big(flow, seq, mtu),
            Order::Resume => self.resume(flow),
            Order::Shed(stood) => crate::clients::shed_if_at(self.end(flow), stood),
            Order::Info(asker) => {
                let info = Box::new(self.info(flow));
                self.report(flow, Report::Info(asker, info));
            }
        }
    }

    fn info(&mut self, flow: FlowId) -> ConnectionInfo {
        let micros = |time: Duration| time.as_micros().try_into().unwrap_or(u32::MAX);
        let (progress, connection) = (self.progress(flow), self.connection(flow));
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
