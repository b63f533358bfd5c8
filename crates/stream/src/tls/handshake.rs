//! The handshake. rustls is given one record at a time, so that it never sees one that comes after.

use std::fmt::Display;
use std::net::IpAddr;
use std::sync::Arc;

use rustls::server::{self, UnbufferedServerConnection};
use rustls::unbuffered::{ConnectionState, EncodeError, UnbufferedStatus};
use rustls::{CipherSuite, ServerConfig};
use tasio::low::{Input, Output};

use super::{Acceptor, Received, TlsSession, record};

/// The most bytes that a client may send during the handshake. One with a post-quantum key share needs about 2 KiB.
const MAX_RECEIVED: usize = 64 << 10;

pub(crate) struct Handshake {
    config: Arc<ServerConfig>,
    connection: UnbufferedServerConnection,
    /// The records that rustls has not finished with.
    records: Vec<u8>,
    received_len: usize,
    records_per_key: u64,
    peer: IpAddr,
}

enum Step {
    Again,
    NeedsInput,
}

impl Handshake {
    pub(crate) fn new(acceptor: &Acceptor, records_per_key: u64, peer: IpAddr) -> Option<Self> {
        let config = acceptor.current();
        let connection = UnbufferedServerConnection::new(config.clone()).ok()?;
        Some(Self { config, connection, records: Vec::new(), received_len: 0, records_per_key, peer })
    }

    pub(crate) fn receive(&mut self, input: &mut Input<'_>, output: &mut Output<'_>) -> Received {
        let before = self.records.len();
        let is_first = self.received_len == 0;
        match record::take(input, &mut self.records) {
            Ok(true) => self.received_len += self.records.len() - before,
            Ok(false) if self.received_len == 0 && input.is_empty() => return Received::None,
            Ok(false) => return Received::Part,
            Err(_) => return self.fail("what it sent is not TLS, and may be plain HTTP"),
        }
        if self.received_len > MAX_RECEIVED {
            return self.fail("it sent too much");
        }
        if is_first && self.prefers_chacha() {
            let mut config = ServerConfig::clone(&self.config);
            config.ignore_client_order = false;
            match UnbufferedServerConnection::new(config.into()) {
                Ok(connection) => self.connection = connection,
                Err(error) => return self.fail(error),
            }
        }
        let mut reply = Vec::new();
        let outcome = loop {
            match self.step(&mut reply) {
                Ok(Step::Again) => {}
                outcome => break outcome,
            }
        };
        if outcome.is_err() {
            // This collects the alert that says why.
            let _ = self.step(&mut reply);
        }
        output.write(&reply);
        match outcome {
            Err(cause) => self.fail(cause),
            Ok(_) if self.connection.is_handshaking() => Received::Some,
            Ok(_) => Received::HandshakeDone,
        }
    }

    /// Whether the first record is a hello that puts ChaCha20 first, as a device with no AES instructions does.
    fn prefers_chacha(&self) -> bool {
        let mut reader = server::Acceptor::default();
        let mut unread = &self.records[..];
        while !unread.is_empty() && reader.read_tls(&mut unread).is_ok() {}
        let Ok(Some(accepted)) = reader.accept() else { return false };
        let ours = &self.config.crypto_provider().cipher_suites;
        let hello = accepted.client_hello();
        matches!(
            hello.cipher_suites().iter().find(|&&offered| ours.iter().any(|suite| suite.suite() == offered)),
            Some(
                CipherSuite::TLS13_CHACHA20_POLY1305_SHA256
                    | CipherSuite::TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256
                    | CipherSuite::TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256
            )
        )
    }

    /// Logs why the handshake has failed. The log limits the rate of these messages.
    pub(crate) fn fail(&self, cause: impl Display) -> Received {
        tracing::warn!("the TLS handshake with {} failed: {cause}", self.peer);
        Received::Broken
    }

    /// Runs rustls once, and appends its output to `reply`.
    fn step(&mut self, reply: &mut Vec<u8>) -> Result<Step, String> {
        let UnbufferedStatus { discard, state } = self.connection.process_tls_records(&mut self.records);
        let step = match state {
            Ok(ConnectionState::EncodeTlsData(mut data)) => {
                let start = reply.len();
                if let Err(EncodeError::InsufficientSize(size)) = data.encode(&mut []) {
                    reply.resize(start + size.required_size, 0);
                }
                data.encode(&mut reply[start..]).map(|_| Step::Again).map_err(|error| error.to_string())
            }
            Ok(ConnectionState::TransmitTlsData(data)) => {
                data.done();
                Ok(Step::Again)
            }
            Ok(ConnectionState::BlockedHandshake | ConnectionState::WriteTraffic(_)) => Ok(Step::NeedsInput),
            Ok(_) => Err("it gave up".into()),
            Err(error) => Err(error.to_string()),
        };
        self.records.drain(..discard);
        step
    }

    pub(crate) fn finish(self) -> Option<TlsSession> {
        TlsSession::new(self.connection, self.records_per_key)
    }
}
