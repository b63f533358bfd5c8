//! A connection after its handshake: data, alerts, and changes of key.

use rustls::kernel::KernelConnection;
use rustls::server::{ServerConnectionData, UnbufferedServerConnection};
use rustls::{AlertDescription, ContentType, ProtocolVersion};
use tasio::low::{Input, Output};

use super::Received;
use super::record::{self, TrafficKey, records_for};

/// The message `KeyUpdate` (RFC 8446, 4.6.3), without and with a request for one in return.
const KEY_UPDATE: [u8; 5] = [24, 0, 0, 1, 0];
const KEY_UPDATE_REQUESTED: [u8; 5] = [24, 0, 0, 1, 1];

/// The levels of an alert.
const WARNING: u8 = 1;
const FATAL: u8 = 2;

pub(crate) struct TlsSession {
    sending: TrafficKey,
    receiving: TrafficKey,
    /// Derives each direction's next key.
    schedule: KernelConnection<ServerConnectionData>,
    /// TLS 1.2 has no way to change a key.
    is_tls13: bool,
    records_per_key: u64,
    /// Whether the client has asked for a new sending key.
    owes_update: bool,
}

impl TlsSession {
    pub(super) fn new(connection: UnbufferedServerConnection, records_per_key: u64) -> Option<Self> {
        let (secrets, schedule) = connection.dangerous_into_kernel_connection().ok()?;
        let is_tls13 = schedule.protocol_version() == ProtocolVersion::TLSv1_3;
        let sending = TrafficKey::new(secrets.tx, is_tls13)?;
        let receiving = TrafficKey::new(secrets.rx, is_tls13)?;
        Some(Self { sending, receiving, schedule, is_tls13, records_per_key, owes_update: false })
    }

    /// Whether the connection should end, since its key has sealed enough and cannot be changed.
    pub(crate) fn is_worn_out(&self) -> bool {
        !self.is_tls13 && self.sending.uses() >= self.records_per_key
    }

    /// Takes in one record.
    pub(crate) fn receive(
        &mut self,
        input: &mut Input<'_>,
        output: &mut Output<'_>,
        requests: &mut Vec<u8>,
    ) -> Received {
        let mut record = Vec::new();
        let received = record::take(input, &mut record).and_then(|is_whole| match is_whole {
            true => self.open(&mut record, requests),
            false if input.is_empty() => Ok(Received::None),
            false => Ok(Received::Part),
        });
        received.unwrap_or_else(|alert| {
            self.sending.send(output, ContentType::Alert, &mut [FATAL, alert.into()]);
            Received::Broken
        })
    }

    fn open(&mut self, record: &mut [u8], requests: &mut Vec<u8>) -> Result<Received, AlertDescription> {
        match self.receiving.open(record)? {
            (ContentType::ApplicationData, content) => requests.extend(content),
            (ContentType::Handshake, _) if !self.is_tls13 => return Err(AlertDescription::NoRenegotiation),
            (ContentType::Handshake, message) if message == KEY_UPDATE || message == KEY_UPDATE_REQUESTED => {
                self.owes_update |= message == KEY_UPDATE_REQUESTED;
                let next = self.schedule.update_rx_secret().ok().and_then(|key| TrafficKey::new(key, true));
                self.receiving = next.ok_or(AlertDescription::InternalError)?;
            }
            (ContentType::Alert, &[_, description]) => match description.into() {
                AlertDescription::CloseNotify => return Ok(Received::End),
                AlertDescription::UserCanceled => {}
                _ => return Ok(Received::Broken),
            },
            _ => return Err(AlertDescription::UnexpectedMessage),
        }
        Ok(Received::Some)
    }

    /// Encrypts data [in place](TrafficKey::send), and sends it.
    pub(crate) fn send(&mut self, output: &mut Output<'_>, data: &mut [u8]) {
        // A key's last record is the update, or an alert.
        let is_used_up = self.sending.uses() + records_for(data.len()) as u64 >= self.records_per_key;
        if self.is_tls13 && (self.owes_update || is_used_up) {
            self.sending.send(output, ContentType::Handshake, &mut { KEY_UPDATE });
            let next = self.schedule.update_tx_secret().ok().and_then(|key| TrafficKey::new(key, true));
            self.sending = next.expect("the suite is the same as before");
            self.owes_update = false;
        }
        self.sending.send(output, ContentType::ApplicationData, data);
    }

    pub(crate) fn finish(&mut self, output: &mut Output<'_>) {
        self.sending.send(output, ContentType::Alert, &mut [WARNING, AlertDescription::CloseNotify.into()]);
    }
}
