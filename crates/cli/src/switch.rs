//! `tasio off`, `tasio on`, and `tasio compare`, which alternates them.

use std::path::PathBuf;
use std::time::Duration;

use rustix::io::Errno;
use tasio_control::discovery::{self, SYSTEM_SOCKET};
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
    let service = Observer::at(&candidates())?;
    let action =
        format!("switch the service at {} {}", service.path.display(), if is_on { "on" } else { "off" });
    let failure = |cause, remedy| Error::new(&action, cause, remedy);
    let lost = |error| match error {
        Errno::TIMEDOUT => failure("it does not answer", "check that it is not paused"),
        _ => failure("it is of another release, or is stopping", "restart it from this installation"),
    };
    if service.order(Request::Switch(is_on)).map_err(lost)? != Reply::Done {
        return Err(failure("it refused", "its log may say why"));
    }
    if is_on && service.totals()?["switched_off"] == true {
        return Err(failure("it has been switched off for every user", "ask root to run `tasio on`"));
    }
    Ok(())
}

pub(crate) fn compare(seconds: u64, json: bool) -> Result<(), Error> {
    // Ctrl-Z ends it, since it would otherwise hold the switch for as long as it was stopped.
    let _ = signal_hook::flag::register_conditional_shutdown(
        signal_hook::consts::SIGTSTP,
        1,
        std::sync::Arc::new(true.into()),
    );
    tasio_watch::compare::run(&Observer::at(&candidates())?, Duration::from_secs(seconds), json)
}
