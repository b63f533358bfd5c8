//! Records (RFC 8446, 5 and RFC 5246, 6.2): finding them in the input, and sealing and opening them where they lie.

use std::io::{IoSlice, Write};

use ring::aead::{AES_128_GCM, AES_256_GCM, Aad, CHACHA20_POLY1305, LessSafeKey, Nonce, UnboundKey};
use rustls::{AlertDescription, ConnectionTrafficSecrets, ContentType};
use tasio::low::{Input, Output};

const HEADER: usize = 5;
const EXPLICIT_NONCE: usize = 8;
const TAG: usize = 16;
const MAX_FRAMING: usize = HEADER + EXPLICIT_NONCE + TAG;

const MAX_CONTENT: usize = 1 << 14;
const MAX_SEALED: usize = MAX_CONTENT + 256;

/// How many records it takes to hold `len` bytes.
pub(super) fn records_for(len: usize) -> usize {
    len.div_ceil(MAX_CONTENT)
}

/// The most bytes that sealing adds to `len`.
pub(crate) fn most_framing_for(len: usize) -> usize {
    records_for(len) * MAX_FRAMING
}

/// Moves the next record to the end of `into`, if all of it has come. Returns whether it had.
pub(super) fn take(input: &mut Input<'_>, into: &mut Vec<u8>) -> Result<bool, AlertDescription> {
    let &[kind, _, _, high, low] = input.peek(HEADER) else { return Ok(false) };
    let len = HEADER + usize::from(u16::from_be_bytes([high, low]));
    if matches!(ContentType::from(kind), ContentType::Unknown(_)) {
        return Err(AlertDescription::UnexpectedMessage);
    }
    if len > HEADER + MAX_SEALED {
        return Err(AlertDescription::RecordOverflow);
    }
    let record = input.peek(len);
    let is_whole = record.len() == len;
    if is_whole {
        into.extend(record);
        input.release(len);
    }
    Ok(is_whole)
}

/// What a record holds between its header and its tag.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Layout {
    /// TLS 1.3: the content, and then its true type.
    Typed,
    /// TLS 1.2 with AES-GCM (RFC 5288, 3): the end of the nonce, and then the content.
    WithNonce,
    /// TLS 1.2 with ChaCha20 (RFC 7905, 2): the content alone.
    Bare,
}

/// The key of one direction. Each use takes the next nonce, so none is used twice.
pub(super) struct TrafficKey {
    cipher: LessSafeKey,
    iv: [u8; 12],
    uses: u64,
    layout: Layout,
}

impl TrafficKey {
    pub(super) fn new((uses, secrets): (u64, ConnectionTrafficSecrets), is_tls13: bool) -> Option<Self> {
        let (algorithm, key, iv, old_layout) = match secrets {
            ConnectionTrafficSecrets::Aes128Gcm { key, iv } => (&AES_128_GCM, key, iv, Layout::WithNonce),
            ConnectionTrafficSecrets::Aes256Gcm { key, iv } => (&AES_256_GCM, key, iv, Layout::WithNonce),
            ConnectionTrafficSecrets::Chacha20Poly1305 { key, iv } => {
                (&CHACHA20_POLY1305, key, iv, Layout::Bare)
            }
            _ => return None,
        };
        let cipher = LessSafeKey::new(UnboundKey::new(algorithm, key.as_ref()).ok()?);
        let layout = if is_tls13 { Layout::Typed } else { old_layout };
        Some(Self { cipher, iv: iv.as_ref().try_into().ok()?, uses, layout })
    }

    pub(super) fn uses(&self) -> u64 {
        self.uses
    }

    /// The next record's sequence number, and its nonce (RFC 8446, 5.3).
    fn next_nonce(&mut self) -> ([u8; 8], [u8; 12]) {
        let sequence = self.uses.to_be_bytes();
        let mut nonce = self.iv;
        for (byte, count) in nonce[4..].iter_mut().zip(sequence) {
            *byte ^= count;
        }
        self.uses += 1;
        (sequence, nonce)
    }

