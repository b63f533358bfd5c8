//! An echo server with a thread for each connection. Only its `use` line knows of tasio.
//!
//! ```sh
//! cargo run --example echo 127.0.0.1:7000
//! ```

use std::{env, io, thread};

use tasio::net::{TcpListener, TcpStream};

fn main() -> io::Result<()> {
    let listener = TcpListener::bind(env::args().nth(1).unwrap_or("127.0.0.1:7000".into()))?;
    println!("listening on {}", listener.local_addr()?);
    for stream in listener.incoming() {
        let stream = stream?;
        thread::spawn(move || echo(&stream).inspect_err(|error| eprintln!("{stream:?}: {error}")));
    }
    Ok(())
}

fn echo(stream: &TcpStream) -> io::Result<u64> {
    let (mut reader, mut writer) = (stream, stream);
    io::copy(&mut reader, &mut writer)
}
