//! Runs the breakdown briefly, and checks that it has every row. Never a speed.

use std::process::Command;

#[test]
fn each_work_is_measured_on_each_layer() {
    if tasio_rig::Namespace::new().unwrap().is_none() {
        return tasio_rig::skip("it needs root");
    }
    let mut bench = Command::new(env!("CARGO_BIN_EXE_tasio-bench"));
    let output =
        bench.args(["stack", "--seconds", "0.02", "--rounds", "1", "--disk", "/dev/shm"]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let table = String::from_utf8(output.stdout).unwrap();
    let rates = table.lines().filter_map(|row| row.split('|').nth(3)?.trim().parse::<u32>().ok());
    assert_eq!(rates.filter(|&rate| rate != 0).count(), 20, "{table}");
}
