//! TCP on tasio's fast path, with no preloaded library.
//!
//! | Module | For |
//! |---|---|
//! | [`net`] | Programs that use `std::net` |
//! | `tokio` | Programs that use `tokio::net`. It needs the feature `tokio`, or `axum` for `axum::serve`. |
//! | [`low`] | Batches of events, and flow control that is the program's own |
//! | [`server`] | A server whose idle workers steal ready connections |
//!
//! A process finds its service as `tasio run` does, at `TASIO_SOCKET` if that is set, but never starts
//! one. With no service, and for peers that the service cannot reach, the kernel carries the connection. Within a
//! host the kernel opens every connection, and one that is busy is then taken over if its peer uses tasio too.

mod accelerated;
mod client;
mod error;
mod listening;
pub mod low;
pub mod net;
mod options;
pub mod server;
#[cfg(feature = "tokio")]
pub mod tokio;
mod transport;
