//! The echo server of the zIO paper, which copies each message along a chain of buffers before
//! returning it. Every table has a control: the same server making no copies, without zIO.

use std::hint::black_box;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::sync::mpsc;
use std::thread;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use clap::Args;

use super::server::{ServerHome, ServerProcess};
use super::{Options, Trial, noise, print_heading, size_label};

#[derive(Args, Clone, Copy)]
pub(super) struct Workload {
    port: u16,
    size: usize,
    copies: usize,
    /// Each thread serves one connection.
    threads: usize,
    /// How many bytes at the start of each copy are read.
    touched: usize,
}

const USUAL: Workload = Workload { port: 0, size: 512 << 10, copies: 5, threads: 1, touched: 0 };

pub(super) fn by_copies(options: &Options) -> Result<()> {
    let row = |copies: usize| (copies.to_string(), Workload { copies, ..USUAL });
    table(options, "Copies", [0, 1, 2, 5, 12].map(row))
}

pub(super) fn by_size(options: &Options) -> Result<()> {
    let sizes = [16 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20];
    table(options, "Size", sizes.map(|size| (size_label(size), Workload { size, ..USUAL })))
}

pub(super) fn by_threads(options: &Options) -> Result<()> {
    let row = |threads: usize| (threads.to_string(), Workload { threads, ..USUAL });
    table(options, "Threads", [1, 2, 4, 8].map(row))
}

pub(super) fn by_fraction_touched(options: &Options) -> Result<()> {
    let size = 1 << 20;
    let row =
        |percent: usize| (format!("{percent}%"), Workload { size, touched: size * percent / 100, ..USUAL });
    table(options, "Read", [0, 6, 25, 50, 100].map(row))
}

fn table(options: &Options, varied: &str, rows: impl IntoIterator<Item = (String, Workload)>) -> Result<()> {
    print_heading(varied, "MiB/s", &["No copies"]);
    for (label, workload) in rows {
        let control = || start(Workload { copies: 0, ..workload }, false);
        options.compare(&label, &|zio| start(workload, zio), Some(&control))?;
    }
    Ok(())
}

fn start(Workload { size, copies, threads, touched, .. }: Workload, zio: bool) -> Result<Trial> {
    let home = ServerHome::new()?;
    let arguments = format!("zio echo-server {} {size} {copies} {threads} {touched}", home.port);
    let arguments: Vec<_> = arguments.split(' ').collect();
    trial(ServerProcess::start(&home, std::env::current_exe()?, &arguments, zio)?, threads, size)
}

/// By default glibc may or may not give the heap back after each message, as its layout happens to
/// fall, and that alone changes the result by up to five times.
const STEADY_HEAP: &str =
    "GLIBC_TUNABLES=glibc.malloc.trim_threshold=268435456:glibc.malloc.mmap_threshold=33554432";

/// An echo server on Python's asyncio streams, which copy each message several times.
pub(super) fn asyncio(size: usize, zio: bool) -> Result<Trial> {
    scripted(["python3", "-c", include_str!("asyncio_echo.py")], size, zio)
}

/// An echo server on Node, which joins each message's chunks.
pub(super) fn node(size: usize, zio: bool) -> Result<Trial> {
    scripted(["node", "-e", include_str!("node_echo.js")], size, zio)
}

/// Starts a script that takes its port and the size of a message.
fn scripted([interpreter, flag, script]: [&str; 3], size: usize, zio: bool) -> Result<Trial> {
    let home = ServerHome::new()?;
    let port = home.port.to_string();
    let size_text = size.to_string();
    let arguments = [STEADY_HEAP, interpreter, flag, script, &port, &size_text];
    trial(ServerProcess::start(&home, "env", &arguments, zio)?, 1, size)
}

