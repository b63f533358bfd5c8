//! A pipeline like section 5.4 of the TAS paper: it finds each tuple's topic, counts, and ranks.

use anyhow::{Result, ensure};
use foldhash::HashMap;

use super::protocols::{Popularity, RequestId, Requester, Responder, generate, verify};

pub(crate) const STAGES: usize = 3;

/// A tuple is generated text, and then a word that each stage fills in.
const TEXT: usize = 40;
pub(super) const TUPLE: usize = TEXT + 8 * STAGES;

#[derive(Default)]
pub(super) struct Stage {
    index: usize,
    counts: HashMap<u64, u64>,
    /// The count and the topic of the leader.
    top: (u64, u64),
}

impl Stage {
    pub(super) fn new(index: usize) -> Self {
        Self { index, ..Self::default() }
    }

    fn process(&mut self, tuple: &mut [u8]) -> Result<()> {
        let (text, words) = tuple.split_at_mut(TEXT);
        let number = verify(text)?;
        let words = words.as_chunks_mut().0;
        let (topic, count) = (u64::from_le_bytes(words[0]), u64::from_le_bytes(words[1]));
        let result = match self.index {
            0 => number & u64::from(u32::MAX),
            1 => *self.counts.entry(topic).and_modify(|count| *count += 1).or_insert(1),
            _ => {
                self.top = self.top.max((count, topic));
                self.top.1
            }
        };
        words[self.index] = result.to_le_bytes();
        Ok(())
    }
}

impl Responder for Stage {
    fn answer(&mut self, input: &[u8], output: &mut Vec<u8>) -> Result<Option<usize>> {
        let Some(mut tuple) = input.first_chunk::<TUPLE>().copied() else { return Ok(None) };
        self.process(&mut tuple)?;
        output.extend_from_slice(&tuple);
        Ok(Some(TUPLE))
    }
}

/// Feeds the pipeline, and checks what comes out against stages of its own.
pub(super) struct TupleSource {
    topics: Popularity,
    model: [Stage; STAGES],
    expected: Vec<u8>,
}

impl TupleSource {
    pub(super) fn new() -> Self {
        Self { topics: Popularity::new(), model: std::array::from_fn(Stage::new), expected: Vec::new() }
    }
}

fn write_tuple(topics: &Popularity, id: RequestId, output: &mut Vec<u8>) {
    generate(id.sequence << 32 | topics.key(id), TEXT, output);
    output.extend_from_slice(&[0; TUPLE - TEXT]);
}

impl Requester for TupleSource {
    fn ask(&mut self, id: RequestId, output: &mut Vec<u8>) {
        write_tuple(&self.topics, id, output);
    }

    fn check(&mut self, id: RequestId, input: &[u8]) -> Result<Option<usize>> {
        let Some(tuple) = input.get(..TUPLE) else { return Ok(None) };
        self.expected.clear();
        write_tuple(&self.topics, id, &mut self.expected);
        self.model.iter_mut().try_for_each(|stage| stage.process(&mut self.expected))?;
        ensure!(tuple == self.expected, "a tuple left the pipeline with wrong bytes");
        Ok(Some(TUPLE))
    }
}
