//! TLS 1.3 (RFC 8446). rustls makes the handshake and derives the keys. The records after it are ours, since
//! rustls would copy each.

mod handshake;
mod record;
mod session;

use std::path::Path;
use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::crypto::ring::{self, Ticketer, cipher_suite};
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, version};

pub(crate) use self::handshake::Handshake;
pub(crate) use self::record::framing_for;
pub(crate) use self::session::TlsSession;
use crate::{Error, Identity};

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

pub(crate) fn configure(identity: &Identity) -> Result<Arc<ServerConfig>, Error> {
    let chain = CertificateDer::pem_file_iter(&identity.chain)
        .and_then(|certificates| certificates.collect::<Result<Vec<_>, _>>())
        .and_then(|chain| if chain.is_empty() { Err(pem::Error::NoItemsFound) } else { Ok(chain) })
        .map_err(|cause| unreadable(&identity.chain, "a certificate", cause))?;
    let key = PrivateKeyDer::from_pem_file(&identity.key)
        .map_err(|cause| unreadable(&identity.key, "a private key with no passphrase", cause))?;
    let cipher_suites = vec![cipher_suite::TLS13_AES_128_GCM_SHA256, cipher_suite::TLS13_AES_256_GCM_SHA384];
    #[allow(deprecated, reason = "it lacks post-quantum key exchange, but builds in seconds")]
    let provider = CryptoProvider { cipher_suites, ..ring::default_provider() };
    let mut config = ServerConfig::builder_with_provider(provider.into())
        .with_protocol_versions(&[&version::TLS13])
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
        .map_err(Error::Identity)?;
    // Every client has the first suite, which is the quicker.
    config.ignore_client_order = true;
    config.enable_secret_extraction = true;
    config.alpn_protocols = vec![b"http/1.1".into(), b"http/1.0".into()];
    config.ticketer = Ticketer::new().map_err(Error::Identity)?;
    Ok(config.into())
}

fn unreadable(path: &Path, wanted: &'static str, cause: pem::Error) -> Error {
    Error::Pem { path: path.into(), wanted, cause: cause.to_string() }
}
