//! Private networks and the processes on them, for tests and experiments.
//!
//! Nothing here has a name on the machine, so there is nothing to clear away after a crash.

mod certificate;
mod namespace;
mod process;

use std::io::Write;

pub use certificate::certify;
pub use namespace::Namespace;
pub use process::Process;

/// `PATH`, with the directories in which Debian keeps `ethtool` and the like from ordinary users.
pub fn search_path() -> String {
    std::env::var("PATH").unwrap_or_default() + ":/usr/sbin:/sbin"
}

/// Says that a test cannot run here, which in CI is a failure.
pub fn skip(reason: &str) {
    assert!(std::env::var_os("CI").is_none(), "{reason}");
    // The test harness would hide what `eprintln!` prints.
    std::io::stderr().write_all(format!("skipped: {reason}\n").as_bytes()).unwrap();
}
