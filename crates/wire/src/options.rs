//! TCP options: MSS (RFC 9293), window scale and timestamps (RFC 7323), and SACK (RFC 2018).

use std::ops::Deref;

use zerocopy::network_endian::U32;

use crate::checksum::Sum;
use crate::ethernet::{put, take};
use crate::{Malformed, Seq};

const END: u8 = 0;
const NOP: u8 = 1;
const MSS: u8 = 2;
const WINDOW_SCALE: u8 = 3;
const SACK_PERMITTED: u8 = 4;
const SACK: u8 = 5;
const TIMESTAMPS: u8 = 8;

/// How nearly every segment's options begin (RFC 7323 appendix A).
const ALIGNED_TIMESTAMPS: [u8; 4] = [NOP, NOP, TIMESTAMPS, 10];
const MAX_SIZE: usize = 40;
/// RFC 7323 section 2.3: a larger shift is treated as this one.
const MAX_WINDOW_SCALE: u8 = 14;

/// The timestamps option.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Timestamps {
    /// The sender's clock (TSval).
    pub value: u32,
    /// The value that the sender last took from its peer (TSecr).
    pub echo: u32,
}

/// A range received out of order. A peer may send any two numbers here.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SackBlock {
    /// The first sequence number in the range.
    pub start: Seq,
    /// The first one after it.
    pub end: Seq,
}

impl SackBlock {
    /// The `size` sequence numbers from `start`.
    #[inline]
    pub fn new(start: Seq, size: u32) -> Self {
        Self { start, end: start + size }
    }

    /// How many sequence numbers it has.
    #[inline]
    pub fn size(self) -> u32 {
        self.end - self.start
    }

    /// Whether `seq` is one of them.
    #[inline]
    pub fn contains(self, seq: Seq) -> bool {
        seq.is_within(self.start, self.size())
    }

    /// Whether all of `other` is within it.
    #[inline]
    pub fn covers(self, other: Self) -> bool {
        self.start <= other.start && other.end <= self.end
    }
}

/// Up to four [`SackBlock`]s, read as a slice. Collecting an iterator keeps its first four.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SackBlocks {
    blocks: [SackBlock; 4],
    len: u8,
}

impl SackBlocks {
    /// Appends a block, unless there are four already.
    #[inline]
    pub fn push(&mut self, block: SackBlock) {
        if let Some(slot) = self.blocks.get_mut(usize::from(self.len)) {
            *slot = block;
            self.len += 1;
        }
    }
}

impl Deref for SackBlocks {
    type Target = [SackBlock];

    #[inline]
    fn deref(&self) -> &[SackBlock] {
        &self.blocks[..self.len.into()]
    }
}

impl FromIterator<SackBlock> for SackBlocks {
    fn from_iter<I: IntoIterator<Item = SackBlock>>(blocks: I) -> Self {
        let mut all = Self::default();
        for block in blocks.into_iter().take(all.blocks.len()) {
            all.push(block);
        }
        all
    }
}

/// The options that tasio understands. Others are skipped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TcpOptions {
    /// The largest payload that the sender takes.
    pub mss: Option<u16>,
    /// The shift of the sender's window; at most 14 when parsed.
    pub window_scale: Option<u8>,
    /// Whether the sender takes SACK blocks.
    pub sack_permitted: bool,
    /// The timestamps.
    pub timestamps: Option<Timestamps>,
    /// The SACK blocks. Only as many are emitted as fit: three, beside timestamps.
    pub sack: SackBlocks,
}

impl TcpOptions {
    /// The length of the options once emitted: a multiple of 4, and at most 40.
    #[inline(always)]
    pub fn size(&self) -> usize {
        match self.sack_blocks_that_fit() {
            0 => self.size_before_sack(),
            blocks => self.size_before_sack() + 4 + 8 * blocks,
        }
    }

    #[inline(always)]
    fn size_before_sack(&self) -> usize {
        12 * usize::from(self.timestamps.is_some())
            + 4 * usize::from(self.mss.is_some())
            + 4 * usize::from(self.window_scale.is_some())
            + 4 * usize::from(self.sack_permitted)
    }

    #[inline(always)]
    fn sack_blocks_that_fit(&self) -> usize {
        usize::from(self.sack.len).min((MAX_SIZE - 4 - self.size_before_sack()) / 8)
    }

