//! Private networks and the processes on them, for tests and experiments.
//!
//! Nothing here has a name on the machine, so there is nothing to clear away after a crash.

mod namespace;
mod process;

use std::io::{self, Write};
use std::path::Path;
use std::process::Command;

pub use namespace::{Namespace, on_another_thread};
pub use process::Process;

/// `PATH`, with the directories in which Debian keeps `ethtool` and the like from ordinary users.
pub fn search_path() -> String {
    std::env::var("PATH").unwrap_or_default() + ":/usr/sbin:/sbin"
}

/// Says that a test cannot run here, which in CI is a failure.
pub fn skip(reason: &str) {
    assert!(std::env::var_os("CI").is_none(), "{reason}");
    // The test harness would hide what `eprintln!` prints.
    io::stderr().write_all(format!("skipped: {reason}\n").as_bytes()).unwrap();
}

/// Writes `cert.pem` and `key.pem` into `folder`, for these addresses. A client can trust the certificate itself.
pub fn certify(folder: &Path, addresses: &[&str]) -> io::Result<()> {
    let names = Vec::from_iter(addresses.iter().map(|address| format!("IP:{address}"))).join(",");
    let flags = format!(
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=tasio -out cert.pem \
         -keyout key.pem -addext basicConstraints=CA:FALSE -addext subjectAltName={names}"
    );
    run_tool(Command::new("openssl").args(flags.split(' ')).current_dir(folder))
}

/// Runs one of the system's tools. The error is what it complained of.
pub fn run_tool(command: &mut Command) -> io::Result<()> {
    let complaint = match command.env("PATH", search_path()).output() {
        Ok(output) if output.status.success() => return Ok(()),
        Ok(output) => String::from_utf8_lossy(&output.stderr).trim().to_owned(),
        Err(error) => format!("{error} (see ci/setup)"),
    };
    Err(io::Error::other(format!("{command:?} failed: {complaint}")))
}
