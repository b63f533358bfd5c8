//! With zIO preloaded, large messages pass through a server without being copied.

use std::io::{Read, Write};
use std::net::SocketAddr;
use std::thread;

use crate::support::{pattern, under_zio};

const SIZE: usize = 512 << 10;
const MESSAGES: usize = 20;

/// Its calls are too small for zIO to have a part in.
fn check_echoes(address: SocketAddr) {
    let (mut client, bytes) = (tasio::net::TcpStream::connect(address).unwrap(), pattern(SIZE + MESSAGES));
    for message in bytes.windows(SIZE).take(MESSAGES) {
        for part in message.chunks(8000) {
            client.write_all(part).unwrap();
        }
        for part in message.chunks(8000) {
            let mut echoed = vec![0; part.len()];
            client.read_exact(&mut echoed).unwrap();
            assert!(echoed == part);
        }
    }
}

fn assert_elided(server: impl Fn()) {
    let Some(reports) = under_zio(server) else { return };
    for counter in ["borrowed_bytes", "referenced_bytes"] {
        let bytes: u64 = reports.iter().filter_map(|report| report["zio"][counter].as_u64()).sum();
        assert!(bytes > (MESSAGES * SIZE * 3 / 4) as u64, "{reports:?}");
    }
}

#[test]
fn a_server_on_std_like_sockets_copies_next_to_nothing() {
    assert_elided(|| {
        let listener = tasio::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let client = thread::spawn(move || check_echoes(address));
        let (mut stream, mut buffer) = (listener.accept().unwrap().0, vec![1; SIZE]);
        while stream.read_exact(&mut buffer).is_ok() {
            stream.write_all(&buffer).unwrap();
        }
        client.join().unwrap();
    });
}

#[cfg(feature = "tokio")]
#[test]
fn a_server_on_tokio_copies_next_to_nothing() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    assert_elided(|| {
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
            let listener = tasio::tokio::TcpListener::bind("127.0.0.1:0").await.unwrap();
            let address = listener.local_addr().unwrap();
            let client = thread::spawn(move || check_echoes(address));
            let (mut stream, mut buffer) = (listener.accept().await.unwrap().0, vec![1; SIZE]);
            while stream.read_exact(&mut buffer).await.is_ok() {
                stream.write_all(&buffer).await.unwrap();
            }
            client.join().unwrap();
        });
    });
}
