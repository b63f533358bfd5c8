//! The servers, which run until they are killed.

use anyhow::Result;

use super::Address;
use super::buffered::BufferedNetwork;
use super::protocols::Responder;
use super::tuples::Stage;

/// Answers all that one read brings with one write.
pub(super) fn reply(mut net: BufferedNetwork, mut responder: impl Responder) -> Result<()> {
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
pub(super) fn forward(mut net: BufferedNetwork, index: usize, next: &Address) -> Result<()> {
    let mut stage = Stage::new(index);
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
