//! Listeners that fetch one file over HTTP as fast as it comes, and check every byte.

use anyhow::{Result, ensure};

use super::buffered::BufferedNetwork;
use super::network::{Address, Token};
use super::{Tally, Window, entry, head_len, now, report};
use crate::noise::noise;

pub(crate) const FILE_NAME: &str = "programme.mp3";

/// The file repeats, so that checking it stays in the cache. A prime is in step with no buffer.
const PERIOD: usize = 65_521;
const REPEATS: usize = 256;

pub(crate) fn file_contents() -> Vec<u8> {
    noise(PERIOD, 0).repeat(REPEATS)
}

#[derive(Clone, Copy, Default)]
struct Download {
    /// How much of the file has come, once the header has.
    position: Option<usize>,
    served: bool,
}

struct Audience<'a> {
    net: BufferedNetwork,
    server: &'a Address,
    period: Vec<u8>,
    /// By token.
    listeners: Vec<Download>,
}

pub(super) fn run(net: BufferedNetwork, count: usize, server: &Address) -> Result<()> {
    let mut audience = Audience { net, server, period: noise(PERIOD, 0), listeners: Vec::new() };
    let mut readable = Vec::new();
    let mut tally = Tally::default();
    report::<()>(())?;
    (0..count).try_for_each(|_| audience.connect(false))?;
    while audience.served() < count {
        audience.net.wait(None, &mut readable)?;
        readable.iter().try_for_each(|&token| audience.receive(token, true).map(drop))?;
    }
    for listener in &mut audience.listeners {
        listener.served = false;
    }
    let window: Window = report(())?;
    while now() < window.end {
        audience.net.wait(None, &mut readable)?;
        for &token in &readable {
            let counts = window.contains(now());
            tally.received += audience.receive(token, counts)? as u64 * u64::from(counts);
        }
    }
    report(Tally { served: audience.served(), ..tally })
}

impl Audience<'_> {
    fn connect(&mut self, served: bool) -> Result<()> {
        let token = self.net.connect(self.server)?;
        *entry(&mut self.listeners, token) = Download { position: None, served };
        self.net.send(token, format!("GET /{FILE_NAME} HTTP/1.0\r\n\r\n").as_bytes())
    }

    fn served(&self) -> usize {
        self.listeners.iter().filter(|listener| listener.served).count()
    }

    /// Returns the number of the file's bytes that came.
    fn receive(&mut self, token: Token, counts: bool) -> Result<usize> {
        let listener = &mut self.listeners[token];
        let mut received = 0;
        let open = self.net.receive(token, |input| {
            let Some(position) = &mut listener.position else {
                let len = head_len(input)?;
                listener.position = len.map(|_| 0);
                return Ok(len);
            };
            let expected = &self.period[*position % PERIOD..];
            let length = input.len().min(expected.len());
            ensure!(input[..length] == expected[..length], "the file has wrong bytes after {position}");
            *position += length;
            received += length;
            Ok(Some(length))
        })?;
        listener.served |= counts && received != 0;
        if !open {
            let Download { position, served } = std::mem::take(listener);
            let len = position.unwrap_or(0);
            ensure!(len == PERIOD * REPEATS, "the file ended after {len} bytes");
            self.net.close(token);
            self.connect(served)?;
        }
        Ok(received)
    }
}
