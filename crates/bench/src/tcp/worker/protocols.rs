//! What is asked and answered. A request follows from its tag, so both ends can check every byte.

use std::sync::LazyLock;

use anyhow::{Result, bail, ensure};
use foldhash::HashMap;
use rand::SeedableRng;
use rand::rngs::SmallRng;
use rand_distr::{Distribution, Zipf};
use serde::{Deserialize, Serialize};

use crate::noise::noise;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Protocol {
    /// Messages of so many bytes, at least 8 and at most 64 KiB, come back as they went.
    Echo(usize),
    /// Section 5.3 of the TAS paper: 32-byte keys and 64-byte values, and one request in ten a SET.
    KeyValue,
    /// Tuples come back having been through a pipeline.
    Tuples,
}

/// Names a request.
#[derive(Clone, Copy)]
pub(super) struct RequestId {
    pub(super) connection: u64,
    pub(super) sequence: u64,
}

impl RequestId {
    /// Consecutive on one connection, and far apart between connections.
    pub(super) fn number(self) -> u64 {
        self.connection.wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(self.sequence)
    }
}

pub(super) trait Requester {
    fn ask(&mut self, id: RequestId, output: &mut Vec<u8>);

    /// Checks the reply at the front of `input`, and returns its length, if all of it is there.
    fn check(&mut self, id: RequestId, input: &[u8]) -> Result<Option<usize>>;
}

pub(super) trait Responder {
    /// Answers the request at the front of `input`, and returns its length, if all of it is there.
    fn answer(&mut self, input: &[u8], output: &mut Vec<u8>) -> Result<Option<usize>>;
}

/// Appends a number, and bytes that follow from it, to make `size` in all.
pub(super) fn generate(number: u64, size: usize, output: &mut Vec<u8>) {
    output.extend_from_slice(&number.to_le_bytes());
    output.extend_from_slice(filling(number, size - 8));
}

/// The number that these bytes were generated from. It fails if any byte is wrong.
pub(crate) fn verify(sealed: &[u8]) -> Result<u64> {
    match sealed.split_first_chunk().map(|(number, rest)| (u64::from_le_bytes(*number), rest)) {
        Some((number, rest)) if rest == filling(number, rest.len()) => Ok(number),
        _ => bail!("a message arrived with wrong bytes"),
    }
}

#[expect(clippy::cast_possible_truncation, reason = "the remainder is below a usize")]
fn index_of(number: u64, length: usize) -> usize {
    (number % length as u64) as usize
}

fn filling(number: u64, length: usize) -> &'static [u8] {
    const STARTS: usize = 4093;
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| noise((64 << 10) + STARTS, 0));
    &NOISE[index_of(number, STARTS)..][..length]
}

pub(super) struct Echo(pub(super) usize);

impl Requester for Echo {
    fn ask(&mut self, id: RequestId, output: &mut Vec<u8>) {
        generate(id.number(), self.0, output);
    }

    fn check(&mut self, id: RequestId, input: &[u8]) -> Result<Option<usize>> {
        let Some(reply) = input.get(..self.0) else { return Ok(None) };
        ensure!(verify(reply)? == id.number(), "the reply is another request's");
        Ok(Some(self.0))
    }
}

impl Responder for Echo {
    fn answer(&mut self, input: &[u8], output: &mut Vec<u8>) -> Result<Option<usize>> {
        let Some(request) = input.get(..self.0) else { return Ok(None) };
        verify(request)?;
        output.extend_from_slice(request);
        Ok(Some(self.0))
    }
}

const KEYS: u32 = 100_000;
const KEY: usize = 32;
const VALUE: usize = 64;
const GET: u8 = b'G';
const SET: u8 = b'S';

/// Keys drawn beforehand, by Zipf's law with the paper's exponent.
pub(super) struct Popularity(Vec<u32>);

impl Popularity {
    const DRAWS: usize = 1 << 19;

    #[expect(clippy::cast_possible_truncation, reason = "a draw is a whole number from 1 to KEYS")]
    pub(super) fn new() -> Self {
        let zipf = Zipf::new(f64::from(KEYS), 0.9).expect("the parameters are valid");
        let draws = zipf.sample_iter(SmallRng::seed_from_u64(0));
        Self(draws.take(Self::DRAWS).map(|rank| rank as u32 - 1).collect())
    }

