//! Redis with large values.

use std::fs::File;
use std::io::{BufRead, BufReader, IoSlice, Read, Write};
use std::net::TcpStream;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::server::{ServerHome, ServerProcess};
use super::{Trial, echo, noise};

/// Each has a key of its own, and one request in flight.
const CLIENTS: usize = 8;

fn start(home: &Rc<ServerHome>, flags: &[&str], zio: bool) -> Result<ServerProcess> {
    let port = home.port.to_string();
    let usual = ["--bind", "127.0.0.1", "--port", &port, "--save", "", "--enable-debug-command", "yes"];
    ServerProcess::start(home, "redis-server", &[&usual, flags].concat(), zio)
}

struct RedisClient(BufReader<TcpStream>);

impl RedisClient {
    /// Connects, and waits until the server has loaded its data.
    fn new(server: &ServerProcess) -> Result<Self> {
        let mut client = Self(BufReader::with_capacity(256, server.connect()?));
        while client.ask("PING").is_err_and(|error| error.to_string().contains("LOADING")) {
            std::thread::sleep(Duration::from_millis(50));
        }
        Ok(client)
    }

    fn send(&mut self, command: &str) -> Result<()> {
        Ok(self.0.get_mut().write_all(format!("{command}\r\n").as_bytes())?)
    }

    fn send_set(&mut self, key: usize, value: &[u8]) -> Result<()> {
        let header =
            format!("*3\r\n$3\r\nSET\r\n${}\r\n{key}\r\n${}\r\n", key.to_string().len(), value.len());
        let mut parts = &mut [header.as_bytes(), value, b"\r\n"].map(IoSlice::new)[..];
        while !parts.is_empty() {
            let sent = self.0.get_mut().write_vectored(parts)?;
            IoSlice::advance_slices(&mut parts, sent);
        }
        Ok(())
    }

    fn line(&mut self) -> Result<String> {
        let mut line = String::new();
        self.0.read_line(&mut line)?;
        ensure!(!line.is_empty() && !line.starts_with('-'), "Redis answered {line:?}");
        Ok(line.trim_end().into())
    }

    /// A reply that is a line or a string.
    fn reply(&mut self) -> Result<Vec<u8>> {
        let line = self.line()?;
        let Some(Ok(len)) = line.strip_prefix('$').map(str::parse::<usize>) else { return Ok(line.into()) };
        let mut bytes = vec![0; len + 2];
        self.0.read_exact(&mut bytes)?;
        bytes.truncate(len);
        Ok(bytes)
    }

    /// Drops a string reply that, with its line end, is as long as `room`.
    fn skip_reply(&mut self, room: &mut [u8]) -> Result<()> {
        self.line()?;
        let buffered = self.0.buffer().len();
        self.0.consume(buffered);
        echo::discard(self.0.get_ref(), &mut room[buffered..])
    }

    fn expect_value(&mut self, value: &[u8]) -> Result<()> {
        ensure!(self.reply()? == value, "Redis returned a wrong value");
        Ok(())
    }

    fn ask(&mut self, command: &str) -> Result<String> {
        self.send(command)?;
        Ok(String::from_utf8(self.reply()?)?)
    }

    fn info(&mut self, field: &str) -> Result<f64> {
        let info = self.ask("INFO")?;
        let value = info.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')?.parse().ok());
        value.with_context(|| format!("INFO has no {field}"))
    }

    /// Saves in the background, and returns the milliseconds for which `fork` stopped the server.
    fn save(&mut self) -> Result<f64> {
        self.ask("BGSAVE")?;
        while self.info("rdb_bgsave_in_progress")? > 0.0 {
            std::thread::sleep(Duration::from_millis(50));
        }
        Ok(self.info("latest_fork_usec")? / 1000.0)
    }
}

fn connect_all(server: &ServerProcess) -> Result<Vec<RedisClient>> {
    (0..CLIENTS).map(|_| RedisClient::new(server)).collect()
}

/// Has each client in turn take its reply and send again, and returns requests per second.
fn rate(
    clients: &mut [RedisClient],
    length: Duration,
    send: impl Fn(&mut RedisClient, usize) -> Result<()>,
    mut receive: impl FnMut(&mut RedisClient, usize, u32) -> Result<()>,
) -> Result<f64> {
    let (start, mut done, mut again) = (Instant::now(), 0, true);
    clients.iter_mut().enumerate().try_for_each(|(key, client)| send(client, key))?;
    while again {
        again = start.elapsed() < length;
        for (key, client) in clients.iter_mut().enumerate() {
            receive(client, key, done)?;
            done += 1;
            if again {
                send(client, key)?;
            }
        }
    }
    Ok(f64::from(done) / start.elapsed().as_secs_f64())
}

