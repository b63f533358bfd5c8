//! Running a program under the library that cargo has just built.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;

pub(crate) fn library() -> PathBuf {
    std::env::current_exe().unwrap().with_file_name("libtasio_zio.so")
}

/// Returns false, having said so, if `available` is. In CI nothing may be skipped.
pub(crate) fn needs(available: bool, what: &str) -> bool {
    if !available {
        assert!(std::env::var_os("CI").is_none(), "this test needs {what}");
        eprintln!("skipped: needs {what}");
    }
    available
}

pub(crate) fn needs_userfaultfd() -> bool {
    needs(run(&mut Command::new("true"), "always", "")["off"].is_null(), "userfaultfd: run it as root")
}

pub(crate) fn needs_jemalloc() -> bool {
    let loader = Command::new("true").env("LD_PRELOAD", "libjemalloc.so.2").output().unwrap();
    needs(loader.stderr.is_empty(), "libjemalloc.so.2")
}

/// Runs `command`, which must succeed, and returns zIO's part of its report.
pub(crate) fn run(command: &mut Command, policy: &str, other_preloads: &str) -> Value {
    let report = tempfile::NamedTempFile::new().unwrap();
    let mut child = command
        .env("LD_PRELOAD", format!("{} {other_preloads}", library().display()))
        .env("TASIO_ZIO_POLICY", policy)
        .env("TASIO_REPORT", report.path())
        .stdin(Stdio::null())
        .spawn()
        .unwrap();
    let deadline = Instant::now() + Duration::from_secs(60);
    while child.try_wait().unwrap().is_none() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(5));
    }
    let hung = child.try_wait().unwrap().is_none() && child.kill().is_ok();
    let status = child.wait().unwrap();
    assert!(
        !hung && status.success(),
        "{command:?}: {}",
        if hung { "hung".into() } else { status.to_string() }
    );

    let lines = std::fs::read_to_string(report.path()).unwrap();
    let lines = lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let own: Vec<_> = lines.filter(|line| line["pid"] == child.id()).collect();
    assert_eq!(own.len(), 1, "a process reports once");
    own[0]["zio"].clone()
}
