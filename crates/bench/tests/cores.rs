//! Runs the experiments on cores briefly, and checks that their results make sense. Never a speed.

use std::process::Command;

fn rows(experiment: &str, seconds: &str, plot: Option<&str>) -> Vec<Vec<String>> {
    let out = tempfile::tempdir().unwrap();
    let mut bench = Command::new(env!("CARGO_BIN_EXE_tasio-bench"));
    let output =
        bench.args(["cores", experiment, "--seconds", seconds, "--out"]).arg(out.path()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert!(plot.is_none_or(|plot| out.path().join(plot).exists()));
    let table = String::from_utf8(output.stdout).unwrap();
    let rows = table.lines().filter(|line| line.starts_with("| ")).skip(1);
    rows.map(|row| row.split('|').skip(1).map(|cell| cell.trim().to_owned()).collect()).collect()
}

#[test]
fn simulated_cores_rise_with_the_load_and_turn_only_when_it_does() {
    let rows = rows("simulated", "6", Some("cores-simulated.svg"));
    let column = |index: usize| Vec::from_iter(rows.iter().map(|row| row[index].parse::<u8>().unwrap()));
    assert!(column(3).iter().all(|&most| most >= 15), "{rows:?}");
    assert_eq!([column(4)[0], column(4)[2]], [1, 3], "the slope turns once, and the sine three times");
}

#[test]
fn the_real_experiments_run() {
    if tasio_rig::Namespace::new().unwrap().is_none() {
        return tasio_rig::skip("it needs root");
    }
    assert_eq!(rows("real", "0.5", Some("cores-real.svg")).len(), 3);
    assert_eq!(rows("scaling", "0.5", None).len(), 2);
    assert_eq!(rows("consolidation", "3", None).len(), 3);
}
