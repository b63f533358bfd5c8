//! `tasio run --persist` and `tasio recover`.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use serde_json::Value;

use crate::rig::{Host, Launch, Outcome, PYTHON, Stack, source, tasio};

const LOG: &str = "data/.tasio-log";

/// A host whose directory `data` is for the scenarios of `programs/appends.c`.
struct Site(Host);

impl Site {
    fn new() -> Option<Self> {
        let host = Host::new()?;
        host.compile("programs/appends.c");
        fs::create_dir(host.path("data")).unwrap();
        Some(Self(host))
    }

    fn persisting(&self, program: &str) -> Command {
        let mut command = self.0.tasio(&format!("run --no-tcp --zio-policy always --persist . {program}"));
        command.current_dir(self.0.path("data"));
        command
    }

    /// Runs a shell's commands with `data` on a file system of its own, and `$0` for tasio.
    fn on_own_disk(&self, mount: &str, script: &str) -> Outcome {
        let script = format!("mount {mount} none data; cd data; {script}");
        self.0.plain("unshare --mount sh -ec").arg(script).arg(tasio()).start().finish()
    }

    /// Gives the share of the logged bytes that needed no copy.
    fn play(&self, scenario: &str) -> f64 {
        self.persisting(&format!("--report ../report ../compiled {scenario}")).succeed();
        let lines = fs::read_to_string(self.0.path("report")).unwrap();
        let report: Value = serde_json::from_str(lines.lines().last().unwrap()).unwrap();
        let [logged, in_place] =
            ["logged_bytes", "logged_in_place_bytes"].map(|key| report["zio"][key].as_f64().unwrap());
        assert!(logged > 0.0 && !self.0.path(LOG).exists(), "{report}");
        in_place / logged
    }

    fn crash(&self) {
        assert_eq!(self.persisting("../compiled being_killed").start().finish().status.code(), None);
        assert!(self.0.path(LOG).exists());
    }

    #[track_caller]
    fn check_is_whole(&self) {
        self.0.plain("env -C data ../compiled checking").succeed();
        assert!(!self.0.path(LOG).exists());
    }

    /// Neither command may go ahead, or change anything.
    #[track_caller]
    fn check_is_refused(&self, cause: &str) {
        let contents = || [LOG, "data/file"].map(|name| fs::read(self.0.path(name)).ok());
        let before = contents();
        let started = [(self.0.tasio("recover data").start(), 1), (self.persisting("true").start(), 125)];
        for (process, expected) in started {
            let Outcome { status, stderr, .. } = process.finish();
            assert!(status.code() == Some(expected) && stderr.contains(cause), "{status}: {stderr}");
        }
        assert!(contents() == before);
    }
}

macro_rules! scenarios {
    ($($test:ident: $scenario:literal;)*) => {$(
        #[test]
        fn $test() {
            let Some(site) = Site::new() else { return };
            site.play($scenario);
        }
    )*};
}

scenarios! {
    every_way_of_looking_sees_the_whole_file: "looking";
    calls_that_the_log_does_not_model_digest_first: "changing";
    stdio_and_asynchronous_reads_see_the_whole_file: "streams";
    children_see_the_whole_file_and_may_append: "children";
    a_lock_that_is_kept_allows_logging_and_one_that_is_given_up_ends_it: "locking";
    a_file_that_somebody_has_locked_is_not_logged: "finding_locks";
    bad_writes_get_the_kernels_errors: "bad_writes";
    threads_and_signal_handlers_append_whole_records: "threads";
    random_calls_have_the_results_that_they_have_on_a_plain_file: "random_calls";
}

#[test]
fn input_is_logged_in_place_and_the_digest_needs_no_prompting() {
    let Some(site) = Site::new() else { return };
    let in_place = site.play("background");
    assert!(in_place > 0.5, "{in_place}");
}

#[test]
fn every_clean_end_leaves_a_plain_file_and_no_log() {
    let Some(site) = Site::new() else { return };
    for ending in ["exiting", "exiting_at_once", "ending_the_last_thread", "executing", "dropping_root"] {
        site.persisting(&format!("../compiled {ending}")).succeed();
        site.check_is_whole();
    }
}

#[test]
fn a_fatal_signal_leaves_a_plain_file_and_no_log() {
    let Some(site) = Site::new() else { return };
    let endings = [
        ("being_terminated", libc::SIGTERM),
        ("getting_a_real_time_signal", libc::SIGRTMAX()),
        ("crashing", libc::SIGSEGV),
        ("raising_from_a_one_shot_handler", libc::SIGINT),
        ("breaking_a_pipe", libc::SIGPIPE),
    ];
    for (ending, signal) in endings {
        let outcome = site.persisting(&format!("../compiled {ending}")).start().finish();
        assert_eq!(outcome.status.signal(), Some(signal), "{ending}: {}", outcome.stderr);
        site.check_is_whole();
    }
}

#[test]
fn another_process_reads_each_row_that_sqlite_commits() {
    for mode in ["delete", "wal"] {
        let Some(site) = Site::new() else { return };
        site.0.plain("mkfifo written read").succeed();
        let script = source("programs/shared_database.py");
        let reader = site.0.plain(&format!("env -C data {PYTHON}")).arg(&script).args(["read", mode]).start();
        let mut writer = site.persisting(&format!("--report ../report {PYTHON}"));
        let writer = writer.arg(&script).args(["write", mode]).start();
        for outcome in [reader.finish(), writer.finish()] {
            assert!(outcome.status.success(), "{mode}: {}", outcome.stderr);
        }
        let report = fs::read_to_string(site.0.path("report")).unwrap();
        assert!(report.contains("shares files under locks"), "{mode}: {report}");
    }
}

