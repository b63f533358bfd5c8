//! The scenarios in `programs/signals.c`.

use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use libc::{SI_QUEUE, SI_TKILL, SIGABRT, SIGQUIT, SIGSEGV};

use crate::{compile, needs_root, needs_userfaultfd, preload, report};

static SIGNALS: LazyLock<PathBuf> = LazyLock::new(|| compile("signals"));

const SEGV_MAPERR: i32 = 1;
const SEGV_ACCERR: i32 = 2;

/// A core file, of a 64-bit little-endian process.
struct Core(Vec<u8>);

impl Core {
    fn number(&self, at: usize, len: usize) -> usize {
        self.0[at..at + len].iter().rev().fold(0, |number, &byte| number << 8 | usize::from(byte))
    }

    /// `None` if the dump has no contents for `address`.
    fn byte_at(&self, address: usize) -> Option<u8> {
        let mut headers = (0..self.number(56, 2)).map(|index| self.number(32, 8) + 56 * index);
        let place = headers.find_map(|header| {
            let [offset, start, len] = [8, 16, 32].map(|field| self.number(header + field, 8));
            (start..start + len).contains(&address).then(|| offset + address - start)
        });
        place.map(|place| self.0[place])
    }

    /// The `si_code` of the signal that caused it.
    fn code(&self) -> i32 {
        const NT_SIGINFO_AND_NAME: &[u8] = b"IGISCORE\0\0\0\0";
        let note = self.0.windows(12).position(|bytes| bytes == NT_SIGINFO_AND_NAME).unwrap();
        i32::from_le_bytes(self.0[note + 20..note + 24].try_into().unwrap())
    }
}

/// Runs a scenario that must die of `signal`. Gives its dump, and the address of the bytes that it elided.
fn dump_of(scenario: &str, signal: i32) -> Option<(Core, usize)> {
    if !needs_userfaultfd() {
        return None;
    }
    let pattern = std::fs::read_to_string("/proc/sys/kernel/core_pattern").unwrap();
    if pattern.contains(['|', '/', '@']) {
        eprintln!("skipped: this machine does not put core dumps in the working directory");
        return None;
    }
    let directory = tempfile::tempdir().unwrap();
    let mut command = Command::new(&*SIGNALS);
    command.arg(scenario).current_dir(&directory).env("LD_PRELOAD", preload::library());
    let output = command.env("TASIO_ZIO_POLICY", "always").output().unwrap();
    assert_eq!(output.status.signal(), Some(signal), "{output:?}");
    let file = std::fs::read_dir(&directory).unwrap().next().expect("a dump").unwrap();
    let start = String::from_utf8(output.stdout).unwrap().parse().unwrap();
    Some((Core(std::fs::read(file.path()).unwrap()), start))
}

fn sampled_offsets() -> impl Iterator<Item = usize> {
    (0..1 << 20).step_by(4001)
}

/// The scenario must leave a dump with the right code and the bytes that it elided.
fn check_dump(scenario: &str, signal: i32, codes: &[i32]) {
    let Some((core, start)) = dump_of(scenario, signal) else { return };
    assert!(codes.contains(&core.code()), "{}", core.code());
    for offset in sampled_offsets() {
        let expected = (((offset * 2_654_435_761) >> 13) + 1).to_le_bytes()[0] | 1;
        assert_eq!(core.byte_at(start + offset), Some(expected), "at {offset}");
    }
}

#[test]
fn a_dump_that_no_handler_precedes_leaves_spans_out() {
    for scenario in ["faulting_while_blocked", "faulting_past_an_unseen_default"] {
        let Some((core, start)) = dump_of(scenario, SIGSEGV) else { return };
        for offset in sampled_offsets() {
            assert_eq!(core.byte_at(start + offset), None, "{scenario} at {offset}");
        }
    }
}

macro_rules! dumps {
    ($($test:ident: $scenario:literal $signal:ident $($code:ident)|+;)*) => {$(
        #[test]
        fn $test() {
            check_dump($scenario, $signal, &[$($code),+]);
        }
    )*};
}

dumps! {
    a_fault_dumps_the_bytes: "faulting" SIGSEGV SEGV_MAPERR;
    abort_dumps_the_bytes: "aborting" SIGABRT SI_TKILL;
    abort_dumps_the_bytes_after_a_handler_returns: "aborting_past_a_handler" SIGABRT SI_TKILL;
    abort_dumps_the_bytes_though_its_signal_is_ignored: "aborting_while_ignored" SIGABRT SI_TKILL;
    sigquit_dumps_the_bytes: "quitting" SIGQUIT SI_QUEUE;
    sigquit_in_sigsuspend_dumps_the_bytes: "quitting_in_sigsuspend" SIGQUIT SI_QUEUE;
    a_handler_that_restores_the_default_dumps_the_bytes: "quitting_from_a_handler" SIGQUIT SI_TKILL;
    a_one_shot_handler_that_raises_again_dumps_the_bytes: "quitting_from_a_one_shot_handler" SIGQUIT SI_TKILL;
    a_one_shot_handler_that_returns_dumps_the_bytes: "faulting_past_a_one_shot_handler" SIGSEGV SEGV_MAPERR;
    a_handler_that_bypassed_libc_dumps_the_bytes: "faulting_past_an_unseen_handler" SIGSEGV SEGV_MAPERR;
    a_filled_span_is_dumped_with_no_handler: "faulting_while_blocked_after_a_touch" SIGSEGV SEGV_MAPERR;
    the_child_of_a_bare_fork_dumps_the_bytes: "faulting_in_an_unseen_child" SIGSEGV SEGV_MAPERR;
    a_stack_overflow_dumps_the_bytes: "overflowing" SIGSEGV SEGV_MAPERR;
    an_overflow_in_an_older_thread_dumps_the_bytes: "overflowing_in_an_older_thread" SIGSEGV SEGV_MAPERR | SEGV_ACCERR;
    an_overflow_in_a_c11_thread_dumps_the_bytes: "overflowing_in_a_c11_thread" SIGSEGV SEGV_MAPERR | SEGV_ACCERR;
}

scenarios! {
    a_crash_handler_may_overwrite_all_anonymous_memory: SIGNALS "testing_memory_after_a_crash";
    a_crash_handler_overwrites_the_rseq_area_only_briefly: SIGNALS "keeping_the_thread_s_record_apart";
    elision_resumes_after_a_fault_handler_returns_or_jumps: SIGNALS "handling_faults_routinely";
    the_program_sees_its_own_dispositions_and_alternate_stacks: SIGNALS "reading_dispositions";
}

#[test]
fn the_first_process_of_a_namespace_still_ignores_the_signals_that_are_sent_to_it() {
    if needs_root() {
        report(&SIGNALS, "being_the_first_process", "always");
    }
}