    /// Encrypts `content` in place, and sends it as records.
    ///
    /// A disk leaves no gaps for headers and tags, so those are kept apart, and the write gathers the two. TLS 1.3 seals
    /// one more byte with each record, for which it borrows the first of the next. The last record has no next, and so
    /// is sealed in a copy.
    pub(super) fn send(&mut self, output: &mut Output<'_>, kind: ContentType, content: &mut [u8]) {
        let in_place = records_for(content.len()).saturating_sub(1);
        let (bulk, last) = content.split_at(in_place * MAX_CONTENT);
        let bulk_len = bulk.len();
        let mut last = [last, &[0]].concat();
        let mut framing = Vec::with_capacity(most_framing_for(content.len()));
        // Where in `framing` each record's content belongs.
        let mut gaps = Vec::with_capacity(in_place + 1);
        for start in (0..bulk_len).step_by(MAX_CONTENT) {
            gaps.push(self.seal(kind, &mut content[start..=start + MAX_CONTENT], &mut framing));
        }
        gaps.push(self.seal(kind, &mut last, &mut framing));
        last.pop();

        let mut parts = Vec::with_capacity(2 * gaps.len() + 1);
        let mut start = 0;
        for (gap, sealed) in gaps.into_iter().zip(content[..bulk_len].chunks(MAX_CONTENT).chain([&*last])) {
            parts.extend([&framing[start..gap], sealed].map(IoSlice::new));
            start = gap;
        }
        parts.push(IoSlice::new(&framing[start..]));
        // A failure is reported as the end of the connection.
        let _ = output.write_vectored(&parts);
    }

    /// Encrypts all of `room` but its last byte, which it leaves as it was. Adds what goes before and after that to
    /// `framing`, and returns where the two meet.
    fn seal(&mut self, kind: ContentType, room: &mut [u8], framing: &mut Vec<u8>) -> usize {
        let len = room.len() - 1;
        let borrowed = std::mem::replace(&mut room[len], kind.into());
        let (sequence, nonce) = self.next_nonce();
        let explicit = if self.layout == Layout::WithNonce { &nonce[4..] } else { &[] };
        let (header, inner) = match self.layout {
            Layout::Typed => (header_of(ContentType::ApplicationData, len + 1 + TAG), &mut *room),
            _ => (header_of(kind, explicit.len() + len + TAG), &mut room[..len]),
        };
        let tls12_data = tls12_associated_data(sequence, kind, len);
        let data = Aad::from(if self.layout == Layout::Typed { &header[..] } else { &tls12_data });
        let tag = self.cipher.seal_in_place_separate_tag(Nonce::assume_unique_for_key(nonce), data, inner);
        framing.extend(header);
        framing.extend(explicit);
        let gap = framing.len();
        framing.extend(&inner[len..]);
        framing.extend(tag.expect("a record is short").as_ref());
        room[len] = borrowed;
        gap
    }

    /// Returns a whole record's true type and its content.
    pub(super) fn open<'a>(
        &mut self,
        record: &'a mut [u8],
    ) -> Result<(ContentType, &'a [u8]), AlertDescription> {
        let (header, mut sealed) = record.split_at_mut(HEADER);
        let kind = ContentType::from(header[0]);
        let is_typed = self.layout == Layout::Typed;
        if is_typed && kind != ContentType::ApplicationData {
            return Err(AlertDescription::UnexpectedMessage);
        }
        let (sequence, mut nonce) = self.next_nonce();
        if self.layout == Layout::WithNonce {
            let explicit = sealed.split_off_mut(..EXPLICIT_NONCE).ok_or(AlertDescription::BadRecordMac)?;
            nonce[4..].copy_from_slice(explicit);
        }
        let tls12_data = tls12_associated_data(sequence, kind, sealed.len().saturating_sub(TAG));
        let data = Aad::from(if is_typed { &*header } else { &tls12_data });
        let opened = self.cipher.open_in_place(Nonce::assume_unique_for_key(nonce), data, sealed);
        let inner = opened.map_err(|_| AlertDescription::BadRecordMac)?;
        if inner.len() > MAX_CONTENT + usize::from(is_typed) {
            return Err(AlertDescription::RecordOverflow);
        }
        if !is_typed {
            return Ok((kind, inner));
        }
        // RFC 8446, 5.4: zeros may follow the type.
        let end = inner.iter().rposition(|&byte| byte != 0).ok_or(AlertDescription::UnexpectedMessage)?;
        Ok((inner[end].into(), &inner[..end]))
    }
}

fn header_of(kind: ContentType, len: usize) -> [u8; HEADER] {
    let [high, low] = u16::try_from(len).expect("a record is short").to_be_bytes();
    [kind.into(), 3, 3, high, low]
}

/// RFC 5246, 6.2.3.3.
fn tls12_associated_data(sequence: [u8; 8], kind: ContentType, len: usize) -> [u8; 8 + HEADER] {
    let mut data = [0; _];
    data[..8].copy_from_slice(&sequence);
    data[8..].copy_from_slice(&header_of(kind, len));
    data
}
