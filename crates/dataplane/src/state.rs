//! The states of a TCP connection.

use tasio_fastpath::FlowEvents;

/// A connection's state. The values are Linux's, for `TCP_INFO`.
#[expect(missing_docs, reason = "RFC 9293, 3.3.2, defines them")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TcpState {
    Established = 1,
    SynSent = 2,
    FinWait1 = 4,
    FinWait2 = 5,
    TimeWait = 6,
    Closed = 7,
    CloseWait = 8,
    LastAck = 9,
    Closing = 11,
}

impl TcpState {
    /// RFC 9293, figure 5.
    pub(crate) fn after(self, event: FlowEvents) -> Self {
        match (self, event) {
            (Self::Established, FlowEvents::FIN_SENT) => Self::FinWait1,
            (Self::Established, FlowEvents::FIN_RECEIVED) => Self::CloseWait,
            (Self::FinWait1, FlowEvents::FIN_ACKED) => Self::FinWait2,
            (Self::FinWait1, FlowEvents::FIN_RECEIVED) => Self::Closing,
            (Self::FinWait2, FlowEvents::FIN_RECEIVED) | (Self::Closing, FlowEvents::FIN_ACKED) => {
                Self::TimeWait
            }
            (Self::CloseWait, FlowEvents::FIN_SENT) => Self::LastAck,
            (Self::LastAck, FlowEvents::FIN_ACKED) => Self::Closed,
            _ => self,
        }
    }

    /// What to report for a connection that has no control block: a spliced one, or a closed one.
    pub fn without_tcb(spliced: bool, sent_fin: bool, received_fin: bool) -> Self {
        match (spliced, sent_fin, received_fin) {
            (false, ..) | (true, true, true) => Self::Closed,
            (true, true, false) => Self::FinWait2,
            (true, false, true) => Self::CloseWait,
            (true, false, false) => Self::Established,
        }
    }
}
