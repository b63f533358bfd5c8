//! TCP on tasio's fast path, with no preloaded library.

#![allow(dead_code)]

mod connecting;
mod error;
mod listening;
mod pace;
mod service;
mod transport;
