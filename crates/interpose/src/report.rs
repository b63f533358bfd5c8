//! The line of JSON that each process appends to the file named by `TASIO_REPORT` as it exits.
//!
//! The file is opened at load, so dropping root or entering a chroot does not lose the line.

use std::ffi::{CStr, c_char};
use std::fmt::{self, Write};
use std::os::fd::OwnedFd;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr};

use rustix::fs::OFlags;

use crate::exit_fd::ExitFd;
use crate::mode::Mode;
use crate::shared::SHARED;
use crate::summary::Summary;
use crate::{hidden, variable};

/// A library's part of the line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Section {
    /// `"tcp"`, which must hold `accelerated` and `kernel`.
    Tcp,
    /// `"zio"`, which must hold `elided_bytes`, `filled_bytes` and `faults`.
    Zio,
}

/// Each section's name, and the counters that read zero when its library is not at work.
const SECTIONS: [(Section, &str, &[&str]); 2] = [
    (Section::Tcp, "tcp", &["accelerated", "kernel"]),
    (Section::Zio, "zio", &["elided_bytes", "filled_bytes", "faults"]),
];

/// How a library is called by another, which another compiler may have built.
type Writer = extern "C" fn(&mut Fields);

#[derive(zerocopy::FromZeros)]
#[repr(C)]
pub(crate) struct State {
    /// A copy of the file's name, since programs overwrite their environment. Null for no report.
    path: AtomicPtr<c_char>,
    pub(crate) file: ExitFd,
    pub(crate) summary: Summary,
    writers: [AtomicPtr<()>; 2],
    written: AtomicBool,
}

/// Names the function that writes this library's section. It may run in a signal handler or while
/// other threads do, so it must not lock.
pub fn register(section: Section, write: fn(&mut Fields)) {
    static WRITE: OnceLock<fn(&mut Fields)> = OnceLock::new();
    extern "C" fn writer(fields: &mut Fields) {
        if let Some(write) = WRITE.get() {
            write(fields);
        }
    }
    if WRITE.set(write).is_ok() {
        SHARED.report.writers[section as usize].store(writer as Writer as *mut (), SeqCst);
    }
}

/// The line, small enough for a signal stack and for one atomic write to a pipe.
const CAPACITY: usize = 2048;
/// The most that one section may take. Fields past it are left out.
const SECTION_CAPACITY: usize = 960;

/// A JSON object being written.
#[repr(C)]
pub struct Fields {
    len: usize,
    limit: usize,
    is_final: bool,
    bytes: [u8; CAPACITY],
}

impl Fields {
    /// Whether the process is exiting. If not, the writer has been called by [`refresh`], from anywhere in either library.
    pub fn is_final(&self) -> bool {
        self.is_final
    }

    /// Adds a number.
    pub fn number(&mut self, key: &str, value: u64) -> &mut Self {
        self.field(key, |line| write!(line, "{value}"))
    }

    /// Adds a string.
    pub fn text(&mut self, key: &str, value: &str) -> &mut Self {
        self.field(key, |line| line.quoted(value))
    }

    /// Adds an object, whose fields `fill` writes.
    pub fn object(&mut self, key: &str, fill: impl FnOnce(&mut Self)) -> &mut Self {
        self.field(key, |line| {
            line.write_char('{')?;
            line.0.limit -= 1;
            fill(line.0);
            line.0.limit += 1;
            line.write_char('}')
        })
    }

    fn field(&mut self, key: &str, value: impl FnOnce(&mut Text<'_>) -> fmt::Result) -> &mut Self {
        let start = self.len;
        let separator = if self.bytes[start - 1] == b'{' { "" } else { "," };
        let mut line = Text(self);
        let key =
            line.write_str(separator).and_then(|()| line.quoted(key)).and_then(|()| line.write_char(':'));
        if key.and_then(|()| value(&mut line)).is_err() {
            self.len = start;
        }
        self
    }
}

/// Raw access to the line, which fails at its limit.
struct Text<'a>(&'a mut Fields);

impl Text<'_> {
    fn quoted(&mut self, text: &str) -> fmt::Result {
        self.write_char('"')?;
        for character in text.chars() {
            match character {
                '"' | '\\' | '\0'..' ' => write!(self, "\\u{:04x}", u32::from(character))?,
                _ => self.write_char(character)?,
            }
        }
        self.write_char('"')
    }
}

impl Write for Text<'_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let Fields { len, limit, bytes, .. } = self.0;
        bytes[..*limit].get_mut(*len..*len + text.len()).ok_or(fmt::Error)?.copy_from_slice(text.as_bytes());
        *len += text.len();
        Ok(())
    }
}

