//! The scenarios in `programs/hazards.c`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use crate::{compile, count, needs, needs_root, needs_userfaultfd, preload, report};

static HAZARDS: LazyLock<PathBuf> = LazyLock::new(|| compile("hazards"));

fn needs_device() -> bool {
    needs_root() && needs(Path::new("/dev/userfaultfd").exists(), "/dev/userfaultfd")
}

/// Using up a larger number takes too long, and too much of the kernel's memory.
fn needs_few_mappings() -> bool {
    let limit = std::fs::read_to_string("/proc/sys/vm/max_map_count").unwrap();
    needs(limit.trim().parse::<u32>().unwrap() <= 1 << 20, "vm.max_map_count of at most 1048576")
}

/// Whether this kernel can spin in moving a pinned huge page. If not, the test is skipped even in CI.
fn lacks_the_fix_for_huge_pages() -> bool {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let version: Vec<u32> =
        release.split(['.', '-', '+']).map_while(|part| part.trim().parse().ok()).take(3).collect();
    let lacks = [[6, 17, 0]..[6, 18, 63], [6, 19, 0]..[7, 3, 4]]
        .iter()
        .any(|releases| (&releases.start[..]..&releases.end[..]).contains(&&version[..]));
    if !lacks {
        eprintln!("skipped: this kernel moves huge pages safely");
    }
    lacks
}

scenarios! {
    wiping_secret_memory_leaves_no_copy_however_it_was_marked: HAZARDS "keeping_secrets" if needs_root();
    filling_a_page_from_two_originals_leaves_no_copy: HAZARDS "locking_a_secret_of_two_copies";
    input_for_a_secret_lands_in_no_original: HAZARDS "reading_across_a_span_and_a_secret";
    a_span_that_becomes_secret_by_an_inline_system_call_is_filled: HAZARDS "marking_a_span_unseen";
    copies_are_right_with_no_address_space_left: HAZARDS "running_out_of_addresses";
    copies_are_right_at_the_limit_on_data: HAZARDS "running_out_of_data";
    copies_are_right_with_no_mapping_left: HAZARDS "running_out_of_mappings" if needs_few_mappings();
    with_no_mapping_left_a_child_still_inherits_filled_spans: HAZARDS "running_out_of_mappings_unreported"
        if needs_few_mappings() && needs_device();
    huge_pages_are_not_moved_where_that_could_hang: HAZARDS "asking_for_huge_pages" if lacks_the_fix_for_huge_pages();
    a_bare_fork_needs_no_free_descriptor: HAZARDS "forking_unseen_with_no_descriptors";
    the_child_of_a_bare_fork_sees_the_bytes_without_cap_sys_ptrace: HAZARDS "forking_unreported" if needs_device();
    the_child_of_a_bare_fork_maps_nothing_over_a_span: HAZARDS "mapping_in_an_unreported_child" if needs_device();
    the_child_of_a_bare_fork_maps_nothing_over_a_span_in_the_legacy_layout: HAZARDS "mapping_in_the_legacy_layout"
        if needs_device();
    memory_that_a_child_could_map_over_gets_real_copies: HAZARDS "copying_in_front_of_the_decoy" if needs_device();
    the_decoy_counts_against_no_limit_on_memory: HAZARDS "limiting_memory_unreported" if needs_device();
    filling_a_span_undoes_no_earlier_advice_on_dumps: HAZARDS "marking_unseen_with_no_proc" if needs_root();
}

#[test]
fn the_child_of_a_bare_fork_sees_the_bytes_though_its_parent_exits_at_once() {
    if needs_root() {
        report(&HAZARDS, "exiting_after_an_unseen_fork", "always");
    }
}

#[test]
fn the_child_of_a_bare_fork_cannot_map_zeros_over_a_span_of_the_log() {
    if needs_userfaultfd() && needs_device() {
        let directory = tempfile::tempdir().unwrap();
        let mut command = Command::new(&*HAZARDS);
        command.arg("forking_unreported_with_a_log").env("TASIO_PERSIST", directory.path());
        assert!(count(&preload::run(&mut command, "always", ""), "logged_bytes") > 0);
    }
}

#[test]
fn secrets_are_kept_and_copies_are_right_without_proc() {
    if needs_root() {
        report(&HAZARDS, "having_no_proc", "always");
    }
}

#[track_caller]
fn check_is_off(scenario: &str, reason: &str) {
    let Some(report) = report(&HAZARDS, scenario, "always") else { return };
    assert!(report["off"].as_str().unwrap().contains(reason), "{report}");
}

#[test]
fn a_limit_on_address_space_turns_zio_off() {
    check_is_off("setting_a_limit", "limit on its address space");
}

#[test]
fn a_kernel_that_could_crash_turns_zio_off() {
    check_is_off("having_an_old_kernel", "cannot move pages safely");
}

#[test]
fn no_page_is_moved_if_malloc_asks_for_huge_pages_where_that_could_hang() {
    if lacks_the_fix_for_huge_pages() {
        report(&HAZARDS, "tuning_malloc_for_huge_pages", "always");
    }
}

#[test]
fn huge_pages_everywhere_turn_zio_off_where_moving_one_could_hang() {
    if lacks_the_fix_for_huge_pages() && needs_root() {
        check_is_off("having_huge_pages_everywhere", "pinned huge page");
    }
}
