//! Runs the streaming experiments briefly, and checks that they have every row. Never a speed.

use std::process::Command;

#[test]
fn each_server_is_measured_and_so_are_the_cache_and_the_memory() {
    if tasio_rig::Namespace::new().unwrap().is_none() {
        return tasio_rig::skip("it needs root");
    }
    let attempt = |seconds| {
        let mut bench = Command::new(env!("CARGO_BIN_EXE_tasio-bench"));
        bench.args("stream https cache slow --tiny --rounds 1 --chunks 40".split(' '));
        bench.args(["--seconds", seconds, "--disk", env!("CARGO_TARGET_TMPDIR")]).output().unwrap()
    };
    let mut output = attempt("0.1");
    // A busy machine may not run a load generator at all in a window so short.
    if String::from_utf8_lossy(&output.stderr).contains("try more --seconds") {
        output = attempt("1");
    }
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let text = String::from_utf8(output.stdout).unwrap();
    let rates = text.lines().filter_map(|row| row.split('|').nth(4)?.trim().parse::<u32>().ok());
    assert_eq!(rates.filter(|&rate| rate != 0).count(), 7, "{text}");
    assert!(text.contains("grew the page cache by") && text.contains("With 20 slow clients"), "{text}");
}
