//! `tasio stream`.

use std::error::Error;
use std::time::Duration;

use sd_notify::NotifyState;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tasio_stream::{Config, Identity, Limits, Privileges, Remote, Server};
use tracing::Level;

use crate::arguments::StreamArgs;
use crate::{log, spawn};

pub(crate) fn stream(arguments: StreamArgs) -> Result<(), Box<dyn Error>> {
    let StreamArgs { root, listen, cert, key, cors, cache_control, access_log, user, drain, check } =
        arguments;
    let identity = cert.zip(key).map(|(chain, key)| Identity { chain, key });
    crate::ignore_broken_pipes();
    // SAFETY: ignoring a signal runs no code. A log that reaches `ulimit -f` then fails as on a full disk.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
    // Each response holds its file open.
    tasio_service::raise_descriptor_limit();
    let config =
        Config { root, listen, identity, cors, cache_control, access_log, limits: Limits::default() };
    // SAFETY: no thread has been started yet.
    let privileges = user.map(|name| unsafe { Privileges::of_user(&name, &config) }).transpose()?;
    let privileges = privileges.unwrap_or_default();
    let _log = log::start(Level::INFO)?;
    if check {
        return Ok(Server::check(&config, privileges)?);
    }
    let reloads = Signals::new([SIGHUP])?;
    let server = Server::start(&config, privileges)?;

    // A reload that waits for a disk must not hold up a stop, so each has a thread.
    let stops = Signals::new([SIGTERM, SIGINT])?;
    let remote = server.remote();
    spawn("tasio-stop", move || follow_stops(stops, &remote, drain.0))?;
    let remote = server.remote();
    spawn("tasio-reload", move || follow_reloads(reloads, &remote))?;
    let scheme = if config.identity.is_some() { "https" } else { "http" };
    let threads = server.threads();
    tracing::info!(threads, "serving {} at {scheme}://{}/", config.root.display(), server.address());
    let _ = sd_notify::notify(&[NotifyState::Ready]);
    match server.wait()? {
        0 => tracing::info!("stopped"),
        cut_short => tracing::warn!(cut_short, "stopped before all responses had finished"),
    }
    Ok(())
}

fn follow_reloads(mut signals: Signals, remote: &Remote) {
    for _ in &mut signals {
        match remote.reload() {
            Ok(()) => tracing::info!("reloaded"),
            Err(error) => tracing::error!("keeping the old certificate: {error}"),
        }
    }
}

fn follow_stops(mut signals: Signals, remote: &Remote, drain: Duration) {
    for (earlier, signal) in signals.forever().enumerate() {
        let within = if signal == SIGTERM && earlier == 0 { drain } else { Duration::ZERO };
        tracing::info!("stopping within {within:?}");
        let _ = sd_notify::notify(&[NotifyState::Stopping]);
        remote.stop(within);
    }
}
