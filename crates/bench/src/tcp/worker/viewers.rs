//! Viewers that fetch one chunk of a catalogue after another, over HTTP or HTTPS.
//!
//! Each checks every byte of its first chunk, and every sixteenth viewer of all its chunks. The others then only
//! count, without decrypting, or this program would be the limit.

use std::io::{BufRead, Write};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore};
use serde::{Deserialize, Serialize};

use super::buffered::BufferedNetwork;
use super::network::{Address, Token};
use super::{Tally, Window, entry, head_len, now, report};
use crate::noise::noise;

pub(crate) const CHUNK: usize = 300_000;

const CHECKED: usize = 16;

/// A slow viewer reads once in this time, and at most 128 KiB.
const SLOW_GAP: Duration = Duration::from_secs(4);

/// Linux charges a sender on the same machine for waking its receiver's CPU, which took a fifth of nginx's time.
/// So viewers on the kernel never sleep in `epoll_wait`, and look again after this long.
const POLL_GAP: Duration = Duration::from_micros(200);

/// The figure that says how many chunks were asked for in all.
pub(crate) const REQUESTS: &str = "requests";

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Viewing {
    pub(crate) viewers: usize,
    pub(crate) chunks: usize,
    pub(crate) tls: bool,
    pub(crate) slow: bool,
    pub(crate) on_kernel: bool,
}

/// The chunks, each of which is a different stretch of the same noise.
pub(crate) struct Contents(Vec<u8>);

impl Contents {
    /// A prime.
    const STARTS: usize = 65_521;

    pub(crate) fn new() -> Self {
        Self(noise(Self::STARTS + CHUNK, 0))
    }

    pub(crate) fn of(&self, chunk: usize) -> &[u8] {
        &self.0[chunk % Self::STARTS..][..CHUNK]
    }
}

#[derive(Default)]
struct Viewer {
    tls: Option<Box<ClientConnection>>,
    chunk: usize,
    /// How much of the response has come, and how much of any response is its head.
    position: usize,
    head_len: usize,
    is_counting: bool,
    /// While it is counting: the bytes that the record under way still has on the wire, and its content's length.
    record: (usize, usize),
    has_finished_one: bool,
    served: bool,
}

struct Viewers {
    net: BufferedNetwork,
    viewing: Viewing,
    contents: Contents,
    /// By token.
    all: Vec<Viewer>,
    requests: usize,
}

pub(super) fn run(net: BufferedNetwork, viewing: Viewing, server: &Address) -> Result<()> {
    let mut viewers = Viewers { net, viewing, contents: Contents::new(), all: Vec::new(), requests: 0 };
    let config = viewing.tls.then(tls_config).transpose()?;
    let mut readable = Vec::new();
    let mut tally = Tally::default();
    report::<()>(())?;
    let mut tokens = Vec::new();
    let mut finished = 0;
    while finished < viewing.viewers {
        while tokens.len() < viewing.viewers.min(finished + 100) {
            tokens.push(viewers.join(server, config.as_ref())?);
        }
        viewers.net.wait(None, &mut readable)?;
        for &token in &readable {
            finished += usize::from(viewers.watch(token)?.1);
        }
    }
    let window: Window = report(())?;
    tokens.iter().try_for_each(|&token| viewers.ask(token))?;
    let mut turns = tokens.iter().cycle();
    while now() < window.end {
        if viewing.slow {
            std::thread::sleep(SLOW_GAP / 100);
            readable = turns.by_ref().take(tokens.len().div_ceil(100)).copied().collect();
        } else {
            viewers.net.wait(viewing.on_kernel.then_some(Duration::ZERO), &mut readable)?;
            if viewing.on_kernel && readable.is_empty() {
                std::thread::sleep(POLL_GAP);
            }
        }
        for &token in &readable {
            let counts = window.contains(now());
            let (bytes, is_whole) = viewers.watch(token)?;
            tally.received += if counts { bytes as u64 } else { 0 };
            viewers.all[token].served |= counts && bytes != 0;
            if is_whole {
                viewers.ask(token)?;
            }
        }
    }
    let served = viewers.all.iter().filter(|viewer| viewer.served).count();
    report(Tally { served, figures: vec![(REQUESTS.into(), viewers.requests as f64)], ..tally })
}

