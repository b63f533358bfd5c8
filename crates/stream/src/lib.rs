//! The file server behind `tasio stream`. It reads each piece of a file just when TCP can send it, encrypts it in
//! place, and caches nothing. Only the command's interface is stable, and this crate's may change.
//!
//! | Module | Job |
//! |---|---|
//! | `server`, `worker` | the threads, and one thread's loop |
//! | `listen`, `privileges` | where it listens, and as whom |
//! | `client` | one connection, from request to request |
//! | `http` | what a request asks, and what the answer is |
//! | `files` | the files, and nothing outside them |
//! | `body` | one response's reads, clocked by the window and put back in order |
//! | `disk`, `background` | io_uring and its registered buffers, and a pool of threads for what that cannot do |
//! | `channel`, `tls` | the bytes on the wire, plain or encrypted |
//! | `access_log` | a line for each response |

mod access_log;
mod background;
mod backpressure;
mod body;
mod buffer;
mod channel;
mod client;
mod disk;
mod files;
mod http;
mod listen;
mod names;
mod privileges;
mod server;
mod tls;
mod worker;

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

pub use self::http::{CacheRule, Origin};
pub use self::listen::Listen;
pub use self::privileges::Privileges;
pub use self::server::{Remote, Server};
pub use self::tls::Flaw;

/// What to serve, and where.
#[derive(Clone, Debug)]
pub struct Config {
    /// The directory.
    pub root: PathBuf,
    /// The address, or the port alone.
    pub listen: Listen,
    /// Without one, the server speaks plain HTTP.
    pub identity: Option<Identity>,
    /// The origins whose pages may read the responses.
    pub cors: Vec<Origin>,
    /// What overrides the default `Cache-Control`.
    pub cache_control: Vec<CacheRule>,
    /// Where each response is logged. `-` is the standard output.
    pub access_log: Option<PathBuf>,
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
    /// How many TLS records one key encrypts before it is updated, or the connection ends.
    pub records_per_key: u64,
}

impl Default for Limits {
    fn default() -> Self {
        // RFC 8446, 5.5 allows AES-GCM 2^24.5 records.
        Self { head: Duration::from_secs(10), idle: Duration::from_secs(60), records_per_key: 1 << 24 }
    }
}

/// What all threads share.
struct Site {
    config: Config,
    files: Arc<files::RootDirectory>,
    tls: Option<tls::Acceptor>,
    privileges: Arc<Privileges>,
}

impl Site {
    /// It changes the process's user, if it is to.
    fn open(config: &Config, privileges: Privileges) -> Result<Self, Error> {
        // The way to the root may be closed to the user.
        let files = files::RootDirectory::new(&config.root)?;
        privileges.change_user()?;
        files.check_access(&config.root)?;
        let tls =
            config.identity.clone().map(|identity| tls::Acceptor::new(identity, &privileges)).transpose()?;
        Ok(Self { config: config.clone(), files: files.into(), tls, privileges: privileges.into() })
    }
}

/// Why the server cannot start or go on.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each message says it")]
pub enum Error {
    #[error("cannot serve {}: {cause} (ROOT must be a directory that this user can enter)", .path.display())]
    Root { path: PathBuf, cause: io::Error },
    #[error("cannot confine requests to ROOT: {0} (it needs openat2, which a seccomp filter may forbid)")]
    Confinement(io::Error),
    #[error("cannot use {}: {flaw}", .path.display())]
    Identity { path: PathBuf, flaw: Flaw },
    #[error("cannot set up TLS: {0}")]
    Tls(rustls::Error),
    #[error("cannot open the access log {}: {cause}", .path.display())]
    AccessLog { path: PathBuf, cause: io::Error },
    #[error("there is no user {0:?} (--user takes a name or a number)")]
    UnknownUser(String),
    #[error("cannot become the user {name:?}: {cause} (--user needs root, with CAP_SETUID and CAP_SETGID)")]
    User { name: String, cause: io::Error },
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