    pub(super) fn key(&self, id: RequestId) -> u64 {
        self.0[index_of(id.number(), Self::DRAWS)].into()
    }
}

/// The store's client. A value is generated from a number with its key in the low half, and a version above.
pub(super) struct StoreClient(pub(super) Popularity);

fn is_set(id: RequestId) -> bool {
    id.number().is_multiple_of(10)
}

impl Requester for StoreClient {
    fn ask(&mut self, id: RequestId, output: &mut Vec<u8>) {
        let key = self.0.key(id);
        output.push(if is_set(id) { SET } else { GET });
        generate(key, KEY, output);
        if is_set(id) {
            generate(id.number() << 32 | key, VALUE, output);
        }
    }

    fn check(&mut self, id: RequestId, input: &[u8]) -> Result<Option<usize>> {
        let Some(reply) = input.get(..if is_set(id) { 1 } else { VALUE }) else { return Ok(None) };
        let right = if is_set(id) { reply == [SET] } else { verify(reply)? << 32 >> 32 == self.0.key(id) };
        ensure!(right, "the reply is another request's");
        Ok(Some(reply.len()))
    }
}

pub(super) struct Store(HashMap<[u8; KEY], [u8; VALUE]>);

impl Store {
    pub(super) fn new() -> Self {
        fn sealed<const SIZE: usize>(number: u32) -> [u8; SIZE] {
            let mut bytes = Vec::with_capacity(SIZE);
            generate(number.into(), SIZE, &mut bytes);
            bytes.try_into().expect("it was generated at this size")
        }
        Self((0..KEYS).map(|key| (sealed(key), sealed(key))).collect())
    }
}

impl Responder for Store {
    fn answer(&mut self, input: &[u8], output: &mut Vec<u8>) -> Result<Option<usize>> {
        let len = 1 + KEY + if input[0] == SET { VALUE } else { 0 };
        let Some(request) = input.get(..len) else { return Ok(None) };
        let (key, new) = request[1..].split_at(KEY);
        match (request[0], self.0.get_mut(key)) {
            (GET, Some(value)) => output.extend_from_slice(value),
            (SET, Some(value)) => {
                verify(new)?;
                value.copy_from_slice(new);
                output.push(SET);
            }
            _ => bail!("a request arrived with wrong bytes"),
        }
        Ok(Some(request.len()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id(sequence: u64) -> RequestId {
        RequestId { connection: 0, sequence }
    }

    fn spoilt(bytes: &[u8]) -> impl Iterator<Item = Vec<u8>> {
        (0..bytes.len()).map(|index| {
            let mut bytes = bytes.to_vec();
            bytes[index] ^= 0x40;
            bytes
        })
    }

    /// Takes one request through, and tries it and its reply cut short and with each byte changed.
    fn exchange(requester: &mut dyn Requester, responder: &mut dyn Responder, id: RequestId) {
        let (mut request, mut reply) = (Vec::new(), Vec::new());
        requester.ask(id, &mut request);
        assert_eq!(responder.answer(&request[..request.len() - 1], &mut reply).unwrap(), None);
        assert!(spoilt(&request).all(|request| responder.answer(&request, &mut reply).is_err()));
        assert_eq!(responder.answer(&request, &mut reply).unwrap(), Some(request.len()));
        assert_eq!(requester.check(id, &reply[..reply.len() - 1]).unwrap(), None);
        assert!(spoilt(&reply).all(|reply| requester.check(id, &reply).is_err()));
        assert_eq!(requester.check(id, &reply).unwrap(), Some(reply.len()));
    }

    #[test]
    fn any_wrong_byte_is_noticed_at_either_end() {
        exchange(&mut Echo(64), &mut Echo(64), id(7));
        let mut store = Store::new();
        for sequence in [7, 10] {
            exchange(&mut StoreClient(Popularity::new()), &mut store, id(sequence));
        }
    }

    #[test]
    fn a_repeated_reply_is_noticed() {
        let mut message = Vec::new();
        Echo(64).ask(id(1), &mut message);
        assert!(Echo(64).check(id(2), &message).is_err());
    }
}
