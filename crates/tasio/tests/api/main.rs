//! The public API, against real services. It is one binary, since each takes long to link.

#![allow(dead_code)]

mod low;
mod support;
