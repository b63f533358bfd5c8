//! A real server on the loopback, and clients that say exactly what a test wants said.

mod bad_input;
mod dot_names;
mod http;
mod site;
mod tls;
