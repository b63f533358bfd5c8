//! Runs each row of `tasio-bench servers` briefly, and checks that it has its figures. Never a speed.

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Output};

use serde_json::Value;

const BENCH: &str = env!("CARGO_BIN_EXE_tasio-bench");

const BOTH: &[&str] = &["users", "containers"];
const USERS: &[&str] = &["users"];
const WITH_UNIX: &[&str] = &["kernel", "tasio", "unix"];
const TCP_ONLY: &[&str] = &["kernel", "tasio"];

fn has_root() -> bool {
    let allowed = tasio_rig::Namespace::new().unwrap().is_some();
    if !allowed {
        tasio_rig::skip("it needs root");
    }
    allowed
}

fn bench(row: &str, seconds: &str, out: &Path) -> Command {
    let mut command = Command::new(BENCH);
    command.args(["servers", row, "--tiny", "--rounds", "1", "--seconds", seconds, "--out"]).arg(out);
    command
}

fn complaint(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}

/// Checks a row's table and its JSON, and gives its points. A busy machine may not run the service soon enough for a
/// window so short, and then longer ones are tried.
fn measure(row: &str, paths: &[&str], stacks: &[&str]) -> Vec<Value> {
    if !has_root() {
        return Vec::new();
    }
    let out = tempfile::tempdir().unwrap();
    let mut output = bench(row, "0.25", out.path()).output().unwrap();
    for seconds in ["2", "6"] {
        if complaint(&output).contains("try more --seconds") {
            output = bench(row, seconds, out.path()).output().unwrap();
        }
    }
    assert!(output.status.success(), "{}", complaint(&output));
    let table = String::from_utf8(output.stdout).unwrap();
    assert_eq!(table.matches('×').count(), paths.len() * (stacks.len() - 1), "{table}");
    let results: Value = serde_json::from_slice(&fs::read(out.path().join("results.json")).unwrap()).unwrap();
    let points = results["experiments"][row].as_array().unwrap();
    assert_eq!(Vec::from_iter(points.iter().map(|point| point["path"].as_str().unwrap())), paths);
    for point in points {
        let figures = point["figures"].as_object().unwrap();
        assert_eq!(BTreeSet::from_iter(figures.keys().map(String::as_str)), stacks.iter().copied().collect());
        assert!(
            figures.values().all(|figures| figures["requests_per_second"]["median"].as_f64() > Some(0.0))
        );
    }
    points.clone()
}

fn assert_accelerated(row: &str, paths: &[&str], stacks: &[&str]) {
    for point in measure(row, paths, stacks) {
        let kernel_share = point["ratios"]["kernel_segments_per_request"]["median"].as_f64().unwrap();
        assert!(kernel_share <= 0.25, "{point}");
    }
}

#[test]
fn redis_is_accelerated() {
    for row in ["redis", "redis-single", "redis-large"] {
        assert_accelerated(row, BOTH, WITH_UNIX);
    }
}

#[test]
fn postgresql_is_accelerated() {
    assert_accelerated("postgres", BOTH, WITH_UNIX);
    assert_accelerated("moderate-load", USERS, WITH_UNIX);
}

#[test]
fn nginx_and_memcached_are_accelerated() {
    assert_accelerated("nginx", BOTH, TCP_ONLY);
    assert_accelerated("memcached", BOTH, TCP_ONLY);
}

#[test]
fn servers_are_accelerated_beside_busy_processes() {
    assert_accelerated("busy-redis", USERS, WITH_UNIX);
    assert_accelerated("busy-postgres", USERS, WITH_UNIX);
}

#[test]
fn work_that_tasio_leaves_to_the_kernel_is_measured() {
    measure("nginx-close", BOTH, TCP_ONLY);
    measure("process-starts", USERS, TCP_ONLY);
}

#[test]
fn a_row_that_the_kernel_carried_fails() {
    if !has_root() {
        return;
    }
    let out = tempfile::tempdir().unwrap();
    fs::set_permissions(out.path(), Permissions::from_mode(0o755)).unwrap();
    let real = Path::new(BENCH).with_file_name("tasio");
    let script = format!(
        "#!/bin/sh\ncase $1 in run) shift 2; exec \"$@\";; serve) exec '{}' serve;; esac\n",
        real.display()
    );
    // Another process installs it, since one that a parallel test forks could still have our file open as it runs.
    fs::write(out.path().join("script"), script).unwrap();
    assert!(Command::new("install").args(["script", "tasio"]).current_dir(&out).status().unwrap().success());
    let mut bench = bench("redis-single", "0.02", out.path());
    let output =
        bench.args(["--between", "users", "--tasio"]).arg(out.path().join("tasio")).output().unwrap();
    assert!(!output.status.success());
    assert!(complaint(&output).contains("the kernel carried"), "{}", complaint(&output));
    assert!(String::from_utf8_lossy(&output.stdout).contains("| failed | – | – |"));
}

#[test]
fn a_missing_program_is_named() {
    let out = tempfile::tempdir().unwrap();
    let output = bench("redis", "0.1", out.path()).env("PATH", out.path()).output().unwrap();
    assert!(!output.status.success());
    assert!(complaint(&output).contains("redis-server is not installed"), "{}", complaint(&output));
}
