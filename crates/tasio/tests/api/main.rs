//! The public API, against real services. It is one binary, since each takes long to link.

mod elision;
mod like_std;
#[cfg(feature = "tokio")]
mod like_tokio;
mod low;
mod net;
mod support;
mod takeover;
#[cfg(feature = "tokio")]
mod tokio_runtimes;
#[cfg(all(feature = "tokio", feature = "in-process"))]
mod wire;
