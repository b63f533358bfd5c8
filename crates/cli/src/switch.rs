//! `tasio off` and `tasio on`.

use std::os::fd::AsFd;
use std::path::PathBuf;

use rustix::io::Errno;
use tasio_control::discovery::{self, SYSTEM_SOCKET};
use tasio_control::{self as control, ReplyTimeout};
use tasio_queues::ABI_VERSION;
use tasio_queues::control::{Reply, Request};
use tasio_service::Error;
use tasio_watch::Observer;

/// The system's service comes last unless it is known to be for this network namespace, since a user's own may be.
fn candidates() -> Vec<PathBuf> {
    if discovery::named_socket().is_some() {
        return discovery::candidates();
    }
    let own = discovery::user_socket();
    discovery::system_alias(&own).into_iter().chain([own, SYSTEM_SOCKET.into()]).collect()
}

/// Has the service give this user's connections back to the kernel, or take them over again.
pub(crate) fn switch(is_on: bool) -> Result<(), Error> {
    let path = Observer::at(&candidates())?.path;
    let action = format!("switch the service at {} {}", path.display(), if is_on { "on" } else { "off" });
    let failure = |cause, remedy| Error::new(&action, cause, remedy);
    let lost = |error| match error {
        Errno::TIMEDOUT => failure("it does not answer", "check that it is not paused"),
        _ => failure("it is of another release, or is stopping", "restart it from this installation"),
    };
    let socket = discovery::connect(&path).map_err(lost)?;
    let ask = |request| {
        control::send(socket.as_fd(), &request, &[])?;
        control::await_reply(socket.as_fd(), ReplyTimeout::Long).map(|(reply, _)| reply)
    };
    control::send(socket.as_fd(), &Request::Hello(ABI_VERSION), &[]).map_err(lost)?;
    if ask(Request::Switch(is_on)).map_err(lost)? != Reply::Done {
        return Err(failure("it refused", "its log may say why"));
    }
    if is_on && Observer::at(&[path])?.totals()?["switched_off"] == true {
        return Err(failure("it has been switched off for every user", "ask root to run `tasio on`"));
    }
    Ok(())
}