    /// Fills `out`, which is [`Self::size`] bytes long, and returns its sum.
    #[inline(always)]
    pub(crate) fn emit(&self, out: &mut [u8]) -> Sum {
        let mut words = WordWriter { out, sum: Sum::default() };
        if let Some(Timestamps { value, echo }) = self.timestamps {
            words.push(ALIGNED_TIMESTAMPS);
            words.push(value.to_be_bytes());
            words.push(echo.to_be_bytes());
        }
        if words.out.is_empty() { words.sum } else { words.sum + self.emit_rare(words.out) }
    }

    fn emit_rare(self, out: &mut [u8]) -> Sum {
        let mut words = WordWriter { out, sum: Sum::default() };
        if let Some([high, low]) = self.mss.map(u16::to_be_bytes) {
            words.push([MSS, 4, high, low]);
        }
        if let Some(shift) = self.window_scale {
            words.push([NOP, WINDOW_SCALE, 3, shift]);
        }
        if self.sack_permitted {
            words.push([NOP, NOP, SACK_PERMITTED, 2]);
        }
        let blocks = &self.sack[..self.sack_blocks_that_fit()];
        if !blocks.is_empty() {
            words.push([NOP, NOP, SACK, blocks.iter().fold(2, |len, _| len + 8)]);
        }
        for block in blocks {
            words.push(block.start.0.to_be_bytes());
            words.push(block.end.0.to_be_bytes());
        }
        words.sum
    }

    #[inline(always)]
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self, Malformed> {
        match take::<[U32; 3]>(bytes) {
            Ok(([start, value, echo], [])) if start.to_bytes() == ALIGNED_TIMESTAMPS => {
                let timestamps = Timestamps { value: value.get(), echo: echo.get() };
                Ok(Self { timestamps: Some(timestamps), ..Self::default() })
            }
            _ if bytes.is_empty() => Ok(Self::default()),
            _ => Self::parse_any_layout(bytes),
        }
    }

    fn parse_any_layout(mut bytes: &[u8]) -> Result<Self, Malformed> {
        let mut options = Self::default();
        loop {
            bytes = match *bytes {
                [] | [END, ..] => return Ok(options),
                [NOP, ref rest @ ..] => rest,
                [kind, len, ref rest @ ..] => {
                    let (body, rest) = usize::from(len)
                        .checked_sub(2)
                        .and_then(|body_len| rest.split_at_checked(body_len))
                        .ok_or(Malformed::BadOption)?;
                    options.set(kind, body)?;
                    rest
                }
                [_] => return Err(Malformed::BadOption),
            };
        }
    }

    fn set(&mut self, kind: u8, body: &[u8]) -> Result<(), Malformed> {
        match (kind, body, body.as_chunks::<8>()) {
            (MSS, &[high, low], _) => self.mss = Some(u16::from_be_bytes([high, low])),
            (WINDOW_SCALE, &[shift], _) => self.window_scale = Some(shift.min(MAX_WINDOW_SCALE)),
            (SACK_PERMITTED, [], _) => self.sack_permitted = true,
            (TIMESTAMPS, _, (&[pair], [])) => {
                let [value, echo] = two_numbers(pair);
                self.timestamps = Some(Timestamps { value, echo });
            }
            (SACK, _, (pairs @ [_, ..], [])) => {
                let edges = pairs.iter().map(|&pair| two_numbers(pair).map(Seq));
                self.sack = edges.map(|[start, end]| SackBlock { start, end }).collect();
            }
            (MSS | WINDOW_SCALE | SACK_PERMITTED | TIMESTAMPS | SACK, ..) => {
                return Err(Malformed::BadOption);
            }
            _ => {}
        }
        Ok(())
    }
}

fn two_numbers(bytes: [u8; 8]) -> [u32; 2] {
    let numbers: [U32; 2] = zerocopy::transmute!(bytes);
    numbers.map(U32::get)
}

/// Writes 32-bit words and sums them on the way.
struct WordWriter<'a> {
    out: &'a mut [u8],
    sum: Sum,
}

impl WordWriter<'_> {
    #[inline(always)]
    fn push(&mut self, word: [u8; 4]) {
        self.out = put(std::mem::take(&mut self.out), word);
        self.sum = self.sum + Sum::of_number(u32::from_be_bytes(word));
    }
}
