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

/// Stops the calling service once root's answers at `alias`.
pub(crate) fn step_aside(alias: &Path, remote: &Remote) {
    let is_answered = || {
        let socket = discovery::connect(alias);
        socket.and_then(|socket| Credentials::of(socket.as_fd())).is_ok_and(|service| service.user == 0)
    };
    while !is_answered() {
        std::thread::sleep(CHECK_GAP);
    }
    remote.send(Directive::Stop);
}
