//! Every target, on seeded noise and on the inputs that once found something.

use std::panic::catch_unwind;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

/// The control target counts the whole process's descriptors, and tracing is the whole process's too.
static ALONE: Mutex<()> = Mutex::new(());

/// Runs each seed, or those that `TASIO_SEEDS=FIRST..END` names, and the files in `regressions/NAME`.
fn run(name: &str, count: u64) {
    let _alone = ALONE.lock().unwrap_or_else(PoisonError::into_inner);
    let target = tasio_fuzz::target(name).unwrap();
    let passes = |bytes: &[u8]| catch_unwind(|| target(bytes)).is_ok();
    tasio_fuzz::set_tracing(tasio_sim::seeds(count).count() == 1);
    tasio_sim::for_each_seed(count, |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut bytes = vec![0; random.usize(..2048)];
        random.fill(&mut bytes);
        target(&bytes);
    });
    let regressions = Path::new(env!("CARGO_MANIFEST_DIR")).join("regressions").join(name);
    for path in regressions.read_dir().into_iter().flatten().map(|entry| entry.unwrap().path()) {
        assert!(passes(&std::fs::read(&path).unwrap()), "{} fails again", path.display());
    }
}

#[test]
fn frames_of_any_bytes_are_read_as_etherparse_reads_them() {
    run("frames", 300);
}

#[test]
fn segments_near_the_live_numbers_misplace_no_byte_and_leave_nothing_stuck() {
    run("segments", 300);
}

#[test]
fn memory_that_one_user_corrupts_disturbs_no_other() {
    run("memory", 250);
}

#[test]
fn control_messages_of_any_kind_leave_the_service_answering_and_leak_nothing() {
    run("control", 30);
}

#[test]
fn a_spliced_peer_that_writes_anything_neither_stops_a_program_nor_disturbs_its_other_connection() {
    run("splice", 100);
}
