//! TCP on tasio's fast path, with no preloaded library.

#![allow(dead_code)]

mod connecting;
mod error;
mod listening;
pub mod low;
mod pace;
pub mod server;
mod service;
mod transport;
