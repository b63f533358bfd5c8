//! The scenarios in `programs/threads.c`.

use std::path::PathBuf;
use std::sync::LazyLock;

use crate::{compile, count, needs_userfaultfd, report};

static THREADS: LazyLock<PathBuf> = LazyLock::new(|| compile("threads"));

scenarios! {
    copies_are_still_elided_after_jumps_out_of_a_blocked_read: THREADS "jumping_out_of_reads";
    copies_are_still_elided_after_jumps_out_of_a_blocked_write: THREADS "jumping_out_of_writes";
    a_thread_that_ends_after_a_jump_leaks_no_original: THREADS "jumping_in_many_threads";
    a_read_that_a_coroutine_comes_back_to_keeps_its_original: THREADS "leaving_a_read_and_coming_back";
    alternate_stacks_take_few_mappings_and_end_with_their_threads: THREADS "having_thousands_of_threads";
    a_thread_can_be_cancelled_as_it_returns: THREADS "cancelling_threads_as_they_return";
}

#[test]
fn threads_that_copy_unrelated_buffers_take_no_lock() {
    let Some(report) = report(&THREADS, "copying_unrelated_buffers", "always") else { return };
    assert!(count(&report, "elided_bytes") > 3500 << 20, "{report}");
    // They make 48,000 calls. A few make the spans, and a few meet a thread that is doing that.
    assert!(count(&report, "locks") < 500, "{report}");
}
