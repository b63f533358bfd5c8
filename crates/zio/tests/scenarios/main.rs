//! Runs the scenarios in `programs/` under zIO. They are C, as most need a process with one thread.
//!
//! Each scenario checks its own bytes, and that the copies it depends on were really skipped.

#[path = "../preload/mod.rs"]
mod preload;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use preload::{needs, needs_jemalloc, needs_userfaultfd};
use serde_json::Value;

static IO: LazyLock<PathBuf> = LazyLock::new(|| compile("io"));
static MEMORY: LazyLock<PathBuf> = LazyLock::new(|| compile("memory"));
static PROCESS: LazyLock<PathBuf> = LazyLock::new(|| compile("process"));

fn compile(name: &str) -> PathBuf {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/programs/{name}.c"));
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR"));
    // Another test process may be running the old binary, so it is replaced, not overwritten.
    let (new, binary) =
        (directory.join(format!("zio-{name}-{}", std::process::id())), directory.join(format!("zio-{name}")));
    // Lazy binding would save vector registers on the stack, and with them bytes of the secret that was just copied.
    let flags = ["-O1", "-Wall", "-U_FORTIFY_SOURCE", "-fno-builtin", "-Wl,-z,now", "-pthread", "-o"];
    assert!(Command::new("cc").args(flags).arg(&new).arg(source).status().unwrap().success());
    std::fs::rename(new, &binary).unwrap();
    binary
}

fn run(program: &Path, scenario: &str, policy: &str, other_preloads: &str) -> Value {
    preload::run(
        Command::new(program).arg(scenario).current_dir(env!("CARGO_TARGET_TMPDIR")),
        policy,
        other_preloads,
    )
}

/// The report of a scenario under `policy`, or `None` if it had to be skipped.
fn report(program: &Path, scenario: &str, policy: &str) -> Option<Value> {
    needs_userfaultfd().then(|| run(program, scenario, policy, ""))
}

fn count(report: &Value, counter: &str) -> u64 {
    report[counter].as_u64().unwrap()
}

fn needs_root() -> bool {
    needs(rustix::process::geteuid().is_root(), "root")
}

macro_rules! scenarios {
    ($($test:ident: $program:ident $scenario:literal $(if $condition:expr)?;)*) => {$(
        #[test]
        fn $test() {
            if $($condition &&)? needs_userfaultfd() {
                assert!(crate::count(&crate::run(&$program, $scenario, "always", ""), "elided_bytes") > 0);
            }
        }
    )*};
}

// These use the macro above.
mod hazards;
mod signals;
mod threads;

