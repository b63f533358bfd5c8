//! Finds the service for `tasio run`, or starts one that is detached from the program.

use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use tasio_control::discovery::{self, SOCKET_VARIABLE, SYSTEM_SOCKET, namespace_of};
use tasio_control::{self as control, ReplyTimeout};
use tasio_queues::control::{Reply, Request};

use crate::{daemon, reservation, say, succession};

const START_TIMEOUT: Duration = Duration::from_secs(3);

const HUNG_UP: &str = "is of another release";

/// The socket of the service to use. If the socket is reserved, its service may not be running yet.
pub(crate) fn find_or_start() -> Result<PathBuf, String> {
    if succession::is_superseded(&named_socket().unwrap_or_else(discovery::user_socket)) {
        return Ok(SYSTEM_SOCKET.into());
    }
    let awaited = awaited_socket();
    let paths = awaited.clone().or_else(named_socket).map_or_else(discovery::candidates, |only| vec![only]);
    if let Some(path) = find(&paths)? {
        return Ok(path.clone());
    }
    if let Some(path) = awaited {
        say(format!("the service at {} is not running: TCP stays on the kernel until it is", path.display()));
        return Ok(path);
    }
    let path = paths.last().ok_or("there is no socket to use")?;
    start(path).map_err(|cause| format!("cannot start a service at {}: {cause}", path.display()))?;
    Ok(path.clone())
}

/// The socket that programs must use even while its service is down, if there is one.
pub(crate) fn awaited_socket() -> Option<PathBuf> {
    match named_socket() {
        Some(named) => reservation::is_reserved(&named).then_some(named),
        None => reservation::is_system_service_expected().then(|| SYSTEM_SOCKET.into()),
    }
}

fn named_socket() -> Option<PathBuf> {
    discovery::named_socket().map(|path| std::path::absolute(&path).unwrap_or(path))
}

/// The first of these sockets whose service is in this network namespace, or else the first whose service this process
/// can use. It is an error if there is none, and the last has a service that it cannot.
fn find(paths: &[PathBuf]) -> Result<Option<&PathBuf>, String> {
    let mut fault = None;
    let mut elsewhere = None;
    for path in paths {
        // A service that was just leaving hangs up, and is not there the second time.
        let attempt = || discovery::connect(path).map(|socket| check(socket.as_fd(), path));
        fault = None;
        match attempt().and_then(|first| if first == Err(HUNG_UP) { attempt() } else { Ok(first) }) {
            Ok(Ok(Whereabouts::Here)) => return Ok(Some(path)),
            Ok(Ok(Whereabouts::Elsewhere)) => elsewhere = elsewhere.or(Some(path)),
            Ok(Err(cause)) => fault = Some(format!("the service at {} {cause}", path.display())),
            Err(_) => {}
        }
    }
    fault.filter(|_| elsewhere.is_none()).map_or(Ok(elsewhere), Err)
}

fn start(socket: &Path) -> Result<(), String> {
    if let Some(directory) = socket.parent().filter(|&directory| directory != discovery::user_directory()) {
        rustix::fs::access(directory, rustix::fs::Access::WRITE_OK)
            .map_err(|error| error.kind().to_string())?;
    }
    daemon::spawn(|command| command.args(["serve", "--on-demand"]).env(SOCKET_VARIABLE, socket))
        .map_err(|error| error.to_string())?;
    // If several start at once, one wins and all use it.
    let began = Instant::now();
    while discovery::connect(socket).is_err() && !succession::is_superseded(socket) {
        if began.elapsed() > START_TIMEOUT {
            return Err("it does not answer (`tasio serve` shows why)".into());
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}

/// Which network namespace a service is in.
#[derive(PartialEq, Eq)]
pub(crate) enum Whereabouts {
    Here,
    /// It splices this namespace's connections, and its device and its rules are for another.
    Elsewhere,
}

/// Checks that this process can use a service. The error completes a sentence that begins with "the service".
pub(crate) fn check(socket: BorrowedFd<'_>, path: &Path) -> Result<Whereabouts, &'static str> {
    let ask = || {
        control::send(socket, &Request::Hello(tasio_queues::ABI_VERSION), &[])?;
        control::send(socket, &Request::Namespace, &[])?;
        control::await_reply(socket, ReplyTimeout::Short)
    };
    discovery::is_trusted(socket, path).then_some(()).ok_or("is another user's")?;
    match ask() {
        Ok((reply, _)) if reply == Reply::Namespace(namespace_of(socket)) => Ok(Whereabouts::Here),
        Ok((Reply::Namespace(_), _)) => Ok(Whereabouts::Elsewhere),
        Ok(_) => Err("has no room for another program"),
        Err(Errno::TIMEDOUT) => Err("does not answer for now"),
        Err(_) => Err(HUNG_UP),
    }
}
