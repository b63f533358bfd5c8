//! The file server behind `tasio stream`. It reads each piece of a file just when TCP can send it, encrypts it in
//! place, and caches nothing. Only the command's interface is stable, and this crate's may change.
//!
//! | Module | Job |
//! |---|---|
//! | `server`, `worker` | the threads, and one thread's loop |
//! | `client` | one connection, from request to request |
//! | `http` | what a request asks, and what the answer is |
//! | `files` | the files, and nothing outside them |
//! | `body` | one response's reads, clocked by the window and put back in order |
//! | `disk` | io_uring and its registered buffers |
//! | `channel`, `tls` | the bytes on the wire, plain or encrypted |

mod backpressure;
mod body;
mod buffer;
mod channel;
mod client;
mod disk;
mod files;
mod http;
mod names;
mod server;
mod tls;
mod worker;

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

pub use server::Server;

/// What to serve, and where.
#[derive(Clone, Debug)]
pub struct Config {
    /// The directory.
    pub root: PathBuf,
    /// With port 0, the kernel picks one.
    pub listen: SocketAddr,
    /// Without one, the server speaks plain HTTP.
    pub identity: Option<Identity>,
    /// How much a client is allowed.
    pub limits: Limits,
}

/// The server's TLS identity, as two PEM files.
#[derive(Clone, Debug)]
pub struct Identity {
    /// The server's certificate, and then those that vouch for it.
    pub chain: PathBuf,
    /// Its private key.
    pub key: PathBuf,
}

/// Timeouts and limits, which only tests change.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The time allowed from the first byte of a handshake or of a request's head to its last.
    pub head: Duration,
    /// The time allowed for a client to begin a request, or to take any more of a response.
    pub idle: Duration,
    /// How many TLS records one key encrypts before it is updated.
    pub records_per_key: u64,
}

impl Default for Limits {
    fn default() -> Self {
        // RFC 8446, 5.5 allows AES-GCM 2^24.5 records.
        Self { head: Duration::from_secs(10), idle: Duration::from_secs(60), records_per_key: 1 << 24 }
    }
}

/// What all threads share. None of it changes.
struct Site {
    files: files::RootDirectory,
    tls: Option<std::sync::Arc<rustls::ServerConfig>>,
    limits: Limits,
}

/// Why the server cannot start or go on.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each message says it")]
pub enum Error {
    #[error("cannot serve {}: {cause} (ROOT must be a directory that this user can enter)", .path.display())]
    Root { path: PathBuf, cause: io::Error },
    #[error("cannot confine requests to ROOT: {0} (it needs openat2, which a seccomp filter may forbid)")]
    Confinement(io::Error),
    #[error("cannot read {}: {cause} (it must hold {wanted}, as PEM)", .path.display())]
    Pem { path: PathBuf, wanted: &'static str, cause: String },
    #[error("cannot use the certificate with the key: {0} (they must be a pair, of RSA, ECDSA or Ed25519)")]
    Identity(rustls::Error),
    #[error("cannot listen at {address}: {cause} ({})", remedy_for(.cause))]
    Listen { address: SocketAddr, cause: io::Error },
    #[error("a thread of the server has failed: {0}")]
    Worker(io::Error),
}

fn remedy_for(cause: &io::Error) -> &'static str {
    match cause.kind() {
        io::ErrorKind::AddrInUse => "stop the program that has the port, or choose another",
        io::ErrorKind::PermissionDenied => "a port below 1024 needs CAP_NET_BIND_SERVICE",
        _ => "the address must be this host's, or one that a running service has from --ip",
    }
}
