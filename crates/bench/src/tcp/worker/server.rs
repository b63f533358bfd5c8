//! The servers, which run until they are killed.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::Address;
use super::buffered::BufferedNetwork;
use super::protocols::{Echo, Responder, Store};
use super::tuples::Stage;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum ServerKind {
    Echo(usize),
    KeyValue,
    /// This stage of the pipeline.
    Stage(usize),
}

pub(super) fn run(net: BufferedNetwork, kind: ServerKind, next: &[Address]) -> Result<()> {
    match kind {
        ServerKind::Echo(size) => reply(net, Echo(size)),
        ServerKind::KeyValue => reply(net, Store::new()),
        ServerKind::Stage(index) => forward(net, Stage::new(index), &next[0]),
    }
}

/// Answers all that one read brings with one write.
fn reply(mut net: BufferedNetwork, mut responder: impl Responder) -> Result<()> {
    let (mut readable, mut output) = (Vec::new(), Vec::new());
    loop {
        net.wait(None, &mut readable)?;
        for &token in &readable {
            output.clear();
            if net.receive(token, |input| responder.answer(input, &mut output))? {
                net.send(token, &output)?;
            } else {
                net.close(token);
            }
        }
    }
}

/// Passes each tuple on with a write of its own, since the paper's point is to need no batching.
fn forward(mut net: BufferedNetwork, mut stage: Stage, next: &Address) -> Result<()> {
    let mut readable = Vec::new();
    let mut output = Vec::new();
    let mut onward = None;
    loop {
        net.wait(None, &mut readable)?;
        for &token in &readable {
            output.clear();
            if !net.receive(token, |input| stage.answer(input, &mut output))? {
                net.close(token);
            }
            for tuple in output.chunks(super::tuples::TUPLE) {
                // The pipeline is a ring, so no order of starting has every next stage listening.
                let token = onward.map_or_else(|| net.connect(next), Ok)?;
                onward = Some(token);
                net.send(token, tuple)?;
            }
        }
    }
}
