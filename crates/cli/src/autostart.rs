//! Finds the service for `tasio run`, or starts one that owes nothing to the program.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::process::{child_subreaper, set_child_subreaper};
use rustix::thread::{CpuSet, sched_setaffinity};
use tasio_queues::control::{self, Patience, Reply, Request};
use tasio_queues::rendezvous::{self, SOCKET_VARIABLE, namespace_of};

const PATIENCE: Duration = Duration::from_secs(3);

const HUNG_UP: &str = "is of another release";

/// The socket of a service for this network namespace.
pub(crate) fn find_or_start() -> Result<PathBuf, String> {
    let named = rendezvous::named_socket().map(|path| std::path::absolute(&path).unwrap_or(path));
    let paths = named.map_or_else(rendezvous::candidates, |named| vec![named]);
    let mut objection = None;
    for path in &paths {
        // A service that was just leaving hangs up, and is not there the second time.
        let attempt = || rendezvous::connect(path).map(|socket| check(socket.as_fd()));
        objection =
            match attempt().and_then(|first| if first == Err(HUNG_UP) { attempt() } else { Ok(first) }) {
                Ok(Ok(())) => return Ok(path.clone()),
                Ok(Err(objection)) => Some(format!("the service at {} {objection}", path.display())),
                Err(_) => None,
            };
    }
    objection.map_or(Ok(()), Err)?;
    let path = paths.last().ok_or("there is no socket to use")?;
    let failed =
        |cause| format!("cannot start a service at {}: {cause} (`tasio serve` shows why)", path.display());
    let directory = path.parent().filter(|&directory| directory != rendezvous::user_directory());
    directory
        .map_or(Ok(()), |directory| rustix::fs::access(directory, rustix::fs::Access::WRITE_OK))
        .map_err(|error| failed(error.kind().to_string()))?;
    spawn(path).map_err(|error| failed(error.to_string()))?;
    // If several start at once, one wins and all use it.
    let began = Instant::now();
    while rendezvous::connect(path).is_err() {
        if began.elapsed() > PATIENCE {
            return Err(failed("it does not answer".into()));
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(path.clone())
}

/// Says what is wrong with a service, if it is not one for this process.
pub(crate) fn check(socket: BorrowedFd<'_>) -> Result<(), &'static str> {
    let ask = || {
        control::send(socket, &Request::Hello(tasio_queues::ABI_VERSION), &[])?;
        control::send(socket, &Request::Namespace, &[])?;
        control::await_reply(socket, Patience::Short)
    };
    rendezvous::is_trusted(socket).then_some(()).ok_or("is another user's")?;
    match ask() {
        Ok((reply, _)) if reply == Reply::Namespace(namespace_of(socket)) => Ok(()),
        Ok(_) => Err("is for another network namespace"),
        Err(Errno::TIMEDOUT) => Err("does not answer"),
        Err(_) => Err(HUNG_UP),
    }
}

fn spawn(socket: &Path) -> io::Result<()> {
    spawn_detached(|command| command.args(["serve", "--on-demand"]).env(SOCKET_VARIABLE, socket))
}

/// Starts this command again, with nothing of this process's but what `prepare` gives it.
pub(crate) fn spawn_detached(prepare: impl FnOnce(&mut Command) -> &mut Command) -> io::Result<()> {
    let mut command = Command::new(std::env::current_exe()?);
    command.env_clear().current_dir("/").stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    prepare(&mut command);
    // SAFETY: `detach` makes system calls and nothing else.
    unsafe { command.pre_exec(detach) };
    // A subreaper would adopt it, and a program that waits for all its children would then never end.
    let reaper = child_subreaper()?;
    set_child_subreaper(None)?;
    // The child has already forked again and exited. Waiting fails only if `SIGCHLD` is ignored.
    let spawned = command.spawn().map(|mut child| _ = child.wait());
    set_child_subreaper(reaper)?;
    spawned
}

/// Leaves the caller's session, CPUs and descriptors behind, and stops being its child.
fn detach() -> io::Result<()> {
    rustix::process::setsid()?;
    // SAFETY: the process has one thread, and the half that stays behind only exits.
    match unsafe { libc::fork() } {
        -1 => return Err(io::Error::last_os_error()),
        0 => {}
        // SAFETY: as above.
        _ => unsafe { libc::_exit(0) },
    }
    let mut everywhere = CpuSet::new();
    (0..CpuSet::MAX_CPU).for_each(|cpu| everywhere.set(cpu));
    sched_setaffinity(None, &everywhere)?;
    // SAFETY: it only sets close-on-exec flags.
    match unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
