//! Records (RFC 8446, 5): finding them in the input, and sealing and opening them where they lie.

use std::ops::Range;

use ring::aead::{AES_128_GCM, AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use rustls::{AlertDescription, ConnectionTrafficSecrets, ContentType};
use tasio::low::Input;

const HEADER: usize = 5;
const TAG: usize = 16;
/// The header, the true type and the tag.
const FRAMING: usize = HEADER + 1 + TAG;

const MAX_CONTENT: usize = 1 << 14;
const MAX_SEALED: usize = MAX_CONTENT + 256;

/// How many records it takes to hold `len` bytes.
pub(super) fn records_for(len: usize) -> usize {
    len.div_ceil(MAX_CONTENT)
}

/// How many bytes sealing adds to `len`.
pub(crate) fn framing_for(len: usize) -> usize {
    records_for(len) * FRAMING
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

/// The key of one direction. Each use takes the next nonce, so none is used twice.
pub(super) struct TrafficKey {
    cipher: LessSafeKey,
    iv: [u8; 12],
    uses: u64,
}

impl TrafficKey {
    pub(super) fn new((uses, secrets): (u64, ConnectionTrafficSecrets)) -> Option<Self> {
        let (algorithm, key, iv) = match secrets {
            ConnectionTrafficSecrets::Aes128Gcm { key, iv } => (&AES_128_GCM, key, iv),
            ConnectionTrafficSecrets::Aes256Gcm { key, iv } => (&AES_256_GCM, key, iv),
            _ => return None,
        };
        let cipher = LessSafeKey::new(UnboundKey::new(algorithm, key.as_ref()).ok()?);
        Some(Self { cipher, iv: iv.as_ref().try_into().ok()?, uses })
    }

    pub(super) fn uses(&self) -> u64 {
        self.uses
    }

    /// RFC 8446, 5.3.
    fn next_nonce(&mut self) -> Nonce {
        let mut nonce = self.iv;
        for (byte, count) in nonce[4..].iter_mut().zip(self.uses.to_be_bytes()) {
            *byte ^= count;
        }
        self.uses += 1;
        Nonce::assume_unique_for_key(nonce)
    }

    /// Turns `content` into records, which end where it does and start earlier by its [framing](framing_for).
    ///
    /// A disk leaves no gaps for headers and tags, so each record first slides down by a few bytes. That is also
    /// what brings it into the cache for the cipher.
    pub(super) fn seal(
        &mut self,
        kind: ContentType,
        buffer: &mut [u8],
        content: Range<usize>,
    ) -> Range<usize> {
        let sealed = content.start - framing_for(content.len())..content.end;
        let mut at = sealed.start;
        for from in content.clone().step_by(MAX_CONTENT) {
            let len = MAX_CONTENT.min(content.end - from);
            buffer.copy_within(from..from + len, at + HEADER);
            self.seal_one(kind, &mut buffer[at..][..len + FRAMING]);
            at += len + FRAMING;
        }
        sealed
    }

    fn seal_one(&mut self, kind: ContentType, record: &mut [u8]) {
        let (header, rest) = record.split_at_mut(HEADER);
        let [high, low] = u16::try_from(rest.len()).expect("a record is short").to_be_bytes();
        header.copy_from_slice(&[ContentType::ApplicationData.into(), 3, 3, high, low]);
        let (inner, room) = rest.split_at_mut(rest.len() - TAG);
        inner[inner.len() - 1] = kind.into();
        let nonce = self.next_nonce();
        let tag = self.cipher.seal_in_place_separate_tag(nonce, Aad::from(header), inner);
        room.copy_from_slice(tag.expect("a record is short").as_ref());
    }

    /// Returns a whole record's true type and its content.
    pub(super) fn open<'a>(
        &mut self,
        record: &'a mut [u8],
    ) -> Result<(ContentType, &'a [u8]), AlertDescription> {
        let (header, sealed) = record.split_at_mut(HEADER);
        if ContentType::from(header[0]) != ContentType::ApplicationData {
            return Err(AlertDescription::UnexpectedMessage);
        }
        let nonce = self.next_nonce();
        let opened = self.cipher.open_in_place(nonce, Aad::from(header), sealed);
        let inner = opened.map_err(|_| AlertDescription::BadRecordMac)?;
        if inner.len() > MAX_CONTENT + 1 {
            return Err(AlertDescription::RecordOverflow);
        }
        // RFC 8446, 5.4: zeros may follow the type.
        let end = inner.iter().rposition(|&byte| byte != 0).ok_or(AlertDescription::UnexpectedMessage)?;
        Ok((inner[end].into(), &inner[..end]))
    }
}
