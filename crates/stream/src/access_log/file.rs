//! The log's file, which holds only whole lines however often its disk fills.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use crate::Error;
use crate::privileges::{Access, Privileges};

/// The standard output may be a socket, or another user's pipe, and neither can be opened by name.
pub(crate) fn is_standard_output(path: &Path) -> bool {
    ["-", "/dev/stdout"].iter().any(|name| path.as_os_str() == *name)
}

pub(super) struct LogFile {
    path: PathBuf,
    file: File,
    /// The rest of a line that a failed write has cut.
    owed: Vec<u8>,
}

impl LogFile {
    pub(super) fn open(path: PathBuf, privileges: &Privileges) -> Result<Self, Error> {
        let file = if is_standard_output(&path) {
            io::stdout().as_fd().try_clone_to_owned().map(File::from)
        } else {
            privileges.open(&path, Access::Append)
        };
        match file {
            Ok(file) => Ok(Self { path, file, owed: Vec::new() }),
            Err(cause) => Err(Error::AccessLog { path, cause }),
        }
    }

    pub(super) fn reopen(&mut self, privileges: &Privileges) {
        match Self::open(self.path.clone(), privileges) {
            Ok(new) if self.is_same_file(&new) => {}
            Ok(new) => *self = new,
            Err(error) => tracing::error!("keeping the log that is open: {error}"),
        }
    }

    fn is_same_file(&self, other: &Self) -> bool {
        let identity = |log: &Self| rustix::fs::fstat(&log.file).map(|stat| (stat.st_dev, stat.st_ino));
        identity(self) == identity(other)
    }

    /// Appends these lines. Those that the disk has no room for are lost.
    pub(super) fn write(&mut self, lines: &[u8]) {
        let was_cut = !self.owed.is_empty();
        // A log that has been emptied no longer has the start of that line.
        if was_cut && self.file.metadata().is_ok_and(|metadata| metadata.len() == 0) {
            self.owed.clear();
            return self.write(lines);
        }
        self.owed.extend(lines);
        let text = std::mem::take(&mut self.owed);
        let mut rest = &text[..];
        let Err(error) = write_from(&mut self.file, &mut rest) else { return };
        let is_cut = text[..text.len() - rest.len()].last().map_or(was_cut, |&byte| byte != b'\n');
        let mut unwritten = rest.split_inclusive(|&byte| byte == b'\n');
        if is_cut {
            self.owed = unwritten.next().unwrap_or_default().into();
        }
        if let lost @ 1.. = unwritten.count() {
            tracing::warn!(lost, "cannot write to the access log {}: {error}", self.path.display());
        }
    }
}

/// Like `write_all`, but after an error `rest` is what was not written.
fn write_from(file: &mut File, rest: &mut &[u8]) -> io::Result<()> {
    while !rest.is_empty() {
        match file.write(rest) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(count) => *rest = &rest[count..],
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
