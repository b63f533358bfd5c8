//! `tasio stream`.

use std::io;

use tasio_stream::{Config, Identity, Limits, Server};
use tracing::Level;

use crate::arguments::StreamArgs;

/// It returns only if the server cannot go on.
pub(crate) fn stream(arguments: StreamArgs) -> io::Result<()> {
    crate::ignore_broken_pipes();
    // Each response holds its file open.
    tasio_service::raise_descriptor_limit();
    let _log = crate::log::start(Level::INFO)?;
    let StreamArgs { root, listen, cert, key } = arguments;
    let identity = cert.zip(key).map(|(chain, key)| Identity { chain, key });
    let config = Config { root, listen, identity, limits: Limits::default() };
    Err(io::Error::other(Server::start(&config).map_or_else(|error| error, Server::wait)))
}
