//! What can go wrong, and what to do about it.

use std::path::PathBuf;

use rustix::io::Errno;

/// Why the log could not be made, digested or recovered. None of these changes what the log holds.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// Another program persists in the directory.
    #[error("cannot use {0}: another program is persisting there (stop it, or choose another directory)")]
    InUse(PathBuf),
    /// The file system does not promise room for overwriting what has been allocated.
    #[error("cannot keep a log in {0}, so appends stay plain: it needs ext4, XFS or tmpfs")]
    FileSystem(PathBuf),
    /// Another release wrote the log.
    #[error("cannot read {0}: its format is version {1} (recover it with the tasio that wrote it)")]
    Version(PathBuf, u32),
    /// A part of the log that had been synced fails its check.
    #[error(
        "cannot read {0}: {1} is corrupt (nothing was changed: restore the log from a copy, or move it away \
         to give up the appends in it)"
    )]
    Corrupt(PathBuf, String),
    /// A file is not the one that the log's records continue.
    #[error(
        "cannot restore {0}: it has been removed or changed since it was logged (nothing was changed: put it \
         back, or move .tasio-log away to give up the appends in it)"
    )]
    Changed(PathBuf),
    /// A system call failed, in this action on this path.
    #[error("cannot {0} {1}: {2} ({remedy})", remedy = remedy(*.2))]
    System(&'static str, PathBuf, Errno),
}

fn remedy(cause: Errno) -> &'static str {
    match cause {
        Errno::NOSPC | Errno::DQUOT => "free some space there, and try again",
        Errno::FBIG => "raise the limit on file size, and try again",
        Errno::NOENT | Errno::NOTDIR => "name a directory that exists",
        Errno::ACCESS | Errno::PERM | Errno::ROFS => "run as a user who can write there",
        _ => "check the disk, and try again",
    }
}

/// What a program's call fails with.
impl From<Error> for Errno {
    fn from(error: Error) -> Self {
        match error {
            Error::System(_, _, cause @ (Errno::NOSPC | Errno::DQUOT)) => cause,
            _ => Errno::IO,
        }
    }
}
