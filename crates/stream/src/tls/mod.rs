//! TLS 1.3 (RFC 8446) and 1.2 (RFC 5246). rustls makes the handshake and derives the keys. The records after it are
//! ours, since rustls would copy each.

mod handshake;
mod identity;
mod record;
mod session;

use std::sync::{Arc, PoisonError, RwLock};

use rustls::ServerConfig;
use rustls::crypto::CryptoProvider;
use rustls::crypto::ring::{self, Ticketer, cipher_suite};
use rustls::sign::SingleCertAndKey;

pub(crate) use self::handshake::Handshake;
pub use self::identity::Flaw;
pub(crate) use self::record::most_framing_for;
pub(crate) use self::session::TlsSession;
use crate::{Error, Identity, Privileges};

/// The outcome of one attempt to receive.
pub(crate) enum Received {
    None,
    /// The start of a record or of the handshake, and no more.
    Part,
    /// Something was taken in, and there may be more.
    Some,
    /// The handshake is over.
    HandshakeDone,
    /// The client has said that it will send no more.
    End,
    Broken,
}

/// What new connections make their handshakes with.
pub(crate) struct Acceptor {
    identity: Identity,
    config: RwLock<Arc<ServerConfig>>,
}

impl Acceptor {
    pub(crate) fn new(identity: Identity, privileges: &Privileges) -> Result<Self, Error> {
        Ok(Self { config: RwLock::new(configure(&identity, privileges)?), identity })
    }

    /// The tickets' key changes too, so no client resumes a session of the old certificate.
    pub(crate) fn reload(&self, privileges: &Privileges) -> Result<(), Error> {
        let config = configure(&self.identity, privileges)?;
        *self.config.write().unwrap_or_else(PoisonError::into_inner) = config;
        Ok(())
    }

    fn current(&self) -> Arc<ServerConfig> {
        self.config.read().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

fn configure(identity: &Identity, privileges: &Privileges) -> Result<Arc<ServerConfig>, Error> {
    let certified = SingleCertAndKey::from(identity::load(identity, privileges)?);
    // These are in the order of their speed on a server.
    let cipher_suites = vec![
        cipher_suite::TLS13_AES_128_GCM_SHA256,
        cipher_suite::TLS13_AES_256_GCM_SHA384,
        cipher_suite::TLS13_CHACHA20_POLY1305_SHA256,
        cipher_suite::TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256,
        cipher_suite::TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256,
        cipher_suite::TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384,
        cipher_suite::TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384,
        cipher_suite::TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256,
        cipher_suite::TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256,
    ];
    #[allow(deprecated, reason = "it lacks post-quantum key exchange, but builds in seconds")]
    let provider = CryptoProvider { cipher_suites, ..ring::default_provider() };
    let builder = ServerConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions();
    let mut config =
        builder.map_err(Error::Tls)?.with_no_client_auth().with_cert_resolver(Arc::new(certified));
    config.ignore_client_order = true;
    config.enable_secret_extraction = true;
    config.alpn_protocols = vec![b"http/1.1".into(), b"http/1.0".into()];
    config.ticketer = Ticketer::new().map_err(Error::Tls)?;
    Ok(config.into())
}
