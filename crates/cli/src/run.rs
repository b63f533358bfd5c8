//! `tasio run`: sets up the environment, and becomes the program.

use std::convert::Infallible;
use std::ffi::{CString, OsStr, OsString, c_int};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use tasio_control::discovery::SOCKET_VARIABLE;
use tasio_interpose::seccomp::calls::Call;
use tasio_interpose::seccomp::{self, calls};
use tasio_persist::{Capacity, Directory, Log};
use tasio_service::{Error, WaitName};
use tasio_spin::WaitPolicy;
use tasio_summary::Topics;

use crate::arguments::{RunArgs, TcpPolicy, ZioPolicy};
use crate::libraries::{self, SOCKETS, ZIO};
use crate::preload_check::{ElfProgram, locate};
use crate::{autostart, daemon, recover, sandbox, say, summary};

/// The statuses that `env` and shells give: our own failure, a program that cannot run, and none.
const FAILED: c_int = 125;
const NOT_RUNNABLE: c_int = 126;
const NOT_FOUND: c_int = 127;

/// Returns only if the program could not be started.
pub(crate) fn run(arguments: &RunArgs) -> (String, c_int) {
    // The directory stays locked until the program's library takes its own lock.
    let _claim = match arguments.persist.as_deref().map(prepare_to_persist).transpose() {
        Ok(claim) => claim,
        Err(error) => return (error, FAILED),
    };
    set(OsStr::from_bytes(seccomp::VARIABLE.to_bytes()), sandbox::FILTERS.to_string());
    match sandbox::permits(&[calls::COMMAND]).map(|()| prepare(arguments)) {
        Ok(Ok(())) => {}
        Ok(Err(error)) => return (error.to_string(), FAILED),
        Err(forbidden) => {
            say(format!("{forbidden}: the program runs without tasio"));
            preload(&[]);
        }
    }
    let Err(error) = exec(&arguments.program);
    let action = format!("run {}", arguments.program[0].display());
    let (error, status) = match error.kind() {
        ErrorKind::NotFound => (Error::new(action, "no such program", "check its name and PATH"), NOT_FOUND),
        kind => (Error::new(action, kind, "check that it is an executable file"), NOT_RUNNABLE),
    };
    (error.to_string(), status)
}

fn prepare_to_persist(path: &Path) -> Result<Directory, String> {
    // To run the program anyway would show it files that lack what an earlier run has left in the log.
    sandbox::permits(&[calls::COMMAND, calls::ZIO]).map_err(|forbidden| {
        let remedy = "allow that call, or use `tasio recover` outside the filter and leave out --persist";
        Error::new(format!("persist in {}", path.display()), forbidden, remedy).to_string()
    })?;
    let directory = recover::claim(path).map_err(|error| error.to_string())?;
    match Log::check_room(&directory, Capacity::STANDARD) {
        Ok(()) => set("TASIO_PERSIST", path.canonicalize().as_deref().unwrap_or(path)),
        Err(error @ tasio_persist::Error::FileSystem(_)) => say(error),
        Err(error) => return Err(error.to_string()),
    }
    Ok(directory)
}

/// Whether the seccomp filters allow these calls. If not, it prints which one is forbidden, and the consequence
/// `otherwise`.
fn is_permitted(calls: &'static [Call], otherwise: &str) -> bool {
    sandbox::permits(&[calls]).map_err(|forbidden| say(format!("{forbidden}: {otherwise}"))).is_ok()
}

fn prepare(arguments: &RunArgs) -> Result<(), Error> {
    let name = &arguments.program[0];
    let obstacle = locate(name).and_then(|path| ElfProgram::read(&path)?.obstacle);
    if let Some(obstacle) = obstacle {
        say(format!("{} {}: it runs on the kernel and gains nothing", name.display(), obstacle.explain()));
    }
    if rustix::process::getpid().is_init() {
        set(daemon::UNDER_INIT_VARIABLE, "1");
    }
    let tcp = !arguments.no_tcp && is_permitted(calls::SOCKETS, "TCP stays on the kernel");
    let zio = !arguments.no_zio && is_permitted(calls::ZIO, "zIO stays off");
    if arguments.summary && is_permitted(calls::SUMMARY, "there will be no summary") {
        set(OsStr::from_bytes(tasio_summary::VARIABLE.to_bytes()), summary::start(Topics { tcp, zio }));
    }
    if obstacle.is_some_and(|obstacle| obstacle.refuses_preload()) {
        return Ok(());
    }
    // zIO's goes first, so that it sees a program's buffers before the sockets do.
    let wanted = [(ZIO, zio), (SOCKETS, tcp)];
    let libraries = wanted.iter().filter(|(_, wanted)| *wanted).map(|(name, _)| libraries::find(name));
    let libraries = libraries.collect::<Result<Vec<_>, _>>()?;
    if let Some(report) = &arguments.report {
        set("TASIO_REPORT", open_report(report)?);
    }
    if let Some(policy) = arguments.tcp_policy {
        set("TASIO_TCP_POLICY", if matches!(policy, TcpPolicy::Always) { "always" } else { "auto" });
    }
    if let Some(WaitName(policy)) = arguments.wait {
        set(WaitPolicy::VARIABLE, policy.name());
    }
    if let Some(policy) = arguments.zio_policy {
        set("TASIO_ZIO_POLICY", if matches!(policy, ZioPolicy::Always) { "always" } else { "auto" });
    }
    if tcp {
        match autostart::find_or_start() {
            // Naming it keeps the program's children on this service after they change user.
            Ok(socket) => set(SOCKET_VARIABLE, socket),
            Err(cause) => say(format!("{cause}: TCP stays on the kernel")),
        }
    }
    preload(&libraries);
    Ok(())
}

fn set(variable: impl AsRef<OsStr>, value: impl AsRef<OsStr>) {
    // SAFETY: the process has one thread.
    unsafe { std::env::set_var(variable, value) };
}

fn preload(ours: &[PathBuf]) {
    set("LD_PRELOAD", libraries::ahead_of(ours, &std::env::var_os("LD_PRELOAD").unwrap_or_default()));
}

/// Checks that the report can be written, and returns a path that holds wherever the program goes.
fn open_report(path: &Path) -> Result<PathBuf, Error> {
    let absolute = || -> io::Result<PathBuf> {
        // Opening a pipe and closing it again would end its reader's input.
        if path.metadata().map_or(true, |found| found.is_file() || found.is_dir()) {
            File::options().append(true).create(true).open(path)?;
        }
        std::path::absolute(path)
    };
    let remedy = "give --report a file that you can write";
    absolute().map_err(|error| Error::new(format!("write {}", path.display()), error.kind(), remedy))
}

/// `execvp`, which unlike the standard library's leaves signals as they are.
fn exec(program: &[OsString]) -> io::Result<Infallible> {
    let words = program.iter().map(|word| CString::new(word.as_bytes())).collect::<Result<Vec<_>, _>>()?;
    let pointers: Vec<_> = words.iter().map(|word| word.as_ptr()).chain([std::ptr::null()]).collect();
    // SAFETY: the pointers are to strings that outlive the call, and end with a null.
    unsafe { libc::execvp(pointers[0], pointers.as_ptr()) };
    Err(io::Error::last_os_error())
}