#[test]
fn without_proc_a_log_is_still_recovered_and_appends_stay_plain() {
    let Some(site) = Site::new() else { return };
    site.crash();
    let hidden = r#"mount -t tmpfs none /proc; cd data; export TASIO_PERSIST=$PWD TASIO_REPORT=$PWD/../report
                    exec ../compiled appending_plainly"#;
    site.0.tasio("run --no-tcp --zio-policy always unshare --mount sh -ec").arg(hidden).succeed();
    assert!(fs::read_to_string(site.0.path("report")).unwrap().contains("/proc is not mounted"));
    site.check_is_whole();
}

#[test]
fn either_command_recovers_and_so_does_the_library_alone() {
    let Some(site) = Site::new() else { return };
    for mut command in [site.0.tasio("recover data"), site.persisting("true")] {
        site.crash();
        assert!(command.start().finish().stderr.contains("restored the last"));
        site.check_is_whole();
    }
    site.crash();
    site.0.tasio("run --no-tcp true").env("TASIO_PERSIST", site.0.path("data")).succeed();
    site.check_is_whole();
    assert!(site.0.tasio("recover data").succeed().is_empty());
}

#[test]
fn a_log_that_cannot_be_used_stops_both_commands_and_is_kept() {
    let Some(site) = Site::new() else { return };
    site.crash();
    let patch = |offset: u64, byte: u8| {
        let log = fs::OpenOptions::new().write(true).open(site.0.path(LOG)).unwrap();
        std::os::unix::fs::FileExt::write_all_at(&log, &[byte], offset).unwrap();
    };
    patch(8, 9);
    site.check_is_refused("its format is version 9");
    patch(8, 1);
    patch(39, 1);
    site.check_is_refused("is corrupt");
    patch(39, 0);
    site.0.tasio("recover data").succeed();
    site.check_is_whole();
}

#[test]
fn a_second_user_of_the_directory_is_refused() {
    let Some(site) = Site::new() else { return };
    // A program makes no claim while it calls `exec`, so this one has finished that before it is ready.
    let script = "import time; print('ready', flush=True); time.sleep(100)";
    let first = site.persisting(&format!("{PYTHON} -c")).arg(script).start();
    first.await_line("ready");
    site.check_is_refused("another program is persisting there");
    drop(first);
    site.persisting("true").succeed();
}

#[test]
fn a_full_disk_is_an_error_that_loses_nothing() {
    let Some(site) = Site::new() else { return };
    let run = "\"$0\" run --no-tcp --zio-policy always --persist .";
    let at_start = site.on_own_disk("-t tmpfs -o size=100M", &format!("{run} true"));
    assert!(at_start.status.code() == Some(125) && at_start.stderr.contains("free some space"));

    let later = site.on_own_disk("-t tmpfs -o size=250M", &format!("{run} ../compiled full_disk"));
    assert!(later.status.success(), "{}", later.stderr);

    let in_recovery = site.on_own_disk(
        "-t tmpfs -o size=250M",
        &format!(
            "{run} ../compiled being_killed || cat /dev/zero >filler || \"$0\" recover . || rm filler
             \"$0\" recover .; ../compiled checking"
        ),
    );
    assert!(
        in_recovery.status.success() && in_recovery.stderr.contains("free some space"),
        "{}",
        in_recovery.stderr
    );
}

#[test]
fn on_a_file_system_that_cannot_hold_a_log_the_program_runs_without_one() {
    let Some(site) = Site::new() else { return };
    let outcome = site.on_own_disk("-t ramfs", "\"$0\" run --no-tcp --persist . echo ran");
    assert!(outcome.stdout == "ran\n" && outcome.stderr.contains("appends stay plain"), "{}", outcome.stderr);
}

/// Each call has the time for a few dozen rounds of `programs/acknowledged.py`.
fn end_redis(stack: Stack, ending: &str, rounds: u64, seed: u32) {
    let Some(host) = Host::on(stack) else { return };
    let mut command = host.plain(&format!("unshare --mount {PYTHON}"));
    if stack != Stack::Kernel {
        command = host.tasio(&format!("run --no-zio -- unshare --mount {PYTHON}"));
    }
    command.arg(source("programs/acknowledged.py")).args([ending, &rounds.to_string(), &seed.to_string()]);
    command.arg(tasio()).arg("--zio-policy=always").args((stack == Stack::Kernel).then_some("--no-tcp"));
    let counts: Value = serde_json::from_str(&command.succeed()).unwrap();
    println!("{counts}");
    assert!(counts["rounds"] == rounds && counts["recoveries"].as_u64() > Some(0), "{counts}");
}

#[test]
fn redis_loses_no_acknowledged_set_in_200_kills() {
    for (seed, stack) in (0..).zip([Stack::Kernel, Stack::Unspliced].repeat(4)) {
        end_redis(stack, "kill", 25, seed);
    }
}

#[test]
fn redis_loses_no_acknowledged_set_in_a_power_cut() {
    for (seed, stack) in (0..).zip([Stack::Kernel, Stack::Unspliced]) {
        end_redis(stack, "cut", 15, seed);
    }
}
