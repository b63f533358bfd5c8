//! Reading the kernel's list of mappings, for advice that passed no door.
//!
//! `smaps` is the only source of a mapping's flags, and the kernel walks the page tables to write it. So
//! surveys are rationed by the time that they take.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;

use super::secrets::{self, RangeSet};
use super::{HUGE, NOT_INHERITED};
use crate::space::EVERYTHING;
use crate::{Range, raw};

/// Over a long time, surveys take at most one part in this many.
const SHARE: u64 = 1000;
/// The nanoseconds for which surveys may run one after another, as they do when buffers are first elided.
const BURST: u64 = 3_000_000;

/// When the next survey may be made, in nanoseconds.
static DUE: AtomicU64 = AtomicU64::new(0);

/// Brings what is known up to date and gives the secret ranges, unless it is too soon or there is no `/proc`.
/// The caller holds the engine's lock.
pub(crate) fn run_if_due() -> Option<RangeSet> {
    let (due, began) = (DUE.load(Relaxed), raw::nanoseconds());
    if began < due {
        return None;
    }
    let (mut found, mut mapping) = (RangeSet::default(), Mapping::default());
    let read = for_each_line(|line| mapping.read(line, &mut found));
    let cost = raw::nanoseconds() - began;
    DUE.store(due.max(began.saturating_sub(BURST * SHARE)) + cost * SHARE, Relaxed);
    read.ok()?;
    secrets::publish(&found);
    Some(found)
}

/// What has been read of one entry.
#[derive(Default)]
struct Mapping {
    pages: Range,
    is_anonymous: bool,
    has_huge_pages: bool,
}

impl Mapping {
    fn read(&mut self, line: &[u8], secrets: &mut RangeSet) {
        let mut words = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
        match words.next() {
            Some(b"AnonHugePages:") => self.has_huge_pages = words.next() != Some(b"0"),
            // The flags end an entry.
            Some(b"VmFlags:") => self.note(|flag| words.clone().any(|word| word == flag), secrets),
            Some(word) if !word.ends_with(b":") => {
                let is_anonymous = words.nth(3) == Some(b"0");
                *self = Self {
                    pages: parse_range(word).unwrap_or_default(),
                    is_anonymous,
                    has_huge_pages: false,
                };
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
            // Whatever asked for these behind the doors, as glibc's `malloc` can, may do so again at any time.
            HUGE.insert(if HUGE.overlaps(&self.pages) { &self.pages } else { &EVERYTHING });
        }
    }
}

fn parse_range(word: &[u8]) -> Option<Range> {
    let (start, end) = str::from_utf8(word).ok()?.split_once('-')?;
    Some(usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?)
}

/// Calls `visit` with the start of each line. Only a file's name can lie beyond that.
fn for_each_line(mut visit: impl FnMut(&[u8])) -> Result<(), Errno> {
    let file = fs::open(c"/proc/thread-self/smaps", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?;
    let (mut buffer, mut line, mut len) = ([0; 4096], [0; 256], 0);
    let result = loop {
        let count = match rustix::io::read(&file, &mut buffer) {
            Ok(count @ 1..) => count,
            end => break end.map(drop),
        };
        for part in buffer[..count].split_inclusive(|&byte| byte == b'\n') {
            let kept = part.len().min(line.len() - len);
            line[len..len + kept].copy_from_slice(&part[..kept]);
            len += kept;
            if part.ends_with(b"\n") {
                visit(&line[..std::mem::take(&mut len)]);
            }
        }
    };
    raw::close(file);
    result
}
