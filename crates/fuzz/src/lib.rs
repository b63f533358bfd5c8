//! Fuzz targets for all that a peer or a client can give the service, or a spliced peer.
//!
//! A target reads its input as a series of choices, plays them against the real code, and panics if
//! that misbehaves. Any bytes are a valid input, and random ones already go deep. So `cargo test` gives
//! the targets seeded noise, and `ci/fuzz` lets libFuzzer steer. A change to a target's choices changes
//! what its files in `regressions/` mean.

mod addresses;
mod control;
mod frames;
mod input;
mod memory;
mod oracle;
mod packets;
mod peer;
mod program;
mod rig;
mod scribble;
mod segments;
mod splice;

pub use input::set_tracing;

/// Plays one input, and panics on a finding.
pub type Target = fn(&[u8]);

/// The target with this name.
pub fn target(name: &str) -> Option<Target> {
    Some(match name {
        "frames" => frames::frames,
        "segments" => segments::segments,
        "memory" => memory::memory,
        "control" => control::control,
        "splice" => splice::splice,
        _ => return None,
    })
}
