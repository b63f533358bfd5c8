//! Just enough HTTP for a scraper: one request on each connection.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

/// A peer has this long to send its request, and each write as long to go.
const IO_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_PEERS: usize = 32;
const MAX_REQUEST: usize = 8192;

/// The page is made at most this often, however many ask: making it takes the fast path's time.
const CACHE_TIME: Duration = Duration::from_millis(100);

type Page = Result<String, String>;

/// Serves `page` at `/metrics`, for ever.
pub(super) fn serve(listener: &TcpListener, page: impl Fn() -> Page + Sync) {
    let latest = Mutex::new(None::<(Page, Instant)>);
    let peers = Arc::new(());
    let cached = || {
        let mut latest = latest.lock().unwrap_or_else(PoisonError::into_inner);
        let fresh = latest.take().filter(|(_, made)| made.elapsed() < CACHE_TIME);
        let (page, made) = fresh.unwrap_or_else(|| (page(), Instant::now()));
        *latest = Some((page.clone(), made));
        page
    };
    std::thread::scope(|scope| {
        for stream in listener.incoming() {
            match stream {
                Ok(stream) if Arc::strong_count(&peers) <= MAX_PEERS => {
                    let (counted, cached) = (peers.clone(), &cached);
                    let work = move || answer(stream, cached).map(|()| drop(counted));
                    let _ = std::thread::Builder::new().spawn_scoped(scope, work);
                }
                Ok(_) => {}
                // It is likely to be a lack of descriptors, which another try at once would meet too.
                Err(_) => std::thread::sleep(CACHE_TIME),
            }
        }
    });
}

fn answer(mut stream: TcpStream, page: impl Fn() -> Page) -> io::Result<()> {
    let request = read_request(&mut stream)?;
    let (status, body) =
        match request.as_ref().map(|(method, path)| (method.as_str(), path.split('?').next())) {
            None => ("400 Bad Request", String::new()),
            Some(("GET" | "HEAD", Some("/metrics"))) => {
                page().map_or_else(|error| ("503 Service Unavailable", error + "\n"), |text| ("200 OK", text))
            }
            Some(("GET" | "HEAD", _)) => ("404 Not Found", "The metrics are at /metrics.\n".into()),
            Some(_) => ("501 Not Implemented", String::new()),
        };
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {}\r\nConnection: close\r\n\r\n",
        body.len()
    );
    let body = if request.is_some_and(|(method, _)| method == "HEAD") { "" } else { &body };
    stream.set_write_timeout(Some(IO_TIMEOUT))?;
    stream.write_all((head + body).as_bytes())
}

/// Its method and its path, unless it is malformed.
fn read_request(stream: &mut TcpStream) -> io::Result<Option<(String, String)>> {
    let mut bytes = [0; MAX_REQUEST];
    let mut filled = 0;
    let deadline = Instant::now() + IO_TIMEOUT;
    loop {
        let left = deadline.checked_duration_since(Instant::now()).ok_or(ErrorKind::TimedOut)?;
        stream.set_read_timeout(Some(left))?;
        let count = match stream.read(&mut bytes[filled..]) {
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            count => count?,
        };
        filled += count;
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut request = httparse::Request::new(&mut headers);
        match request.parse(&bytes[..filled]) {
            Ok(httparse::Status::Complete(_)) => {
                return Ok(request.method.map(String::from).zip(request.path.map(String::from)));
            }
            Ok(httparse::Status::Partial) if count != 0 => {}
            _ => return Ok(None),
        }
    }
}
