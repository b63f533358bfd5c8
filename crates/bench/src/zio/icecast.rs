//! Icecast with a live source and many listeners.

use std::fs;
use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::time::Instant;

use anyhow::{Result, ensure};

use super::server::{ServerHome, ServerProcess};
use super::{Trial, noise};
use crate::tcp::programs::{ICECAST_SOURCE_LOGIN, icecast_configuration};

pub(super) const LISTENERS: usize = 100;
/// The source sends this much at a time, and keeps at most twice as much ahead of the slowest listener.
const PIECE: usize = 64 << 10;

fn request(server: &ServerProcess, head: &str) -> Result<TcpStream> {
    let mut stream = server.connect()?;
    stream.write_all(format!("{head}\r\n\r\n").as_bytes())?;
    let mut lines = BufReader::with_capacity(1, &stream).lines();
    let status = lines.next().transpose()?.unwrap_or_default();
    ensure!(status.contains("200"), "Icecast answered {status:?}");
    lines.find(|line| line.as_ref().is_ok_and(String::is_empty) || line.is_err()).transpose()?;
    Ok(stream)
}

/// The rate is in MiB a second, for all listeners together.
pub(super) fn live(zio: bool) -> Result<Trial> {
    let home = ServerHome::new()?;
    let configuration = icecast_configuration((Ipv4Addr::LOCALHOST, home.port).into(), LISTENERS);
    fs::write(home.directory.path().join("icecast.xml"), configuration)?;
    let server = ServerProcess::start(&home, "icecast2", &["-c", "icecast.xml"], zio)?;
    let head = format!(
        "SOURCE /live HTTP/1.0\r\nAuthorization: Basic {ICECAST_SOURCE_LOGIN}\r\nContent-Type: audio/mpeg"
    );
    let mut source = request(&server, &head)?;
    let mut listeners = Vec::new();
    for _ in 0..LISTENERS {
        let mut listener = server.connect()?;
        listener.write_all(b"GET /live HTTP/1.0\r\n\r\n")?;
        listener.set_nonblocking(true)?;
        listeners.push((listener, None));
    }
    let piece = noise(PIECE, 0);
    let mut room = vec![0; PIECE];
    let mut sent = 0;
    let load = move |length| {
        let start = Instant::now();
        let mut delivered = 0;
        while start.elapsed() < length || delivered == 0 {
            // A listener's place in the stream counts from when its first bytes came. Until then the source sends a
            // piece each millisecond.
            let slowest = listeners.iter().filter_map(|&(_, place)| place).min();
            if slowest.map_or(start.elapsed().as_millis() > (sent / PIECE) as u128, |place| {
                sent < place + 2 * PIECE
            }) {
                source.write_all(&piece)?;
                sent += PIECE;
            }
            for (listener, place) in &mut listeners {
                match listener.read(&mut room) {
                    Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                    count => {
                        let count = count?;
                        ensure!(count != 0, "Icecast dropped a listener");
                        *place = Some(place.unwrap_or(sent) + count);
                        delivered += count;
                    }
                }
            }
        }
        Ok(delivered as f64 / f64::from(1 << 20) / start.elapsed().as_secs_f64())
    };
    Ok(Trial { load: Box::new(load), server, exits: false })
}
