//! The handshake. rustls is given one record at a time, so that it never sees one that comes after.

use std::sync::Arc;

use rustls::ServerConfig;
use rustls::server::UnbufferedServerConnection;
use rustls::unbuffered::{ConnectionState, EncodeError, UnbufferedStatus};
use tasio::low::{Input, Output};

use super::{Session, record};
use crate::channel::Arrival;

/// All that a client may send in it. One with a post-quantum key share needs about 2 KiB.
const MAX_RECEIVED: usize = 64 << 10;

pub(crate) struct Handshake {
    connection: UnbufferedServerConnection,
    /// The records that rustls has not finished with.
    records: Vec<u8>,
    received: usize,
    records_per_key: u64,
}

impl Handshake {
    pub(crate) fn new(config: Arc<ServerConfig>, records_per_key: u64) -> Option<Self> {
        let connection = UnbufferedServerConnection::new(config).ok()?;
        Some(Self { connection, records: Vec::new(), received: 0, records_per_key })
    }

    pub(crate) fn receive(&mut self, input: &mut Input<'_>, output: &mut Output<'_>) -> Arrival {
        let before = self.records.len();
        match record::take(input, &mut self.records) {
            Ok(true) => self.received += self.records.len() - before,
            Ok(false) if self.received == 0 && input.is_empty() => return Arrival::None,
            Ok(false) => return Arrival::Part,
            Err(_) => return Arrival::Broken,
        }
        let mut reply = Vec::new();
        let is_sound = self.received <= MAX_RECEIVED && self.process(&mut reply);
        if !is_sound {
            // This collects the alert that says why.
            self.process_once(&mut reply);
        }
        output.write(&reply);
        match (is_sound, self.connection.is_handshaking()) {
            (false, _) => Arrival::Broken,
            (true, true) => Arrival::Some,
            (true, false) => Arrival::Greeted,
        }
    }

    /// Says whether the handshake can go on.
    fn process(&mut self, reply: &mut Vec<u8>) -> bool {
        loop {
            if let Some(is_sound) = self.process_once(reply) {
                return is_sound;
            }
        }
    }

    /// Gives `None` while rustls has more to do.
    fn process_once(&mut self, reply: &mut Vec<u8>) -> Option<bool> {
        let UnbufferedStatus { discard, state } = self.connection.process_tls_records(&mut self.records);
        let outcome = match state {
            Ok(ConnectionState::EncodeTlsData(mut data)) => {
                let start = reply.len();
                if let Err(EncodeError::InsufficientSize(size)) = data.encode(&mut []) {
                    reply.resize(start + size.required_size, 0);
                }
                data.encode(&mut reply[start..]).is_err().then_some(false)
            }
            Ok(ConnectionState::TransmitTlsData(data)) => {
                data.done();
                None
            }
            Ok(ConnectionState::BlockedHandshake | ConnectionState::WriteTraffic(_)) => Some(true),
            _ => Some(false),
        };
        self.records.drain(..discard);
        outcome
    }

    pub(crate) fn finish(self) -> Option<Session> {
        let (secrets, schedule) = self.connection.dangerous_into_kernel_connection().ok()?;
        Session::new(secrets, schedule, self.records_per_key)
    }
}