/// Loads any server that echoes messages of `size` bytes and exits after its connections.
fn trial(server: ServerProcess, connections: usize, size: usize) -> Result<Trial> {
    let connect = |_| Ok((server.connect()?, vec![0; size]));
    let mut clients = (0..connections).map(connect).collect::<Result<Vec<_>>>()?;
    let messages = [0, 1, 2].map(|seed| noise(size, seed));
    let load = move |length| {
        let start = Instant::now();
        let replies = each_in_a_thread(&mut clients, |(stream, reply)| {
            drive(stream, &messages, reply, start + length)
        })?;
        Ok((replies.iter().sum::<usize>() * size) as f64 / f64::from(1 << 20) / start.elapsed().as_secs_f64())
    };
    Ok(Trial { load: Box::new(load), server, exits: true })
}

fn each_in_a_thread<T: Send, R: Send>(
    items: &mut [T],
    work: impl Fn(&mut T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    thread::scope(|scope| {
        let threads: Vec<_> = items.iter_mut().map(|item| scope.spawn(|| work(item))).collect();
        threads.into_iter().map(|thread| thread.join().expect("a connection's thread panicked")).collect()
    })
}

pub(super) fn serve(workload: Workload) -> Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, workload.port))?;
    let mut streams = listener.incoming().take(workload.threads).collect::<Result<Vec<_>, _>>()?;
    each_in_a_thread(&mut streams, |stream| serve_one(stream, workload)).map(drop)
}

fn serve_one(stream: &mut TcpStream, Workload { size, copies, touched, .. }: Workload) -> Result<()> {
    stream.set_nodelay(true)?;
    // No two buffers have the same offset in a page, as in real programs, nor nearly the same, which
    // would make the real copies unusually slow.
    let mut memory = vec![0u8; (copies + 1) * (size + 4400)];
    let mut chain: Vec<_> = memory.chunks_mut(size + 4400).map(|buffer| &mut buffer[..size]).collect();
    while stream.read_exact(chain[0]).is_ok() {
        for hop in 0..copies {
            let (from, to) = chain.split_at_mut(hop + 1);
            to[0].copy_from_slice(from[hop]);
            black_box(to[0][..touched].iter().step_by(64).fold(0, |sum, byte| sum ^ byte));
        }
        stream.write_all(chain[copies])?;
    }
    Ok(())
}

/// Keeps a few messages in flight until `end`, and returns how many came back.
fn drive(mut stream: &TcpStream, messages: &[Vec<u8>], reply: &mut [u8], end: Instant) -> Result<usize> {
    let (sent, in_flight) = mpsc::sync_channel::<&[u8]>(2);
    thread::scope(|scope| {
        scope.spawn(move || {
            let send = |message| {
                sent.send(message).is_ok() && stream.write_all(message).is_ok() && Instant::now() < end
            };
            messages.iter().map(Vec::as_slice).cycle().all(send)
        });
        let mut replies = 0;
        for message in in_flight {
            // Most replies are dropped unread, so that the client is not the bottleneck.
            if replies % 16 != 2 {
                discard(stream, reply)?;
            } else if stream.read_exact(reply).map(|()| reply != message)? {
                stream.shutdown(Shutdown::Both)?;
                bail!("reply {replies} differs from its message");
            }
            replies += 1;
        }
        Ok(replies)
    })
}

/// Drops as many bytes as `room` holds, without copying them.
pub(super) fn discard(stream: &TcpStream, room: &mut [u8]) -> Result<()> {
    let mut done = 0;
    while done < room.len() {
        let rest = &mut room[done..];
        // SAFETY: the buffer has that many bytes. The call goes through libc, so that tasio's socket library sees it.
        let dropped =
            unsafe { libc::recv(stream.as_raw_fd(), rest.as_mut_ptr().cast(), rest.len(), libc::MSG_TRUNC) };
        let dropped = usize::try_from(dropped).map_err(|_| io::Error::last_os_error())?;
        ensure!(dropped != 0, "the server closed a connection");
        done += dropped;
    }
    Ok(())
}
