//! `tasio run --summary`.
//!
//! `tasio run` becomes the program, so a helper of its own adds up the processes' reports, and prints them as the
//! program ends, or the daemon that it has left. Where no helper can be started, the program's libraries do that. Their side is in `tasio-interpose`.

mod aggregate;

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::process::Stdio;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{SendFlags, SocketAddrUnix, sockopt};
use rustix::process::{Pid, PidfdFlags, getpid, pidfd_open};
use tasio_control::ancillary;
use tasio_summary::{Collector, Report, SummaryRequest, Topics};

use self::aggregate::Aggregate;
use crate::arguments::SummarizeArgs;
use crate::{daemon, say};

/// How long the program's children have to end with it, and how often the helper then looks for them.
const MOMENT: Duration = Duration::from_millis(200);

/// Starts the helper if it can, and returns the value of the variable that the program needs.
pub(crate) fn start(topics: Topics) -> String {
    let request = |collector| SummaryRequest { program: getpid().as_raw_pid(), collector }.to_string();
    let helper = start_helper(topics);
    if let Ok(socket) = &helper {
        return request(Collector::Helper { socket });
    }
    let stderr = rustix::fs::fstat(io::stderr()).map_or([0; 2], |file| [file.st_dev, file.st_ino]);
    let path = format!("/dev/shm/tasio-summary-{:016x}", RandomState::new().hash_one(()));
    request(Collector::Program { topics, stderr, path: &path })
}

/// Returns the abstract name of the helper's socket.
fn start_helper(topics: Topics) -> io::Result<String> {
    daemon::check_permitted()?;
    // The helper needs such a descriptor to learn of the program's end.
    drop(pidfd_open(getpid(), PidfdFlags::empty())?);
    let socket = UnixDatagram::unbound()?;
    // The kernel picks a name of five hexadecimal digits.
    rustix::net::bind(&socket, &SocketAddrUnix::new_unnamed())?;
    sockopt::set_socket_passcred(&socket, true)?;
    let address = SocketAddrUnix::try_from(rustix::net::getsockname(&socket)?)?;
    let flags =
        [("--no-tcp", topics.tcp), ("--no-zio", topics.zio)].into_iter().filter(|(_, is_used)| !is_used);
    daemon::spawn(|command| {
        command.args(["summarize", &getpid().as_raw_pid().to_string()]).args(flags.map(|(flag, _)| flag));
        command.stdin(OwnedFd::from(socket)).stderr(Stdio::inherit())
    })?;
    Ok(address.abstract_name().unwrap_or_default().escape_ascii().to_string())
}

/// The helper. Its standard input is the socket.
pub(crate) fn follow(arguments: &SummarizeArgs) -> io::Result<()> {
    let socket = io::stdin();
    let program = Pid::from_raw(arguments.pid).and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
    let mut helper =
        Helper { arguments, aggregate: Aggregate::default(), has_printed: false, had_children: false };
    let mut awaited = Vec::from_iter(program.iter().map(|program| PollFd::new(program, PollFlags::IN)));
    awaited.push(PollFd::new(&socket, PollFlags::IN));
    while program.is_some() && awaited[0].revents().is_empty() {
        rustix::io::retry_on_intr(|| poll(&mut awaited, None))?;
        helper.take_reports(socket.as_fd());
    }
    helper.take_reports(socket.as_fd());
    let is_left_running =
        |helper: &mut Helper<'_>| helper.listen(socket.as_fd()).map(|()| helper.aggregate.is_any_running());
    if (helper.had_children || helper.aggregate.is_any_running()) && is_left_running(&mut helper)? {
        if !helper.has_printed && helper.aggregate.sum().totals.has_connections() {
            helper.print();
        }
        say("the program has left processes running, so a summary will follow when they have ended");
        // A process has no socket while it changes its program, so none must be found twice in a row.
        while is_left_running(&mut helper)? || is_left_running(&mut helper)? {}
        helper.has_printed = false;
    }
    if !helper.has_printed {
        helper.print();
    }
    Ok(())
}

struct Helper<'a> {
    arguments: &'a SummarizeArgs,
    aggregate: Aggregate,
    has_printed: bool,
    /// Whether the program had any as it exited.
    had_children: bool,
}

impl Helper<'_> {
    /// Takes reports for a moment.
    fn listen(&mut self, socket: BorrowedFd<'_>) -> io::Result<()> {
        let until = Instant::now() + MOMENT;
        while let Some(left) = until.checked_duration_since(Instant::now()) {
            let mut awaited = [PollFd::new(&socket, PollFlags::IN)];
            rustix::io::retry_on_intr(|| poll(&mut awaited, left.try_into().ok().as_ref()))?;
            self.take_reports(socket);
        }
        Ok(())
    }

    fn take_reports(&mut self, socket: BorrowedFd<'_>) {
        let pid = self.arguments.pid;
        let mut bytes = [0; 4096];
        while let Ok((message, sender)) = ancillary::receive(socket, &mut bytes, drop) {
            let Some(report) = bytes.get(..message.bytes).and_then(Report::new) else { continue };
            let sender = sender.and_then(|sender| sender.pid);
            self.aggregate.add(report, &bytes[..message.bytes], sender, message.address.clone());
            if report.is_interim() || report.pid() != u64::try_from(pid).ok() {
                continue;
            }
            // A descendant in another pid namespace may have the program's number there, and then waits too.
            if sender == u32::try_from(pid).ok() {
                self.had_children = std::fs::read(format!("/proc/{pid}/task/{pid}/children"))
                    .is_ok_and(|list| !list.is_empty());
                // The parent of a daemon has nothing to say yet.
                if !self.had_children || self.aggregate.sum().totals.has_connections() {
                    self.print();
                }
            }
            if let Some(address) = message.address {
                let _ = rustix::net::sendto(socket, b"\n", SendFlags::DONTWAIT, &address);
            }
        }
    }

    fn print(&mut self) {
        self.has_printed = true;
        self.aggregate.sum().print(Topics { tcp: !self.arguments.no_tcp, zio: !self.arguments.no_zio });
    }
}
