//! A connection after its handshake: data, alerts, and changes of key.

use std::ops::Range;

use rustls::kernel::KernelConnection;
use rustls::server::{ServerConnectionData, UnbufferedServerConnection};
use rustls::{AlertDescription, ContentType};
use tasio::low::{Input, Output};

use super::Received;
use super::record::{self, TrafficKey, framing_for, records_for};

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
    records_per_key: u64,
    /// Whether the client has asked for a new sending key.
    owes_update: bool,
}

impl TlsSession {
    pub(super) fn new(connection: UnbufferedServerConnection, records_per_key: u64) -> Option<Self> {
        let (secrets, schedule) = connection.dangerous_into_kernel_connection().ok()?;
        let (sending, receiving) = (TrafficKey::new(secrets.tx)?, TrafficKey::new(secrets.rx)?);
        Some(Self { sending, receiving, schedule, records_per_key, owes_update: false })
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
            self.write(output, ContentType::Alert, &[FATAL, alert.into()]);
            Received::Broken
        })
    }

    fn open(&mut self, record: &mut [u8], requests: &mut Vec<u8>) -> Result<Received, AlertDescription> {
        match self.receiving.open(record)? {
            (ContentType::ApplicationData, content) => requests.extend(content),
            (ContentType::Handshake, message) if message == KEY_UPDATE || message == KEY_UPDATE_REQUESTED => {
                self.owes_update |= message == KEY_UPDATE_REQUESTED;
                let next = self.schedule.update_rx_secret().ok().and_then(TrafficKey::new);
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

    /// Seals data [in place](TrafficKey::seal). The caller must send it before anything else.
    pub(crate) fn seal(
        &mut self,
        output: &mut Output<'_>,
        buffer: &mut [u8],
        data: Range<usize>,
    ) -> Range<usize> {
        // A key's last record is the update, or an alert.
        if self.owes_update || self.sending.uses() + records_for(data.len()) as u64 >= self.records_per_key {
            self.write(output, ContentType::Handshake, &KEY_UPDATE);
            let next = self.schedule.update_tx_secret().ok().and_then(TrafficKey::new);
            self.sending = next.expect("the suite is the same as before");
            self.owes_update = false;
        }
        self.sending.seal(ContentType::ApplicationData, buffer, data)
    }

    pub(crate) fn finish(&mut self, output: &mut Output<'_>) {
        self.write(output, ContentType::Alert, &[WARNING, AlertDescription::CloseNotify.into()]);
    }

    fn write(&mut self, output: &mut Output<'_>, kind: ContentType, message: &[u8]) {
        let framing = framing_for(message.len());
        let mut record = [&vec![0; framing], message].concat();
        self.sending.seal(kind, &mut record, framing..framing + message.len());
        output.write(&record);
    }
}