fn tls_config() -> Result<Arc<ClientConfig>> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file("cert.pem")?)?;
    #[allow(deprecated, reason = "neither server has post-quantum key exchange")]
    let builder = ClientConfig::builder();
    Ok(builder.with_root_certificates(roots).with_no_client_auth().into())
}

impl Viewers {
    fn join(&mut self, server: &Address, config: Option<&Arc<ClientConfig>>) -> Result<Token> {
        let ip = server.tcp()?.ip();
        let tls = config.map(|config| ClientConnection::new(config.clone(), ip.into())).transpose()?;
        let token = self.net.connect(server)?;
        entry(&mut self.all, token).tls = tls.map(Box::new);
        self.ask(token).map(|()| token)
    }

    fn ask(&mut self, token: Token) -> Result<()> {
        let viewer = &mut self.all[token];
        viewer.chunk = self.requests % self.viewing.chunks;
        viewer.position = 0;
        viewer.is_counting = viewer.has_finished_one && !token.is_multiple_of(CHECKED);
        self.requests += 1;
        let request = format!("GET /{}.m4s HTTP/1.1\r\nHost: bench\r\n\r\n", viewer.chunk);
        match &mut viewer.tls {
            Some(tls) => tls.writer().write_all(request.as_bytes())?,
            None => self.net.send(token, request.as_bytes())?,
        }
        self.flush(token)
    }

    fn flush(&mut self, token: Token) -> Result<()> {
        let mut records = Vec::new();
        while let Some(tls) = self.all[token].tls.as_mut().filter(|tls| tls.wants_write()) {
            tls.write_tls(&mut records)?;
        }
        self.net.send(token, &records)
    }

    /// Returns the number of the response's bytes that came, and whether they completed it.
    fn watch(&mut self, token: Token) -> Result<(usize, bool)> {
        let viewer = &mut self.all[token];
        let before = viewer.position;
        let expected = self.contents.of(viewer.chunk);
        let is_open = self.net.receive(token, |input| viewer.take(input, expected))?;
        ensure!(is_open, "the server closed a connection");
        ensure!(viewer.position <= viewer.head_len + CHUNK, "a response was too long");
        let bytes = viewer.position - before;
        let is_whole = bytes != 0 && viewer.position == viewer.head_len + CHUNK;
        viewer.has_finished_one |= is_whole;
        self.flush(token).map(|()| (bytes, is_whole))
    }
}

impl Viewer {
    fn take(&mut self, mut input: &[u8], expected: &[u8]) -> Result<Option<usize>> {
        let Some(mut tls) = self.tls.take_if(|_| !self.is_counting) else {
            return match (self.is_counting, self.tls.is_some()) {
                (true, true) => Ok(self.count_records(input)),
                (true, false) => {
                    self.position += input.len();
                    Ok(Some(input.len()))
                }
                (false, _) => self.check(input, expected),
            };
        };
        let taken = tls.read_tls(&mut input)?;
        while tls.process_new_packets()?.plaintext_bytes_to_read() != 0 {
            let mut reader = tls.reader();
            let checked = self.check(reader.fill_buf()?, expected)?.context("a head spans two records")?;
            reader.consume(checked);
        }
        self.tls = Some(tls);
        Ok(Some(taken))
    }

    /// A record has a header of five bytes, and seventeen after its content.
    fn count_records(&mut self, input: &[u8]) -> Option<usize> {
        if self.record.0 == 0 {
            let &[.., high, low] = input.first_chunk::<5>()?;
            let sealed = usize::from(u16::from_be_bytes([high, low]));
            self.record = (5 + sealed, sealed.saturating_sub(17));
        }
        let taken = self.record.0.min(input.len());
        self.record.0 -= taken;
        self.position += if self.record.0 == 0 { self.record.1 } else { 0 };
        Some(taken)
    }

    fn check(&mut self, input: &[u8], expected: &[u8]) -> Result<Option<usize>> {
        if self.position == 0 {
            let Some(len) = head_len(input)? else { return Ok(None) };
            self.head_len = len;
            self.position = len;
            return Ok(Some(len));
        }
        let at = self.position - self.head_len;
        ensure!(expected[at..].starts_with(input), "chunk {} has wrong bytes after {at}", self.chunk);
        self.position += input.len();
        Ok(Some(input.len()))
    }
}