scenarios! {
    realloc_grows_in_place_when_there_is_no_room_for_two: MEMORY "no_room_for_two";
    overlapping_moves_are_elided_in_both_directions: IO "overlapping_moves";
    short_writes_and_eagain_keep_their_meaning: IO "short_writes";
    datagrams_keep_their_boundaries: IO "datagrams";
    messages_keep_their_flags_and_descriptors: IO "messages_with_descriptors";
    positioned_calls_leave_the_offset_alone: IO "positioned_and_vectored";
    direct_io_sees_the_programs_own_alignment: IO "direct_io";
    wrong_arguments_get_the_kernels_errors: IO "wrong_arguments";
    a_blocked_read_can_be_cancelled: IO "cancelled_read";
    fortified_calls_are_elided_and_still_checked: IO "fortified";

    discarded_pages_read_as_zeros: MEMORY "discarding";
    a_new_mapping_forgets_the_span_under_it: MEMORY "mapping_over";
    an_address_that_another_thread_unmapped_is_not_mistaken_for_its_span: MEMORY "recycled_addresses";
    remapped_memory_keeps_its_bytes: MEMORY "remapping";
    a_buffer_may_lie_across_mappings: MEMORY "several_mappings";
    a_hole_that_the_program_made_is_left_for_it: MEMORY "refilling_a_hole";
    a_segment_attached_over_a_span_replaces_it: MEMORY "attaching_over";
    a_coroutine_can_copy_its_own_stack: MEMORY "copied_stack";
    a_source_that_was_never_written_can_still_be_remapped: MEMORY "remapping_an_unwritten_source";
    realloc_keeps_bytes_and_calloc_gives_zeros: MEMORY "reallocating";
    protected_memory_still_faults: MEMORY "protecting";
    locked_memory_stays_resident: MEMORY "locking";
    shared_and_file_memory_get_real_copies: MEMORY "shared_and_file_memory";
    pinned_memory_gets_real_copies: MEMORY "pinned_memory";
    a_huge_page_that_a_pipe_refers_to_can_be_copied: MEMORY "spliced_memory";
    a_coroutine_can_run_on_an_elided_stack: MEMORY "elided_stack";
    a_source_can_be_read_while_it_is_adopted: MEMORY "source_in_use";
    spans_are_capped: MEMORY "many_spans";
    elided_bytes_are_capped: MEMORY "many_bytes";
    held_bytes_are_capped: MEMORY "many_originals";
    held_bytes_are_capped_though_no_span_is_added: MEMORY "shrinking_copies";

    children_of_every_kind_of_fork_see_the_bytes: PROCESS "forking";
    the_child_of_a_bare_fork_sees_the_bytes: PROCESS "forking_unseen" if needs_root();
    closing_every_descriptor_changes_nothing: PROCESS "closing_everything";
    closing_with_bare_system_calls_loses_no_bytes: PROCESS "closing_unseen";
    elision_goes_on_after_chroot_and_setuid: PROCESS "dropping_root" if needs_root();
    elision_can_begin_after_setuid: PROCESS "dropping_root_first" if needs_root();
    unshare_and_setns_find_a_single_thread: PROCESS "leaving_namespaces" if needs_root();
    signal_handlers_may_copy_touch_and_jump: PROCESS "interrupted_copies";
    the_handler_does_not_outlive_the_last_thread: PROCESS "ending_by_pthread_exit";
}

#[test]
fn a_chain_is_elided_from_input_to_output() {
    let Some(report) = report(&IO, "chain", "always") else { return };
    assert!(count(&report, "elided_bytes") > 98 << 20, "{report}");
    assert!(count(&report, "gathered_bytes") > 19 << 20, "{report}");
    assert_eq!(count(&report, "faults"), 0);
}

#[test]
fn realloc_and_free_work_on_jemalloc() {
    if needs_userfaultfd() && needs_jemalloc() {
        assert!(count(&run(&MEMORY, "reallocating", "always", "libjemalloc.so.2"), "elided_bytes") > 0);
    }
}

#[test]
fn spawn_and_exec_read_elided_arguments() {
    let Some(report) = report(&PROCESS, "spawning", "always") else { return };
    assert_eq!(count(&report, "elided_bytes"), 0, "the line is the shell's");
}

#[test]
fn a_seccomp_filter_turns_zio_off() {
    let Some(report) = report(&PROCESS, "sandboxing", "always") else { return };
    assert!(report["off"].as_str().unwrap().contains("seccomp"));
}

#[test]
fn without_userfaultfd_copies_are_real_and_the_report_says_why() {
    let report = run(&PROCESS, "refused", "always", "");
    assert!(report["off"].as_str().unwrap().contains("CAP_SYS_PTRACE"));
    assert_eq!((count(&report, "elided_bytes"), count(&report, "copied_bytes")), (0, 1 << 20));
}

#[test]
fn a_filter_inherited_across_exec_turns_zio_off() {
    assert!(run(&PROCESS, "inheriting_a_filter", "always", "")["off"].as_str().unwrap().contains("seccomp"));
}

#[test]
fn a_few_copies_bring_no_thread_or_descriptor() {
    assert_eq!(count(&run(&PROCESS, "few_copies", "auto", ""), "elided_bytes"), 0);
}

#[test]
fn a_buffer_that_is_read_gets_real_copies_and_the_others_do_not() {
    let Some(report) = report(&PROCESS, "reading_the_last_buffer", "auto") else { return };
    assert!(count(&report, "elided_bytes") > 100 << 20, "{report}");
    assert!(count(&report, "faults") < 50, "{report}");
}

#[test]
fn a_loss_makes_zio_rest_and_try_again_later() {
    let Some(report) = report(&PROCESS, "losing_then_winning", "auto") else { return };
    assert!(count(&report, "backoffs") > 0, "{report}");
    assert!(count(&report, "filled_bytes") < count(&report, "copied_bytes") / 5, "{report}");
}
