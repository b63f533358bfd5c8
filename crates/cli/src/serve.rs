//! `tasio serve`.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use signal_hook::consts::{SIGINT, SIGTERM};
use tasio_queues::rendezvous;
use tasio_service::{Config, Error, Service};

use crate::arguments::Serve;

/// How long a service that `tasio run` started stays once its last client has gone.
const ON_DEMAND_LINGER: Duration = Duration::from_secs(3);

pub(crate) fn serve(arguments: Serve) -> Result<(), Error> {
    let file = arguments.config.as_deref().map(Config::read).transpose()?.unwrap_or_default();
    let config = Config {
        device: arguments.device.or(file.device),
        ip: if arguments.ip.is_empty() { file.ip } else { arguments.ip },
        gateway: if arguments.gateway.is_empty() { file.gateway } else { arguments.gateway },
        congestion: arguments.congestion.or(file.congestion),
        control_interval: arguments.control_interval.or(file.control_interval),
        cores: arguments.cores.or(file.cores),
        shuffle_groups: arguments.shuffle_groups,
        no_splice: arguments.no_splice || file.no_splice,
        ..file
    };
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false)
        .init();
    let stop = stop_signals()
        .map_err(|error| Error::new("catch signals", error, "check the limit on descriptors"))?;
    let default = || {
        if rustix::process::geteuid().is_root() {
            rendezvous::SYSTEM_SOCKET.into()
        } else {
            rendezvous::user_socket()
        }
    };
    let socket = rendezvous::named_socket().unwrap_or_else(default);
    let device = config.device.as_ref().map_or("no device".into(), ToString::to_string);
    let service = Service::start(config, &socket)?;
    tracing::info!("ready on {}, with {device}", socket.display());
    service.run(stop.as_fd(), arguments.on_demand.then_some(ON_DEMAND_LINGER))
}

/// A socket that becomes readable when the service is asked to stop.
fn stop_signals() -> std::io::Result<UnixStream> {
    // SAFETY: ignoring a signal runs no code. A closed log must not end the service.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
    let (stop, trigger) = UnixStream::pair()?;
    for signal in [SIGTERM, SIGINT] {
        signal_hook::low_level::pipe::register(signal, trigger.try_clone()?)?;
    }
    Ok(stop)
}
