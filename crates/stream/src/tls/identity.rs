//! Loading the certificate and its key, and saying what is wrong with them.

use std::io::Read;
use std::path::Path;

use rustls::crypto::ring::sign::any_supported_type;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use x509_parser::objects::{oid_registry, oid2sn};
use x509_parser::prelude::{ASN1Time, FromDer, X509Certificate};
use x509_parser::public_key::PublicKey;

use crate::privileges::{Access, Privileges};
use crate::{Error, Identity};

const MAX_FILE: u64 = 1 << 20;

/// What is wrong with one of the two files.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each message says it")]
pub enum Flaw {
    #[error("{0}")]
    Unreadable(std::io::Error),
    #[error("it is over 1 MiB, and so is no certificate or key")]
    TooLong,
    #[error("it is not PEM (openssl converts DER and PKCS #12)")]
    NotPem,
    #[error("it must hold {0}, and has none")]
    Lacks(&'static str),
    #[error("it is cut short: a BEGIN line has no END line")]
    CutShort,
    #[error("its PEM is damaged: {0}")]
    Damaged(pem::Error),
    #[error("its certificate number {0} is damaged")]
    DamagedCertificate(usize),
    #[error("the key is encrypted with a passphrase (`openssl pkey` removes that)")]
    Encrypted,
    #[error(
        "the key is unsupported or damaged, and its certificate is for {0} \
         (use RSA of 2048, 3072 or 4096 bits, ECDSA on P-256 or P-384, or Ed25519)"
    )]
    UnsupportedKey(String),
    #[error("the key does not match the certificate (they must be a pair)")]
    NotAPair,
    #[error(
        "the chain is reversed or out of order: the server's own certificate is number {0}, and must be first"
    )]
    Reversed(usize),
    #[error("the certificate expired on {0} (renew it, or check this host's clock)")]
    Expired(ASN1Time),
    #[error("the certificate is not valid until {0} (check this host's clock)")]
    NotYetValid(ASN1Time),
}

pub(super) fn load(identity: &Identity, privileges: &Privileges) -> Result<CertifiedKey, Error> {
    let in_chain = |flaw| Error::Identity { path: identity.chain.clone(), flaw };
    let in_key = |flaw| Error::Identity { path: identity.key.clone(), flaw };
    let chain = read_pem(&identity.chain, privileges).and_then(|text| chain_in(&text)).map_err(in_chain)?;
    let certificates = parse_all(&chain).map_err(in_chain)?;
    let key = read_pem(&identity.key, privileges).and_then(|text| key_in(&text)).map_err(in_key)?;
    let key = key.and_then(|key| any_supported_type(&key).ok());
    let key = key.ok_or_else(|| in_key(Flaw::UnsupportedKey(kind_of_key(&certificates[0]))))?;
    let is_own = |certificate: &X509Certificate<'_>| {
        key.public_key().is_some_and(|public| *public == *certificate.public_key().raw)
    };
    match certificates.iter().position(is_own) {
        Some(0) => check_dates(&certificates).map_err(in_chain)?,
        Some(index) => return Err(in_chain(Flaw::Reversed(index + 1))),
        None => return Err(in_key(Flaw::NotAPair)),
    }
    Ok(CertifiedKey::new(chain, key))
}

/// The file's text, with each section's first and last line at the start of a line. Joining two files, or pasting
/// from a page, leaves them elsewhere.
fn read_pem(path: &Path, privileges: &Privileges) -> Result<String, Flaw> {
    let mut bytes = Vec::new();
    let file = privileges.open(path, Access::Read);
    if file.and_then(|file| file.take(MAX_FILE + 1).read_to_end(&mut bytes)).map_err(Flaw::Unreadable)? as u64
        > MAX_FILE
    {
        return Err(Flaw::TooLong);
    }
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    if !bytes.is_empty() && !text.contains("-----BEGIN ") {
        return Err(Flaw::NotPem);
    }
    if text.matches("-----BEGIN ").count() > text.matches("-----END ").count() {
        return Err(Flaw::CutShort);
    }
    Ok(text.replace("-----BEGIN ", "\n-----BEGIN ").replace("-----END ", "\n-----END "))
}

/// There is at least one.
fn chain_in(text: &str) -> Result<Vec<CertificateDer<'static>>, Flaw> {
    let chain: Vec<_> =
        CertificateDer::pem_slice_iter(text.as_bytes()).collect::<Result<_, _>>().map_err(Flaw::Damaged)?;
    if chain.is_empty() { Err(Flaw::Lacks("a certificate")) } else { Ok(chain) }
}

/// It is `None` for a key in a form that rustls does not know, such as DSA's.
fn key_in(text: &str) -> Result<Option<PrivateKeyDer<'static>>, Flaw> {
    match PrivateKeyDer::from_pem_slice(text.as_bytes()) {
        Ok(key) => Ok(Some(key)),
        Err(_) if text.contains("ENCRYPTED") => Err(Flaw::Encrypted),
        Err(pem::Error::NoItemsFound) if text.contains("PRIVATE KEY") => Ok(None),
        Err(pem::Error::NoItemsFound) => Err(Flaw::Lacks("a private key")),
        Err(error) => Err(Flaw::Damaged(error)),
    }
}

fn parse_all<'a>(chain: &'a [CertificateDer<'_>]) -> Result<Vec<X509Certificate<'a>>, Flaw> {
    let parse = |(certificate, number): (&'a CertificateDer<'_>, usize)| {
        X509Certificate::from_der(certificate)
            .map(|(_, parsed)| parsed)
            .map_err(|_| Flaw::DamagedCertificate(number))
    };
    chain.iter().zip(1..).map(parse).collect()
}

fn kind_of_key(certificate: &X509Certificate<'_>) -> String {
    let info = certificate.public_key();
    if let Ok(PublicKey::RSA(key)) = info.parsed() {
        return format!("RSA of {} bits", key.key_size());
    }
    let curve = info.algorithm.parameters.as_ref().and_then(|parameters| parameters.as_oid().ok());
    let kind = curve.as_ref().unwrap_or(&info.algorithm.algorithm);
    oid2sn(kind, oid_registry()).map_or_else(|_| format!("the kind {kind}"), String::from)
}

/// A client may find a way round a later certificate that has expired, but never round the server's own.
fn check_dates(certificates: &[X509Certificate<'_>]) -> Result<(), Flaw> {
    let now = ASN1Time::now();
    let own = certificates[0].validity();
    if own.not_after < now {
        return Err(Flaw::Expired(own.not_after));
    }
    if own.not_before > now {
        return Err(Flaw::NotYetValid(own.not_before));
    }
    for certificate in certificates.iter().filter(|certificate| certificate.validity().not_after < now) {
        let subject = certificate.subject().to_string();
        tracing::warn!(
            "the chain's certificate for {subject:?} expired on {}",
            certificate.validity().not_after
        );
    }
    Ok(())
}
