//! The `tasio` command.
//!
//! Its entry point is C's. Rust's own ignores `SIGPIPE` and reopens closed standard streams, and
//! the program that `tasio run` becomes must inherit both as they were.
#![no_main]

mod allocator;
mod arguments;
mod autostart;
mod daemon;
mod doctor;
mod executable;
mod libraries;
mod log;
mod manuals;
mod preload_check;
mod recover;
mod reservation;
mod run;
mod sandbox;
mod serve;
mod stream;
mod succession;
mod summary;
mod switch;
mod units;
mod watch;

use std::ffi::c_int;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use arguments::Command;

#[unsafe(no_mangle)]
extern "C" fn main() -> c_int {
    let status = arguments::parse().map_or_else(|status| status, execute);
    let _ = std::io::stdout().flush();
    status
}

/// Returns the status to exit with.
fn execute(command: Command) -> c_int {
    let outcome = match command {
        Command::Run(arguments) => {
            let (error, status) = run::run(&arguments);
            say(error);
            return status;
        }
        Command::Recover { directory } => return recover::claim(&directory).map_err(say).is_err().into(),
        Command::Doctor { attach, pid, program } => {
            return doctor::examine(attach.as_deref(), pid, program.as_deref());
        }
        Command::Enable(arguments) => units::enable(&arguments),
        Command::Disable(arguments) => units::disable(&arguments),
        Command::Compare { seconds, json } => switch::compare(seconds, json),
        Command::Summarize(arguments) => return summary::follow(&arguments).is_err().into(),
        Command::Serve(arguments) => serve::serve(*arguments),
        Command::Stream(arguments) => return stream::stream(*arguments).map_err(say).is_err().into(),
        Command::Stat { json } => tasio_watch::stat::show(json),
        Command::Off => switch::switch(false),
        Command::On => switch::switch(true),
        Command::Top => watch::top(),
        Command::Capture(arguments) => watch::capture(&arguments),
        Command::Completions { shell } => manuals::completions(shell),
        Command::ManPages { directory } => manuals::man_pages(&directory),
    };
    outcome.map_err(say).is_err().into()
}

/// Makes a write to a closed pipe an error, for a command that has more to do afterwards.
fn ignore_broken_pipes() {
    // SAFETY: ignoring a signal runs no code.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
}

/// Writes a file that all may read. Nobody finds half of it, and whoever has the old one open keeps that.
fn replace_file(path: &Path, contents: &[u8]) -> std::io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(path.with_file_name(""))?;
    file.write_all(contents)?;
    file.as_file().set_permissions(PermissionsExt::from_mode(0o644))?;
    Ok(file.persist(path).map(drop)?)
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    std::thread::Builder::new().name(name.into()).spawn(work).map(drop)
}

/// Tells the user something, in one line.
fn say(message: impl std::fmt::Display) {
    let _ = std::io::stderr().write_all(format!("tasio: {message}\n").as_bytes());
}
