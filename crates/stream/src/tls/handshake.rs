//! The handshake. rustls is given one record at a time, so that it never sees one that comes after.

use std::sync::Arc;

use rustls::ServerConfig;
use rustls::server::UnbufferedServerConnection;
use rustls::unbuffered::{ConnectionState, EncodeError, UnbufferedStatus};
use tasio::low::{Input, Output};

use super::{Received, TlsSession, record};

/// The most bytes that a client may send during the handshake. One with a post-quantum key share needs about 2 KiB.
const MAX_RECEIVED: usize = 64 << 10;

pub(crate) struct Handshake {
    connection: UnbufferedServerConnection,
    /// The records that rustls has not finished with.
    records: Vec<u8>,
    received_len: usize,
    records_per_key: u64,
}

#[derive(PartialEq)]
enum Step {
    Again,
    NeedsInput,
    Failed,
}

impl Handshake {
    pub(crate) fn new(config: Arc<ServerConfig>, records_per_key: u64) -> Option<Self> {
        let connection = UnbufferedServerConnection::new(config).ok()?;
        Some(Self { connection, records: Vec::new(), received_len: 0, records_per_key })
    }

    pub(crate) fn receive(&mut self, input: &mut Input<'_>, output: &mut Output<'_>) -> Received {
        let before = self.records.len();
        match record::take(input, &mut self.records) {
            Ok(true) => self.received_len += self.records.len() - before,
            Ok(false) if self.received_len == 0 && input.is_empty() => return Received::None,
            Ok(false) => return Received::Part,
            Err(_) => return Received::Broken,
        }
        let mut reply = Vec::new();
        let mut step = if self.received_len <= MAX_RECEIVED { Step::Again } else { Step::Failed };
        while step == Step::Again {
            step = self.step(&mut reply);
        }
        if step == Step::Failed {
            // This collects the alert that says why.
            self.step(&mut reply);
        }
        output.write(&reply);
        match (step, self.connection.is_handshaking()) {
            (Step::Failed, _) => Received::Broken,
            (_, true) => Received::Some,
            (_, false) => Received::HandshakeDone,
        }
    }

    /// Runs rustls once, and appends its output to `reply`.
    fn step(&mut self, reply: &mut Vec<u8>) -> Step {
        let UnbufferedStatus { discard, state } = self.connection.process_tls_records(&mut self.records);
        let step = match state {
            Ok(ConnectionState::EncodeTlsData(mut data)) => {
                let start = reply.len();
                if let Err(EncodeError::InsufficientSize(size)) = data.encode(&mut []) {
                    reply.resize(start + size.required_size, 0);
                }
                if data.encode(&mut reply[start..]).is_ok() { Step::Again } else { Step::Failed }
            }
            Ok(ConnectionState::TransmitTlsData(data)) => {
                data.done();
                Step::Again
            }
            Ok(ConnectionState::BlockedHandshake | ConnectionState::WriteTraffic(_)) => Step::NeedsInput,
            _ => Step::Failed,
        };
        self.records.drain(..discard);
        step
    }

    pub(crate) fn finish(self) -> Option<TlsSession> {
        TlsSession::new(self.connection, self.records_per_key)
    }
}
