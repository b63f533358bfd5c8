//! A real server on the loopback, and clients that say exactly what a test wants said.

mod access_log;
mod bad_input;
mod browsers;
mod certificates;
mod dot_names;
mod http;
mod site;
mod stopping;
mod tls;
