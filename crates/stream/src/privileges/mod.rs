//! Giving up root, for `--user`.
//!
//! The process changes its user first, and keeps two capabilities until it listens. So its sockets are that user's, and
//! the service never takes it for root.

mod links;
mod opener;

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{geteuid, getuid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use self::opener::Opener;
use crate::{Config, Error, access_log};

/// For a port under 1024, and for a ring whose registered buffers do not count against `ulimit -l`.
const KEPT_TO_START: CapabilitySet = CapabilitySet::NET_BIND_SERVICE.union(CapabilitySet::IPC_LOCK);

/// The mode of a new log, which holds clients' addresses.
const LOG_MODE: Mode = Mode::from_raw_mode(0o640);

/// What is done with a file that the operator has named.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Append,
}

impl Access {
    fn flags(self) -> OFlags {
        let own = match self {
            Self::Read => OFlags::RDONLY,
            Self::Append => OFlags::WRONLY | OFlags::APPEND | OFlags::CREATE,
        };
        own | OFlags::NOCTTY | OFlags::CLOEXEC
    }
}

/// Whom the server runs as, and its means to open the operator's files. The default changes nothing.
#[derive(Default)]
pub struct Privileges {
    account: Option<Account>,
    opener: Option<Opener>,
}

struct Account {
    name: String,
    user: libc::uid_t,
    group: libc::gid_t,
    /// The name under which its further groups are listed.
    login: Option<CString>,
}

impl Account {
    /// A number needs no entry in the user database, and is then its own group.
    fn find(name: &str) -> Option<Self> {
        let number = name.parse().ok().filter(|&number| number != libc::uid_t::MAX);
        let entry = number.map_or_else(|| uzers::get_user_by_name(name), uzers::get_user_by_uid);
        let (user, group) =
            entry.as_ref().map(|it| (it.uid(), it.primary_group_id())).or(number.zip(number))?;
        let login = entry.and_then(|entry| CString::new(entry.name().as_bytes()).ok());
        Some(Self { name: name.into(), user, group, login })
    }

    /// libc makes each change in all threads. Only this one keeps any capability.
    fn assume(&self) -> io::Result<()> {
        let kept = thread::capabilities(None)?.permitted & KEPT_TO_START;
        thread::set_keep_capabilities(true)?;
        // SAFETY: the name ends in a zero, an empty list of groups is not read, and the rest take only numbers.
        let has_changed = unsafe {
            let groups = match &self.login {
                Some(login) => libc::initgroups(login.as_ptr(), self.group),
                None => libc::setgroups(0, std::ptr::null()),
            };
            groups == 0 && libc::setgid(self.group) == 0 && libc::setuid(self.user) == 0
        };
        if has_changed { keep_only(kept) } else { Err(io::Error::last_os_error()) }
    }

    fn failure(&self, cause: io::Error) -> Error {
        Error::User { name: self.name.clone(), cause }
    }
}

impl Privileges {
    /// Prepares to run as the user of this name or number.
    ///
    /// # Safety
    /// The process has no other thread, since this may fork.
    pub unsafe fn of_user(name: &str, config: &Config) -> Result<Self, Error> {
        let account = Account::find(name).ok_or_else(|| Error::UnknownUser(name.into()))?;
        if [getuid(), geteuid()].iter().all(|user| user.as_raw() == account.user) {
            return Ok(Self::default());
        }
        let identity = config.identity.iter().flat_map(|identity| [&identity.chain, &identity.key]);
        let files = identity.map(|path| (path.clone(), Access::Read));
        let log = config.access_log.clone().filter(|path| !access_log::is_standard_output(path));
        let files = Vec::from_iter(files.chain(log.map(|path| (path, Access::Append))));
        // SAFETY: by the caller's promise.
        let opener = (!files.is_empty()).then(|| unsafe { Opener::start(files) });
        let opener = opener.transpose().map_err(|cause| account.failure(cause))?;
        Ok(Self { account: Some(account), opener })
    }

    /// Changes the process's user. This thread, and those that it starts, must each [finish](Self::finish) the change.
    pub(crate) fn change_user(&self) -> Result<(), Error> {
        self.account
            .as_ref()
            .map_or(Ok(()), |account| account.assume().map_err(|cause| account.failure(cause)))
    }

    /// Gives up this thread's last capabilities.
    pub(crate) fn finish(&self) -> Result<(), Error> {
        let Some(account) = &self.account else { return Ok(()) };
        keep_only(CapabilitySet::empty()).map_err(|cause| account.failure(cause))
    }

    /// Opens the certificate, the key or the log, even if only root may.
    pub(crate) fn open(&self, path: &Path, access: Access) -> io::Result<File> {
        match (rustix::fs::open(path, access.flags(), LOG_MODE), &self.opener) {
            (Err(Errno::ACCESS), Some(opener)) => opener.open(path, access),
            (opened, _) => Ok(opened?.into()),
        }
    }
}

fn keep_only(kept: CapabilitySet) -> io::Result<()> {
    let sets = CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() };
    Ok(thread::set_capabilities(None, sets)?)
}
