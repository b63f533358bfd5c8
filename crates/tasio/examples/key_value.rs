//! A key-value server on the low-level API.
//!
//! ```text
//! cargo run --release -p tasio --example key_value -- 127.0.0.1:7000
//! printf 'SET colour green\nGET colour\n' | nc -N 127.0.0.1 7000
//! ```
//!
//! | Request | Reply |
//! |---|---|
//! | `SET key value` | `STORED` |
//! | `GET key` | `VALUE value`, or `MISSING` |
//! | `DELETE key` | `DELETED`, or `MISSING` |
//!
//! Each is a line, and requests may be pipelined.

use std::collections::HashMap;
use std::io;

use tasio::low::{EventKind, Input, Output, Poller};

const MAX_LINE: usize = 64 << 10;

type Store = HashMap<Vec<u8>, Vec<u8>>;

fn main() -> io::Result<()> {
    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:7000".into());
    let mut poller = Poller::new()?;
    let listener = poller.listen(address, 0)?;
    println!("listening on {}", poller.local_addr(listener)?);
    serve(poller)
}

pub(crate) fn serve(mut poller: Poller) -> io::Result<()> {
    let (mut store, mut events) = (Store::new(), Vec::new());
    loop {
        poller.poll(&mut events, None)?;
        for event in &events {
            let stays_open = match event.kind {
                // It may have been closed earlier in this batch.
                EventKind::Received | EventKind::Sent => poller
                    .stream(event.id)
                    .is_ok_and(|(mut input, mut output)| answer_all(&mut store, &mut input, &mut output)),
                EventKind::Closed(_) => false,
                _ => true,
            };
            if !stays_open {
                poller.close(event.id);
            }
        }
    }
}

/// Answers the requests that are whole, and says whether the client may go on. If it does not read
/// its replies, its requests are left in the stream, which in turn stops it from sending.
fn answer_all(store: &mut Store, input: &mut Input<'_>, output: &mut Output<'_>) -> bool {
    while !output.is_full() {
        let bytes = input.peek(MAX_LINE);
        match bytes.iter().position(|&byte| byte == b'\n') {
            Some(end) => {
                answer(store, bytes[..end].trim_ascii_end(), output);
                input.release(end + 1);
            }
            None if bytes.len() < MAX_LINE => break,
            None => {
                output.write(b"ERROR the line is too long\n");
                return false;
            }
        }
    }
    true
}

fn answer(store: &mut Store, line: &[u8], output: &mut Output<'_>) {
    let mut words = line.splitn(3, |&byte| byte == b' ');
    match (words.next(), words.next(), words.next()) {
        (Some(b"SET"), Some(key), Some(value)) => {
            store.insert(key.into(), value.into());
            output.write(b"STORED\n");
        }
        (Some(b"GET"), Some(key), None) => match store.get(key) {
            // The value goes straight from the table into the stream.
            Some(value) => output.write_with(value.len() + 7, |reply| {
                reply[..6].copy_from_slice(b"VALUE ");
                reply[6..][..value.len()].copy_from_slice(value);
                reply[6 + value.len()] = b'\n';
            }),
            None => output.write(b"MISSING\n"),
        },
        (Some(b"DELETE"), Some(key), None) => {
            output.write(if store.remove(key).is_some() { b"DELETED\n" } else { b"MISSING\n" });
        }
        _ => output.write(b"ERROR use SET, GET or DELETE\n"),
    }
}
