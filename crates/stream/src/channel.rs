//! What lies between HTTP and a connection: TLS, or nothing.

use std::io;
use std::ops::Range;

use tasio::low::{Input, Output};

use crate::buffer::PieceBuffer;
use crate::server::Site;
use crate::tls::{self, Handshake, Session};

/// Plain input is taken this much at a time, so that pipelined requests stay in the window.
const MOUTHFUL: usize = 4 << 10;

pub(crate) enum Channel {
    Plain,
    Handshake(Box<Handshake>),
    Sealed(Box<Session>),
    /// Nothing more may be sent.
    Broken,
}

/// What a look at the input found.
pub(crate) enum Arrival {
    None,
    /// The start of a record or of the handshake, and no more.
    Part,
    /// Something was taken in, and there may be more.
    Some,
    /// The handshake is over.
    Greeted,
    /// The client has said that it will send no more.
    End,
    Broken,
}

impl Channel {
    pub(crate) fn new(site: &Site) -> Option<Self> {
        let Some(config) = &site.tls else { return Some(Self::Plain) };
        Handshake::new(config.clone(), site.limits.records_per_key).map(Box::new).map(Self::Handshake)
    }

    /// Takes one step, which may add to `requests`.
    pub(crate) fn receive(
        &mut self,
        input: &mut Input<'_>,
        output: &mut Output<'_>,
        requests: &mut Vec<u8>,
    ) -> Arrival {
        let arrival = match self {
            Self::Plain => {
                let (before, bytes) = (requests.len(), input.front());
                requests.extend(&bytes[..bytes.len().min(MOUTHFUL)]);
                input.release(requests.len() - before);
                if requests.len() == before { Arrival::None } else { Arrival::Some }
            }
            Self::Handshake(handshake) => handshake.receive(input, output),
            Self::Sealed(session) => session.receive(input, output, requests),
            Self::Broken => Arrival::Broken,
        };
        if let Arrival::Greeted | Arrival::Broken = arrival
            && let (Self::Handshake(handshake), Arrival::Greeted) =
                (std::mem::replace(self, Self::Broken), &arrival)
        {
            *self = handshake.finish().map(Box::new).map_or(Self::Broken, Self::Sealed);
        }
        arrival
    }

    /// At least `len` bytes of the kind of memory that this channel sends from most cheaply.
    pub(crate) fn buffer(&self, output: &mut Output<'_>, len: usize) -> io::Result<PieceBuffer> {
        match self {
            Self::Plain => output.raw_buffer(len).map(PieceBuffer::Raw),
            _ => output.buffer(len).map(PieceBuffer::Private),
        }
    }

    /// Sends a part of one of [its buffers](Self::buffer), before which there is room for its [framing](tls::framing_for).
    pub(crate) fn send(&mut self, output: &mut Output<'_>, buffer: PieceBuffer, part: Range<usize>) {
        match (self, buffer) {
            (Self::Plain, PieceBuffer::Raw(buffer)) => output.send_raw(buffer, part),
            (Self::Sealed(session), PieceBuffer::Private(mut buffer)) => {
                let sealed = session.seal(output, &mut buffer, part);
                output.send(buffer, sealed);
            }
            // The channel has broken since it gave out the buffer.
            _ => {}
        }
    }

    /// Sends a copy of a few bytes.
    pub(crate) fn write(&mut self, output: &mut Output<'_>, bytes: &[u8]) {
        match self {
            Self::Plain => output.write(bytes),
            Self::Sealed(session) => {
                let lead = tls::framing_for(bytes.len());
                let mut buffer = [&vec![0; lead], bytes].concat();
                let sealed = session.seal(output, &mut buffer, lead..lead + bytes.len());
                output.write(&buffer[sealed]);
            }
            Self::Handshake(_) | Self::Broken => {}
        }
    }

    /// Says that all has been sent.
    pub(crate) fn finish(&mut self, output: &mut Output<'_>) {
        if let Self::Sealed(mut session) = std::mem::replace(self, Self::Broken) {
            session.finish(output);
        }
    }
}
