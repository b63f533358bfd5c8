//! How programs move from a service that was started on demand to the system's, when that starts later.
//!
//! The system's service gives its socket a [second name](discovery::system_alias), which such programs try first. The
//! on-demand service stops once that name answers. It carries no connection, so none notices.

use std::os::fd::AsFd;
use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use tasio_control::discovery::{self, Credentials};
use tasio_service::{Directive, Remote};

/// How often an on-demand service looks for the system's.
const CHECK_GAP: Duration = Duration::from_millis(500);

/// Gives the calling service's socket, which is the system's, its second name, in place of an earlier service's.
pub(crate) fn announce(socket: &Path) -> io::Result<()> {
    let Some(alias) = discovery::system_alias(&discovery::user_socket()) else { return Ok(()) };
    for entry in fs::read_dir(alias.with_file_name(""))? {
        let path = entry?.path();
        if discovery::is_system_alias(&path) {
            fs::remove_file(path)?;
        }
    }
    // A hard link stays with this socket. A symbolic one would lead to the next service, of any namespace or release.
    fs::hard_link(socket, alias)
}

/// Whether this is a user's own socket, and root's service is there for its programs. It does not wait for that service.
pub(crate) fn is_superseded(socket: &Path) -> bool {
    let service = discovery::system_alias(socket).and_then(|alias| discovery::connect(&alias).ok());
    service.is_some_and(|service| Credentials::of(service.as_fd()).is_ok_and(|peer| peer.user == 0))
}

/// Stops the calling service, which is at this socket, once it is superseded.
pub(crate) fn step_aside(socket: &Path, remote: &Remote) {
    while !is_superseded(socket) {
        std::thread::sleep(CHECK_GAP);
    }
    remote.send(Directive::Stop);
}
