//! `tasio serve`.

use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::geteuid;
use sd_notify::NotifyState;
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook::iterator::Signals;
use tasio_control::discovery::{self, SYSTEM_SOCKET};
use tasio_service::{Config, Directive, Error, Guardian, Remote, Service};
use tasio_watch::metrics;

use crate::arguments::ServeArgs;
use crate::{ignore_broken_pipes, log, reservation, say, spawn, succession};

/// How long a service that `tasio run` started stays once its last client has gone.
const ON_DEMAND_LINGER: Duration = Duration::from_secs(3);

pub(crate) fn serve(arguments: ServeArgs) -> Result<(), Error> {
    let ServeArgs { config: file, flags, check, on_demand } = arguments;
    let config = Config::load(file.as_deref(), flags.clone())?;
    if check {
        config.warnings().iter().for_each(|warning| say(format!("warning: {warning}")));
        let failure =
            |error: io::Error| Error::new("print the settings", error.kind(), "check where the output goes");
        return write!(io::stdout(), "{}", config.effective()).map_err(failure);
    }
    ignore_broken_pipes();
    config.wait_policy().choose();
    let failure =
        |error| Error::new("start the service", error, "check the limits on descriptors and processes");
    // SAFETY: no thread has been started yet.
    let _guardian =
        config.shares_addresses().then(|| unsafe { Guardian::start() }).transpose().map_err(failure)?;
    // These threads start first, so that they do not inherit the fast path's CPU.
    let _log = log::start(config.log_level()).map_err(failure)?;
    let (remote, orders) = Remote::pair()?;
    let usual = || if geteuid().is_root() { SYSTEM_SOCKET.into() } else { discovery::user_socket() };
    let socket = discovery::named_socket().unwrap_or_else(usual);
    if on_demand && reservation::is_reserved(&socket) {
        let action = format!("listen on {}", socket.display());
        return Err(Error::new(action, "it is another service's socket", "leave out --on-demand"));
    }
    let update_reservation = if file.is_some() { reservation::reserve } else { reservation::release };
    let signals = Signals::new([SIGTERM, SIGINT, SIGQUIT, SIGHUP]).map_err(failure)?;
    let remote = Arc::new(remote);
    if on_demand && discovery::system_alias(&socket).is_some() {
        let (socket, remote) = (socket.clone(), remote.clone());
        spawn("tasio-successor", move || succession::step_aside(&socket, &remote)).map_err(failure)?;
    }
    spawn("tasio-signals", move || follow(signals, &remote, file.as_deref(), &flags)).map_err(failure)?;
    if let Some(address) = config.metrics {
        let listener = metrics::bind(address.0)?;
        let socket = socket.clone();
        spawn("tasio-metrics", move || metrics::serve(&listener, socket)).map_err(failure)?;
    }
    let device = config.device.as_ref().map_or("no device".into(), ToString::to_string);
    let warnings = config.warnings();
    let service =
        if on_demand { Service::start_on_demand(config, &socket) } else { Service::start(config, &socket) }?;
    log_warnings(warnings);
    if let Err(error) = update_reservation(&socket) {
        tracing::warn!("cannot update {}: {error}", reservation::marker_of(&socket).display());
    }
    if reservation::is_system_socket(&socket)
        && let Err(error) = succession::announce(&socket)
    {
        tracing::warn!("programs will stay on their users' own services: cannot link the socket: {error}");
    }
    tracing::info!("ready on {}, with {device}", socket.display());
    let _ = sd_notify::notify(&[NotifyState::Ready]);
    service.run(orders, on_demand.then_some(ON_DEMAND_LINGER))
}

fn log_warnings(warnings: Vec<String>) {
    warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
}

/// Turns signals into orders. The file is read here, as that and looking up its users can take long.
fn follow(mut signals: Signals, remote: &Remote, file: Option<&Path>, flags: &Config) {
    let mut is_draining = false;
    for signal in &mut signals {
        match signal {
            // A pipe has been read to its end already, and would now parse as a file with no rules.
            SIGHUP if file.is_none_or(|file| file.exists() && !file.is_file()) => {
                tracing::warn!("there is nothing to reload: --config names no regular file")
            }
            SIGHUP => match Config::load(file, flags.clone()) {
                Ok(config) => {
                    log_warnings(config.warnings());
                    remote.send(Directive::Reload(Box::new(config)));
                }
                Err(error) => tracing::error!("keeping the settings as they were: {error}"),
            },
            SIGTERM if !is_draining => {
                is_draining = true;
                let _ = sd_notify::notify(&[NotifyState::Stopping]);
                remote.send(Directive::Drain);
            }
            _ => remote.send(Directive::Stop),
        }
    }
}
