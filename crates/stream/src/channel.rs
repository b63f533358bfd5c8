//! What lies between HTTP and a connection: TLS, or nothing.

use std::io;
use std::net::IpAddr;
use std::ops::Range;

use tasio::low::{Input, Output};

use crate::Site;
use crate::buffer::PieceBuffer;
use crate::tls::{Handshake, Received, TlsSession};

/// Plain input is taken this much at a time, so that pipelined requests stay in the window.
const PLAIN_STEP: usize = 4 << 10;

pub(crate) enum Channel {
    Plain,
    Handshake(Box<Handshake>),
    Tls(Box<TlsSession>),
    /// Nothing more may be sent.
    Broken,
}

impl Channel {
    pub(crate) fn new(site: &Site, peer: IpAddr) -> Option<Self> {
        let Some(acceptor) = &site.tls else { return Some(Self::Plain) };
        Handshake::new(acceptor, site.config.limits.records_per_key, peer).map(Box::new).map(Self::Handshake)
    }

    /// Whether the next response must be the last.
    pub(crate) fn is_worn_out(&self) -> bool {
        matches!(self, Self::Tls(session) if session.is_worn_out())
    }

    /// Logs the failure of the handshake, if that is not over.
    pub(crate) fn abandon_handshake(&mut self, cause: &str) {
        if let Self::Handshake(handshake) = self {
            handshake.fail(cause);
            *self = Self::Broken;
        }
    }

    /// Consumes one TLS record, or some plain input, and appends any request bytes to `requests`.
    pub(crate) fn receive(
        &mut self,
        input: &mut Input<'_>,
        output: &mut Output<'_>,
        requests: &mut Vec<u8>,
    ) -> Received {
        let received = match self {
            Self::Plain => {
                let before = requests.len();
                let bytes = input.front();
                requests.extend(&bytes[..bytes.len().min(PLAIN_STEP)]);
                input.release(requests.len() - before);
                if requests.len() == before { Received::None } else { Received::Some }
            }
            Self::Handshake(handshake) => handshake.receive(input, output),
            Self::Tls(session) => session.receive(input, output, requests),
            Self::Broken => Received::Broken,
        };
        if let Received::Broken = received {
            *self = Self::Broken;
        } else if let Received::HandshakeDone = received
            && let Self::Handshake(handshake) = std::mem::replace(self, Self::Broken)
        {
            *self = handshake.finish().map(Box::new).map_or(Self::Broken, Self::Tls);
        }
        received
    }

    /// At least `len` bytes of the kind of memory that this channel sends from most cheaply.
    pub(crate) fn buffer(&self, output: &mut Output<'_>, len: usize) -> io::Result<PieceBuffer> {
        match self {
            Self::Plain => output.raw_buffer(len).map(PieceBuffer::Raw),
            _ => output.buffer(len).map(PieceBuffer::Private),
        }
    }

    /// Sends a part of one of [its buffers](Self::buffer).
    pub(crate) fn send(&mut self, output: &mut Output<'_>, buffer: PieceBuffer, part: Range<usize>) {
        match (self, buffer) {
            (Self::Plain, PieceBuffer::Raw(buffer)) => output.send_raw(buffer, part),
            (Self::Tls(session), PieceBuffer::Private(mut buffer)) => session.send(output, &mut buffer[part]),
            // The channel has broken since it gave out the buffer.
            _ => {}
        }
    }

    /// Sends a copy of a few bytes.
    pub(crate) fn write(&mut self, output: &mut Output<'_>, bytes: &[u8]) {
        match self {
            Self::Plain => output.write(bytes),
            Self::Tls(session) => session.send(output, &mut bytes.to_vec()),
            Self::Handshake(_) | Self::Broken => {}
        }
    }

    /// Sends TLS's `close_notify`, after which nothing more can be sent.
    pub(crate) fn finish(&mut self, output: &mut Output<'_>) {
        if let Self::Tls(mut session) = std::mem::replace(self, Self::Broken) {
            session.finish(output);
        }
    }
}
