//! A served directory, and a client of it.

use std::fs;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::time::Duration;

use rustls::crypto::ring::DEFAULT_CIPHER_SUITES;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned, SupportedCipherSuite};
use tasio_stream::{Config, Identity, Limits, Listen, Privileges, Server};
use tempfile::TempDir;

/// Anything that takes longer has hung.
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);

/// More than the sockets between a server and a client that does not read can hold.
pub(crate) const HUGE: usize = 24 << 20;

/// Bytes among which a lost, repeated or misplaced run shows.
pub(crate) fn pattern(len: usize) -> Vec<u8> {
    let period =
        Vec::from_iter((0u32..).flat_map(|word| word.wrapping_mul(0x9e37_79b1).to_le_bytes()).take(65_521));
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}

pub(crate) fn config_of(root: PathBuf, identity: Option<Identity>) -> Config {
    Config {
        root,
        listen: Listen::Address(([127, 0, 0, 1], 0).into()),
        identity,
        cors: Vec::new(),
        cache_control: Vec::new(),
        access_log: None,
        limits: Limits::default(),
    }
}

pub(crate) struct Site {
    /// It holds the root, and what lies outside that.
    pub(crate) folder: TempDir,
    pub(crate) config: Config,
    pub(crate) server: Server,
    /// What its clients offer.
    pub(crate) suites: Vec<SupportedCipherSuite>,
}

impl Site {
    pub(crate) fn new(tls: bool, limits: Limits) -> Self {
        Self::with(tls, |config| config.limits = limits)
    }

    pub(crate) fn with(tls: bool, adjust: impl FnOnce(&mut Config)) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let [root, chain, key] = ["root", "cert.pem", "key.pem"].map(|name| folder.path().join(name));
        fs::create_dir(&root).unwrap();
        let identity = tls.then(|| tasio_rig::certify(folder.path(), &["127.0.0.1"]).unwrap());
        let identity = identity.map(|()| Identity { chain, key });
        let mut config = config_of(root, identity);
        adjust(&mut config);
        let server = Server::start(&config, Privileges::default()).unwrap();
        config.listen = Listen::Address(server.address());
        Self { folder, config, server, suites: DEFAULT_CIPHER_SUITES.into() }
    }

    pub(crate) fn plain() -> Self {
        Self::new(false, Limits::default())
    }

    /// One that speaks HTTP, and one HTTPS.
    pub(crate) fn both() -> [Self; 2] {
        [false, true].map(|tls| Self::new(tls, Limits::default()))
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.config.root.join(name)
    }

    pub(crate) fn add(&self, name: &str, len: usize) -> Vec<u8> {
        let bytes = pattern(len);
        fs::write(self.path(name), &bytes).unwrap();
        bytes
    }

    pub(crate) fn socket(&self) -> TcpStream {
        let socket = TcpStream::connect(self.server.address()).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).and_then(|()| socket.set_nodelay(true)).unwrap();
        socket
    }

    pub(crate) fn secure(&self) -> Client<StreamOwned<ClientConnection, TcpStream>> {
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_file(self.folder.path().join("cert.pem")).unwrap()).unwrap();
        #[allow(deprecated, reason = "the server has no post-quantum key exchange either")]
        let mut provider = rustls::crypto::ring::default_provider();
        provider.cipher_suites.clone_from(&self.suites);
        let builder =
            ClientConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions();
        let config = builder.unwrap().with_root_certificates(roots).with_no_client_auth();
        let connection = ClientConnection::new(config.into(), self.server.address().ip().into()).unwrap();
        Client(BufReader::new(StreamOwned::new(connection, self.socket())))
    }

    pub(crate) fn client(&self) -> Client<Box<dyn Duplex>> {
        Client(BufReader::new(match self.config.identity {
            Some(_) => Box::new(self.secure().0.into_inner()),
            None => Box::new(self.socket()),
        }))
    }
}

#[track_caller]
pub(crate) fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let began = std::time::Instant::now();
    while !holds() {
        assert!(began.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Why a server of this configuration does not start.
#[track_caller]
pub(crate) fn complaint_about(config: &Config) -> String {
    Server::start(config, Privileges::default()).err().expect("it has started").to_string()
}

pub(crate) trait Duplex: Read + Write {}
impl<T: Read + Write> Duplex for T {}

pub(crate) struct Client<S>(pub(crate) BufReader<S>);

pub(crate) struct Reply {
    pub(crate) status: u16,
    head: String,
    pub(crate) body: Vec<u8>,
}

impl Reply {
    pub(crate) fn find(&self, name: &str) -> Option<&str> {
        self.head.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }

    #[track_caller]
    pub(crate) fn field(&self, name: &str) -> &str {
        self.find(name).unwrap_or_else(|| panic!("no {name} in {}", self.head))
    }
}

/// `fields` has a line for each.
pub(crate) fn request(method: &str, target: &str, fields: &str) -> String {
    let fields = String::from_iter(fields.lines().map(|line| format!("{line}\r\n")));
    format!("{method} {target} HTTP/1.1\r\nHost: test\r\n{fields}\r\n")
}

impl<S: Duplex> Client<S> {
    pub(crate) fn send(&mut self, text: &str) {
        self.0.get_mut().write_all(text.as_bytes()).and_then(|()| self.0.get_mut().flush()).unwrap();
    }

    pub(crate) fn get(&mut self, target: &str, fields: &str) -> Reply {
        self.send(&request("GET", target, fields));
        self.reply()
    }

    pub(crate) fn head(&mut self) -> Reply {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            assert_ne!(self.0.read_line(&mut head).unwrap(), 0, "the connection ended after {head:?}");
        }
        Reply { status: head[9..12].parse().unwrap(), head, body: Vec::new() }
    }

    pub(crate) fn reply(&mut self) -> Reply {
        let mut reply = self.head();
        if !matches!(reply.status, 204 | 304) {
            reply.body.resize(reply.field("Content-Length").parse().unwrap(), 0);
            self.0.read_exact(&mut reply.body).unwrap();
        }
        reply
    }

    /// All that comes until the connection ends, and how it does.
    pub(crate) fn rest(&mut self) -> (Vec<u8>, Result<(), io::ErrorKind>) {
        let mut bytes = Vec::new();
        let end = self.0.read_to_end(&mut bytes).map(drop).map_err(|error| error.kind());
        (bytes, end)
    }

    #[track_caller]
    pub(crate) fn assert_closed(&mut self) {
        assert_eq!(self.rest(), (Vec::new(), Ok(())));
    }
}
