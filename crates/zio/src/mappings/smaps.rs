//! Reading the kernel's list of mappings, for advice that bypassed libc.
//!
//! `smaps` is the only source of a mapping's flags, and the kernel walks the page tables to write it. So
//! scans are limited by the time that they take.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::secrets::{self, RangeSet};
use super::{HUGE, NOT_INHERITED, decoy};
use crate::range::{EVERYTHING, Range};
use crate::sys::raw;

/// Over a long period, scans take at most `1 / SHARE` of the time.
const SHARE: u64 = 1000;
/// The nanoseconds for which scans may run one after another, as they do when buffers are first elided.
const BURST: u64 = 3_000_000;

/// When the next scan may be made, in nanoseconds.
static DUE: AtomicU64 = AtomicU64::new(0);

/// What one scan has found.
#[derive(Default)]
pub(crate) struct Findings {
    pub(crate) secrets: RangeSet,
    /// The secrets that are in spans, and are taken to have been advised `MADV_DONTDUMP` by the program.
    pub(crate) undumped_spans: RangeSet,
    /// The last spans that were read, as far back as they adjoin.
    last_spans: Range,
    /// Where the last memory ends that has newly got that advice from the program.
    advised_end: usize,
}

impl Findings {
    /// Every span has that advice from zIO, which hides the program's. So new advice on the pages next to a span is
    /// taken to cover the span too, as it does when it is for a whole buffer.
    fn note_undumped(&mut self, pages: &Range, is_span: bool) {
        if !is_span {
            self.secrets.insert(pages.clone());
            if !secrets::are_known_in(pages) {
                if self.last_spans.end == pages.start {
                    self.note_undumped_spans(self.last_spans.clone());
                }
                self.advised_end = pages.end;
            }
        } else if self.advised_end == pages.start {
            self.note_undumped_spans(pages.clone());
            self.advised_end = pages.end;
        } else if self.last_spans.end == pages.start {
            self.last_spans.end = pages.end;
        } else {
            self.last_spans = pages.clone();
        }
    }

    fn note_undumped_spans(&mut self, pages: Range) {
        self.secrets.insert(pages.clone());
        self.undumped_spans.insert(pages);
    }
}

/// Whether [`run_if_due`] would scan.
pub(crate) fn is_due() -> bool {
    raw::nanoseconds() >= DUE.load(Relaxed)
}

/// Brings what is known up to date and gives what it found, unless it is too soon or there is no `/proc`.
/// The caller holds the engine's lock.
pub(crate) fn run_if_due() -> Option<Findings> {
    let due = DUE.load(Relaxed);
    let began = raw::nanoseconds();
    if began < due {
        return None;
    }
    // Other threads must not find it due, and wait for the lock meanwhile.
    DUE.store(began + BURST * SHARE, Relaxed);
    let mut found = Findings::default();
    let mut mapping = SmapsEntry::default();
    let read = raw::for_each_line(c"/proc/thread-self/smaps", |line| mapping.read(line, &mut found));
    let cost = raw::nanoseconds() - began;
    DUE.store(due.max(began.saturating_sub(BURST * SHARE)) + cost * SHARE, Relaxed);
    read.ok()?;
    secrets::publish(&found.secrets);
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
    fn read(&mut self, line: &[u8], found: &mut Findings) {
        let mut words = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
        match words.next() {
            Some(b"AnonHugePages:") => self.has_huge_pages = words.next() != Some(b"0"),
            // The flags end an entry.
            Some(b"VmFlags:") => self.note(|flag| words.clone().any(|word| word == flag), found),
            Some(word) if !word.ends_with(b":") => {
                let pages = parse_range(word).unwrap_or_default();
                *self = Self { pages, is_anonymous: words.nth(3) == Some(b"0"), has_huge_pages: false };
            }
            _ => {}
        }
    }

    fn note(&self, has: impl Fn(&[u8]) -> bool, found: &mut Findings) {
        if decoy::is_decoy(&self.pages) {
            return;
        }
        if has(b"lo") || has(b"wf") {
            found.secrets.insert(self.pages.clone());
        }
        if has(b"dd") {
            found.note_undumped(&self.pages, has(b"um"));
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
