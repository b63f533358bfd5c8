//! Reading the kernel's list of mappings, for advice that bypassed libc.
//!
//! `smaps` is the only source of a mapping's flags, and the kernel walks the page tables to write it. So
//! scans are limited by the time that they take.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::secrets::{self, RangeSet};
use super::{HUGE, NOT_INHERITED};
use crate::range::{EVERYTHING, Range};
use crate::sys::raw;

/// Over a long period, scans take at most `1 / SHARE` of the time.
const SHARE: u64 = 1000;
/// The nanoseconds for which scans may run one after another, as they do when buffers are first elided.
const BURST: u64 = 3_000_000;

/// When the next scan may be made, in nanoseconds.
static DUE: AtomicU64 = AtomicU64::new(0);

/// Brings what is known up to date and gives the secret ranges, unless it is too soon or there is no `/proc`.
/// The caller holds the engine's lock.
pub(crate) fn run_if_due() -> Option<RangeSet> {
    let due = DUE.load(Relaxed);
    let began = raw::nanoseconds();
    if began < due {
        return None;
    }
    let mut found = RangeSet::default();
    let mut mapping = SmapsEntry::default();
    let read = raw::for_each_line(c"/proc/thread-self/smaps", |line| mapping.read(line, &mut found));
    let cost = raw::nanoseconds() - began;
    DUE.store(due.max(began.saturating_sub(BURST * SHARE)) + cost * SHARE, Relaxed);
    read.ok()?;
    secrets::publish(&found);
    Some(found)
}

/// What has been read of one entry.
#[derive(Default)]
struct SmapsEntry {
    pages: Range,
    is_anonymous: bool,
    has_huge_pages: bool,
}

impl SmapsEntry {
    fn read(&mut self, line: &[u8], secrets: &mut RangeSet) {
        let mut words = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
        match words.next() {
            Some(b"AnonHugePages:") => self.has_huge_pages = words.next() != Some(b"0"),
            // The flags end an entry.
            Some(b"VmFlags:") => self.note(|flag| words.clone().any(|word| word == flag), secrets),
            Some(word) if !word.ends_with(b":") => {
                let pages = parse_range(word).unwrap_or_default();
                *self = Self { pages, is_anonymous: words.nth(3) == Some(b"0"), has_huge_pages: false };
            }
            _ => {}
        }
    }

    fn note(&self, has: impl Fn(&[u8]) -> bool, secrets: &mut RangeSet) {
        if has(b"lo") || has(b"dd") || has(b"wf") {
            secrets.insert(self.pages.clone());
        }
        // The flag is zIO's own where the mapping is registered with a userfaultfd.
        if self.is_anonymous && has(b"dc") && !has(b"um") {
            NOT_INHERITED.insert(&self.pages);
        }
        if self.is_anonymous && (self.has_huge_pages || has(b"hg")) {
            // Code that has asked for huge pages by an inline system call may do so again, anywhere.
            HUGE.insert(if HUGE.overlaps(&self.pages) { &self.pages } else { &EVERYTHING });
        }
    }
}

fn parse_range(word: &[u8]) -> Option<Range> {
    let (start, end) = str::from_utf8(word).ok()?.split_once('-')?;
    Some(usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?)
}
