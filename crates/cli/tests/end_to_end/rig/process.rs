//! Processes whose failures fail the test.

use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};

use rustix::process::Signal;

use super::{PATIENCE, eventually};

/// It ends, with all its children, when the test lets go of it.
pub(crate) struct Process(tasio_rig::Process);

pub(crate) struct Outcome {
    pub(crate) status: ExitStatus,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

pub(crate) trait Launch {
    fn start(&mut self) -> Process;

    /// Runs it to its end, which must be a success, and gives its output.
    #[track_caller]
    fn succeed(&mut self) -> String {
        self.start().succeed()
    }
}

impl Launch for Command {
    fn start(&mut self) -> Process {
        Process(tasio_rig::Process::start(self).unwrap_or_else(|error| panic!("{error}")))
    }
}

impl Process {
    pub(crate) fn id(&self) -> u32 {
        self.0.id()
    }

    pub(crate) fn signal(&self, signal: Signal) {
        self.0.signal(signal).unwrap();
    }

    pub(crate) fn stdout(&self) -> String {
        self.0.stdout()
    }

    pub(crate) fn stderr(&self) -> String {
        self.0.stderr()
    }

    pub(crate) fn has_exited(&self) -> bool {
        self.0.has_exited()
    }

    #[track_caller]
    pub(crate) fn await_line(&self, line: &str) {
        eventually(&format!("{} prints {line:?}", self.0.description()), || {
            let (exited, found) = (self.has_exited(), self.0.stdout().lines().any(|found| found == line));
            assert!(found || !exited, "{} ended without printing {line:?}", self.0.description());
            found
        });
    }

    /// Waits for it to exit. One that hangs is killed, and its `stderr` says so.
    pub(crate) fn finish(mut self) -> Outcome {
        let began = Instant::now();
        while !self.has_exited() && began.elapsed() < *PATIENCE {
            std::thread::sleep((began.elapsed() / 16).max(Duration::from_micros(500)));
        }
        let note = if self.has_exited() { "" } else { "(it hung, and was killed)" };
        Outcome { status: self.0.end().unwrap(), stdout: self.0.stdout(), stderr: self.stderr() + note }
    }

    #[track_caller]
    pub(crate) fn succeed(self) -> String {
        let (description, outcome) = (self.0.description().to_owned(), self.finish());
        assert!(outcome.status.success(), "{description}: {}\n{}", outcome.status, outcome.stderr);
        outcome.stdout
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{} had said:\n{}", self.0.description(), self.stderr());
        }
    }
}
