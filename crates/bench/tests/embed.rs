//! Runs the `tasio` crate's experiments briefly, and checks that their results make sense. Never a speed.

use std::fs;
use std::process::Command;

use serde_json::Value;

/// Gives the JSON in `file`. A busy machine may not run a load generator at all in a short window,
/// and then a longer one is tried.
fn run(experiment: &str, file: &str) -> Value {
    let out = tempfile::tempdir().unwrap();
    let attempt = |length: &[&str]| {
        let mut bench = Command::new(env!("CARGO_BIN_EXE_tasio-bench"));
        bench.args(["embed", experiment, "--out"]).arg(out.path()).args(length).output().unwrap()
    };
    let mut output = attempt(&["--quick"]);
    if String::from_utf8_lossy(&output.stderr).contains("try more --seconds") {
        output = attempt(&["--rounds", "1", "--seconds", "1"]);
    }
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&fs::read(out.path().join(file)).unwrap()).unwrap()
}

#[test]
fn every_interface_is_set_against_the_kernel() {
    if tasio_rig::Namespace::new().unwrap().is_none() {
        return tasio_rig::skip("it needs root");
    }
    let results = run("throughput", "results.json");
    let points = results["experiments"]["throughput"].as_array().unwrap();
    assert_eq!(points.len(), 7);
    for point in points {
        assert!(point["ratios"]["requests_per_second"]["median"].as_f64().unwrap() > 0.0, "{point}");
    }
}

#[test]
fn no_request_is_answered_sooner_than_its_service_time() {
    let rows = run("stealing", "stealing.json");
    assert_eq!(rows.as_array().unwrap().len(), 4);
    for (row, sharing) in
        rows.as_array().unwrap().iter().flat_map(|row| [(row, "partitioned"), (row, "stealing")])
    {
        assert!(row[sharing]["least"].as_f64().unwrap() >= 12.5, "{row}");
    }
}

#[test]
fn simulated_stealing_sustains_more_load_than_partitioning() {
    let rows = run("simulation", "simulation.json");
    assert_eq!(rows.as_array().unwrap().len(), 2);
    for row in rows.as_array().unwrap() {
        assert!(row["stealing"].as_f64().unwrap() > row["partitioned"].as_f64().unwrap() + 0.2, "{row}");
    }
}
