//! MongoDB inserts. It checksums all that it copies, so zIO can only back off.

use std::io::{Read, Write};
use std::time::Instant;

use anyhow::{Result, ensure};

use super::server::{ServerHome, ServerProcess};
use super::{Trial, noise};

/// `body` behind a length that counts itself, as documents and messages both have.
fn sized(body: &[u8]) -> Vec<u8> {
    [&length_field(body.len() + 4), body].concat()
}

fn length_field(len: usize) -> [u8; 4] {
    u32::try_from(len).expect("messages are small").to_le_bytes()
}

fn element(kind: u8, name: &str, value: &[u8]) -> Vec<u8> {
    [&[kind], name.as_bytes(), &[0], value].concat()
}

fn document(elements: &[Vec<u8>]) -> Vec<u8> {
    sized(&[elements.concat(), vec![0]].concat())
}

/// An `OP_MSG` that inserts one document of ten 100 kB fields, as YCSB's load phase does.
fn insert_message() -> Vec<u8> {
    const FIELD: usize = 100_000;
    const OP_MSG: u32 = 2013;
    let string =
        |name, text: &str| element(2, name, &[&length_field(text.len() + 1), text.as_bytes(), &[0]].concat());
    let binary = |index| {
        element(5, &format!("field{index}"), &[&length_field(FIELD)[..], &[0], &noise(FIELD, index)].concat())
    };
    let documents = document(&[element(3, "0", &document(&(0..10).map(binary).collect::<Vec<_>>()))]);
    let command =
        document(&[string("insert", "load"), element(4, "documents", &documents), string("$db", "bench")]);
    // The request's id, the one that it answers, the operation and the flags; then the section's kind.
    sized(&[[1, 0, OP_MSG, 0].map(u32::to_le_bytes).as_flattened(), &[0], &command].concat())
}

pub(super) fn insert(zio: bool) -> Result<Trial> {
    let home = ServerHome::new()?;
    let flags = ["--dbpath", ".", "--nounixsocket", "--port", &home.port.to_string()];
    let server = ServerProcess::start(&home, "mongod", &flags, zio)?;
    let mut stream = server.connect()?;
    let message = insert_message();
    let one_inserted = element(0x10, "n", &1u32.to_le_bytes());
    let mut insert = move || {
        let mut len = [0; 4];
        stream.write_all(&message).and_then(|()| stream.read_exact(&mut len))?;
        let mut reply = vec![0; (u32::from_le_bytes(len) as usize).saturating_sub(4)];
        stream.read_exact(&mut reply)?;
        let inserted = reply.windows(one_inserted.len()).any(|window| window == one_inserted);
        ensure!(inserted, "mongod answered {}", reply.escape_ascii());
        Ok(())
    };
    // The first one also creates the collection.
    insert()?;
    let load = move |length| {
        let start = Instant::now();
        let mut done = 0u32;
        while start.elapsed() < length {
            insert()?;
            done += 1;
        }
        Ok(f64::from(done) / start.elapsed().as_secs_f64())
    };
    Ok(Trial { load: Box::new(load), server, exits: false })
}