fn compose(writers: [Option<Writer>; 2], is_final: bool) -> Fields {
    let mut line = Fields { len: 1, limit: CAPACITY, is_final, bytes: [b'{'; CAPACITY] };
    line.number("pid", crate::lifecycle::pid().cast_unsigned().into());
    if !is_final {
        line.number("running", 1);
    }
    for ((section, name, counters), writer) in SECTIONS.into_iter().zip(writers) {
        line.limit = line.len + SECTION_CAPACITY;
        line.object(name, |fields| match writer {
            Some(writer) => writer(fields),
            None => {
                for counter in counters {
                    fields.number(counter, 0);
                }
                if let Some(reason) = Mode::decided().reason_to_be_off(section) {
                    fields.text("off", reason);
                }
            }
        });
    }
    line.bytes[line.len..][..2].copy_from_slice(b"}\n");
    line.len += 2;
    line
}

fn open_for_append(path: &CStr) -> Option<OwnedFd> {
    let flags = OFlags::WRONLY | OFlags::APPEND | OFlags::CREATE | OFlags::CLOEXEC | OFlags::NOCTTY;
    rustix::fs::open(path, flags | OFlags::NONBLOCK, rustix::fs::Mode::from_raw_mode(0o666)).ok()
}

pub(crate) fn open() {
    let state = &SHARED.report;
    if Mode::decided().contains(Mode::SUMMARY) {
        state.summary.open();
    }
    if let Some(path) = variable(c"TASIO_REPORT") {
        state.path.store(path.to_owned().into_raw(), SeqCst);
        if let Some(file) = open_for_append(path) {
            state.file.keep(file);
        }
    }
}

pub(crate) fn reset() {
    SHARED.report.written.store(false, SeqCst);
}

fn writers() -> [Option<Writer>; 2] {
    // SAFETY: `register` stores only `Writer`s, and null is `None`.
    SHARED
        .report
        .writers
        .each_ref()
        .map(|stored| unsafe { std::mem::transmute::<*mut (), Option<Writer>>(stored.load(SeqCst)) })
}

/// Says that the figures have changed. Under `tasio run --summary` they go to the helper, in case a signal ends the process.
#[inline]
pub fn refresh() {
    #[cold]
    fn send(state: &State) {
        if !state.written.load(SeqCst) && crate::summary::is_interim_due() && !crate::borrows_memory() {
            let line = compose(writers(), false);
            state.summary.send_interim(&line.bytes[..line.len]);
        }
    }
    if SHARED.report.summary.takes_interims() {
        send(&SHARED.report);
    }
}

pub(crate) fn write() {
    let state = &SHARED.report;
    let path = state.path.load(SeqCst);
    if path.is_null() && !state.summary.is_wanted() || state.written.swap(true, SeqCst) {
        return;
    }
    let line = compose(writers(), true);
    let line = &line.bytes[..line.len];
    // SAFETY: `open` leaked this C string.
    let reopen = || unsafe { path.as_ref().map(|path| CStr::from_ptr(path)) }.and_then(open_for_append);
    // A failed write has nobody to be told to: the process is ending, and its output is not ours.
    if let Some(file) = state.file.get() {
        let _ = rustix::io::write(file, line);
    } else if let Some(file) = reopen() {
        let _ = rustix::io::write(&file, line);
        hidden::close(file);
    }
    state.summary.send(line);
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn parsed(writers: [Option<Writer>; 2]) -> Value {
        let line = compose(writers, true);
        serde_json::from_slice(&line.bytes[..line.len]).unwrap()
    }

    #[test]
    fn absent_libraries_read_as_zeros() {
        let zio = json!({"elided_bytes": 0, "filled_bytes": 0, "faults": 0});
        let expected = json!({"pid": std::process::id(), "tcp": {"accelerated": 0, "kernel": 0}, "zio": zio});
        assert_eq!(parsed([None, None]), expected);
    }

    #[test]
    fn a_section_that_overflows_stays_valid_and_leaves_room_for_the_other() {
        extern "C" fn verbose(fields: &mut Fields) {
            fields.text("why", "a \"quoted\"\nline").object("many", |many| {
                (0..1000).for_each(|index| _ = many.number(&format!("key{index}"), index));
            });
        }
        let line = parsed([Some(verbose), Some(verbose)]);
        for section in ["tcp", "zio"] {
            assert_eq!(line[section]["why"], "a \"quoted\"\nline");
            assert_eq!(line[section]["many"]["key20"], 20);
        }
    }
}