pub(super) fn get(size: usize, zio: bool) -> Result<Trial> {
    let server = start(&ServerHome::new()?, &[], zio)?;
    let mut clients = connect_all(&server)?;
    let mut room = vec![0; size + 2];
    let values: Vec<_> = (0..CLIENTS).map(|key| noise(size, key)).collect();
    for (key, client) in clients.iter_mut().enumerate() {
        client.send_set(key, &values[key]).and_then(|()| client.line())?;
    }
    let load = move |length| {
        // Most replies are dropped unread, so that the client is not the bottleneck.
        let receive = |client: &mut RedisClient, key: usize, done: u32| {
            if done.is_multiple_of(61) {
                client.expect_value(&values[key])
            } else {
                client.skip_reply(&mut room)
            }
        };
        rate(&mut clients, length, |client, key| client.send(&format!("GET {key}")), receive)
    };
    Ok(Trial { load: Box::new(load), server, exits: false })
}

pub(super) fn set(size: usize, zio: bool) -> Result<Trial> {
    let home = ServerHome::new()?;
    let server = start(&home, &["--appendonly", "yes", "--auto-aof-rewrite-percentage", "0"], zio)?;
    let mut clients = connect_all(&server)?;
    let value = noise(size, 0);
    let log = home.directory.path().join("appendonlydir/appendonly.aof.1.incr.aof");
    let log = File::options().write(true).open(log)?;
    let load = move |length| {
        let send = |client: &mut RedisClient, key| client.send_set(key, &value);
        let rate = rate(&mut clients, length, send, |client, _, _| client.line().map(drop));
        // The log grows by a gigabyte a second, in memory.
        log.set_len(0)?;
        rate
    };
    Ok(Trial { load: Box::new(load), server, exits: false })
}

/// Each slice lasts until the replica has caught up. That never has zIO, and shares its primary's CPU.
pub(super) fn replicate(size: usize, zio: bool) -> Result<Trial> {
    let home = ServerHome::new()?;
    let flags = ["--repl-diskless-sync-delay", "0", "--client-output-buffer-limit", "replica 0 0 0"];
    let server = start(&home, &flags, zio)?;
    let mut clients = connect_all(&server)?;
    let replica = start(&ServerHome::new()?, &["--replicaof", "127.0.0.1", &home.port.to_string()], false)?;
    let value = noise(size, 0);
    let catch_up = |client: &mut RedisClient| {
        client.ask("SET mark 1")?;
        ensure!(client.ask("WAIT 1 30000")? == ":1", "the replica has not caught up");
        Ok(())
    };
    catch_up(&mut clients[0])?;
    let load = move |length: Duration| {
        let _running = &replica;
        let began = Instant::now();
        let send = |client: &mut RedisClient, key| client.send_set(key, &value);
        let sets = rate(&mut clients, length, send, |client, _, _| client.line().map(drop))?
            * began.elapsed().as_secs_f64();
        catch_up(&mut clients[0])?;
        Ok(sets / began.elapsed().as_secs_f64())
    };
    Ok(Trial { load: Box::new(load), server, exits: false })
}

pub(super) fn save(values: usize) -> Result<()> {
    println!("| | Resident MiB | Fork, ms | Fork with hot values, ms | Digest |\n|---|---|---|---|---|");
    let plain = save_and_restart(values, false)?;
    ensure!(plain == save_and_restart(values, true)?, "the digest differs under zIO");
    Ok(())
}

/// Prints a row, and returns the digest.
fn save_and_restart(values: usize, zio: bool) -> Result<String> {
    const SIZE: usize = 512 << 10;
    /// Nearly as many as zIO's cap on held bytes allows, so the longest pause that Redis can see.
    const HOT: usize = 240;
    let home = ServerHome::new()?;
    let flags = ["--rdbcompression", "no", "--rdbchecksum", "no"];
    let server = start(&home, &flags, zio)?;
    let mut client = RedisClient::new(&server)?;
    for key in 0..values {
        client.send_set(key, &noise(SIZE, key)).and_then(|()| client.line())?;
    }
    let cold_fork = client.save()?;
    for key in 0..values.min(HOT) {
        let value = noise(SIZE, key);
        (0..60).try_for_each(|_| {
            client.send(&format!("GET {key}")).and_then(|()| client.expect_value(&value))
        })?;
    }
    let resident = client.info("used_memory_rss")? / f64::from(1 << 20);
    let hot_fork = client.save()?;
    let digest = client.ask("DEBUG DIGEST")?;
    server.terminate()?;

    let server = start(&home, &flags, zio)?;
    ensure!(RedisClient::new(&server)?.ask("DEBUG DIGEST")? == digest, "the digest differs after a restart");
    let label = if zio { "With zIO" } else { "Without zIO" };
    println!("| {label} | {resident:.0} | {cold_fork:.0} | {hot_fork:.0} | `{}` |", &digest[1..9]);
    Ok(digest)
}
