//! The service's first thread, which does the control work, and with one core carries the flows too: its start and its end.

mod clients;
mod cores;
mod directives;
mod embedded;
mod network;
mod pairing;
mod pass;
mod requests;
mod splicing;
mod stat;
mod syn_rules;
mod takeovers;
mod traffic;

use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use rustix::process::{Resource, getrlimit, setrlimit};
use tasio_dataplane::Meter;
use tasio_fastpath::FrameQueue;
use tasio_nic::{Device, Link, Xdp, XdpAttachment};
use tasio_queues::stats::Moved;
use tasio_queues::{ClientId, Context};
use tasio_slowpath::{LOOPBACK_MTU, SlowPath};
use tasio_wire::ETHERNET_HEADER_LEN;

use self::cores::{Layout, most_shards};
use self::directives::Drain;
pub use self::directives::{Directive, Directives, Remote};
pub use self::embedded::Embedded;
use self::splicing::SwitchedOff;
pub(crate) use self::traffic::ClientStats;
use crate::blobs::Blobs;
use crate::capture::Captures;
use crate::client::Client;
use crate::containers::Containers;
use crate::control_listener::{ControlListener, SocketLock};
use crate::event_source::EventSource;
use crate::machine::Machine;
use crate::netlink::{FirewallWatch, Ipsec, KernelSockets, Netlink};
use crate::routed::Routed;
use crate::splices::Splices;
use crate::takeover::{Obstacle, Takeovers};
use crate::threads::Threads;
use crate::users::Users;
use crate::worker::{Worker, WorkerIo};
use crate::{Config, DeviceName, Error};

/// Frames of the loopback's size, in a burst that stays in cache.
const LOOPBACK_BURST: usize = 32;

/// A service that is ready for clients.
pub struct Service {
    config: Config,
    paths: SlowPath<Machine>,
    /// They are missing with one core. They end before the device whose queues they have.
    threads: Option<Threads>,
    layout: Layout,
    /// With worker threads, only what is left of the device once they have its queues.
    device: Option<Box<dyn Device>>,
    io: WorkerIo,
    /// The device's [carrier](Device::carrier), as the slow path last heard of it.
    carrier: Option<u64>,
    loopback: FrameQueue,
    control_listener: ControlListener,
    /// Closed to make room for turning a process away when descriptors have run out.
    spare_descriptor: Option<OwnedFd>,
    clients: HashMap<ClientId, Client>,
    /// The clients whose queues are being polled.
    polled: Vec<ClientId>,
    last_client: ClientId,
    evictions: u64,
    users: Users,
    /// How long the service may go unused before it stops, and when it was last used.
    linger: Option<Duration>,
    used_at: Instant,
    /// When the counters were last checked, until they have given their warning.
    reviewed: Option<Instant>,
    /// The fallbacks that clients who have gone had counted.
    past_fallbacks: [u64; Context::FALLBACKS.len()],
    /// What all clients had moved when their tables were last read.
    moved: Moved,
    captures: Captures,
    splices: Splices,
    blobs: Blobs,
    /// It is missing if the service cannot pair such connections.
    routed: Option<Routed>,
    /// It is missing unless the service shares the kernel's addresses, and may repair sockets.
    takeovers: Option<Takeovers>,
    /// Whether the service is giving those back for good.
    is_thawing_all: bool,
    /// It is missing if nothing depends on the firewall, or the kernel has no nftables.
    firewall: Option<FirewallWatch>,
    /// When the XDP program was last given the rules, if there are any.
    syn_rules_at: Option<Instant>,
    containers: Containers,
    kernel_sockets: Option<KernelSockets>,
    switched_off: SwitchedOff,
    directives: Option<Directives>,
    drain: Option<Drain>,
    stopping: bool,
}

fn setup_failure(error: impl std::fmt::Display) -> Error {
    Error::new("start the service", error, "check the limits on descriptors and memory")
}

type OpenedDevice = Result<Option<Box<dyn Device>>, Error>;

/// `threads` is the number of fast-path threads, each of which would like a queue.
fn open_device(config: &Config, threads: usize) -> OpenedDevice {
    let shards = most_shards(threads).try_into().unwrap_or(1);
    let device: Box<dyn Device> = match &config.device {
        None => return Ok(None),
        Some(DeviceName::Xdp(interface)) => {
            Box::new(Xdp::open_to_split(interface, config.xdp_mode(), shards)?)
        }
        #[cfg(feature = "dpdk")]
        Some(DeviceName::Dpdk(device)) => Box::new(tasio_nic::Dpdk::open(device, threads)?),
        #[cfg(not(feature = "dpdk"))]
        Some(DeviceName::Dpdk(_)) => {
            return Err(Error::new("use DPDK", "this build has none", "build with `--features dpdk`"));
        }
        Some(DeviceName::Link(path)) => Box::new(Link::open(path)?),
    };
    match device.attachment() {
        Some(XdpAttachment { mode, reason, remedy: Some(remedy) }) => tracing::warn!(
            "XDP is in the {mode} mode, which slows the host's own traffic, as {reason} ({remedy})"
        ),
        Some(XdpAttachment { mode, reason, remedy: None }) => {
            tracing::info!("XDP is in the {mode} mode, as {reason}")
        }
        None => {}
    }
    Ok(Some(device))
}

/// Lets this process have as many descriptors as it may.
pub fn raise_descriptor_limit() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    let _ = setrlimit(Resource::Nofile, limit);
}

impl Service {
    /// Opens the device, and then the control socket at `socket`.
    pub fn start(config: Config, socket: &Path) -> Result<Self, Error> {
        Self::start_with(config, socket, open_device)
    }

    /// Likewise, with whatever device `open` gives for the settings and the number of threads.
    pub fn start_with(
        config: Config,
        socket: &Path,
        open: impl FnOnce(&Config, usize) -> OpenedDevice,
    ) -> Result<Self, Error> {
        config.check(|_| None)?;
        Self::start_locked(config, SocketLock::take(socket)?, open)
    }

    /// Likewise, for a service that will be [run](Self::run) only for as long as it is used.
    pub fn start_on_demand(config: Config, socket: &Path) -> Result<Self, Error> {
        config.check(|_| None)?;
        let socket_lock = SocketLock::take(socket)?;
        socket_lock.offer_leases()?;
        Self::start_locked(config, socket_lock, open_device)
    }

    fn start_locked(
        config: Config,
        socket_lock: SocketLock,
        open: impl FnOnce(&Config, usize) -> OpenedDevice,
    ) -> Result<Self, Error> {
        // Every client costs a few descriptors.
        raise_descriptor_limit();
        let mut layout = Layout::new(&config)?;
        let mut device = open(&config, layout.threads)?;
        if let Some(device) = &mut device {
            config.ip.iter().try_for_each(|owned| device.own(owned.0.addr().into()))?;
        }
        let scaling = layout.fit(&config, device.as_deref())?;
        let meter = scaling.as_ref().filter(|scaling| scaling.queues == 0).map(|_| Meter::default());
        let mut secret = [0; 16];
        rustix::rand::getrandom(&mut secret, rustix::rand::GetRandomFlags::empty()).map_err(setup_failure)?;
        let settings = config.for_slow_path(device.as_deref(), scaling, secret);
        let ipsec = device.as_ref().and_then(|_| Ipsec::open().ok());
        let machine = Machine::new(Netlink::open().map_err(setup_failure)?, ipsec);
        let now = Instant::now();
        let captures = Captures::default();
        let io = WorkerIo::new(captures.tap(), now, meter).map_err(setup_failure)?;
        let control_listener = ControlListener::open(socket_lock)?;
        let mut service = Self {
            config,
            paths: SlowPath::new(settings, machine),
            threads: None,
            layout,
            device,
            carrier: None,
            loopback: FrameQueue::new(LOOPBACK_BURST, ETHERNET_HEADER_LEN + usize::from(LOOPBACK_MTU)),
            containers: Containers::new(control_listener.namespace),
            control_listener,
            spare_descriptor: io.epoll.try_clone().ok(),
            io,
            clients: HashMap::default(),
            polled: Vec::new(),
            last_client: ClientId::MIN,
            evictions: 0,
            users: Users::default(),
            linger: None,
            used_at: now,
            reviewed: Some(now),
            past_fallbacks: Default::default(),
            moved: Moved::default(),
            captures,
            splices: Splices::default(),
            blobs: Blobs::default(),
            routed: None,
            takeovers: None,
            is_thawing_all: false,
            firewall: None,
            syn_rules_at: None,
            kernel_sockets: KernelSockets::open().ok(),
            switched_off: SwitchedOff::default(),
            directives: None,
            drain: None,
            stopping: false,
        };
        if let Some(ipsec) = &service.paths.env.host.ipsec {
            service.io.watch(ipsec, EventSource::Firewall).map_err(setup_failure)?;
        }
        if let Err(error) = service.open_takeovers() {
            tracing::warn!("{}: {error}", Obstacle::NoPrivilege.advice().unwrap_or_default());
        }
        service.publish_terms();
        let control_socket = &service.control_listener.socket;
        service.io.watch(control_socket, EventSource::ControlListener).map_err(setup_failure)?;
        service.io.watch(&service.paths.env.host.netlink, EventSource::Netlink).map_err(setup_failure)?;
        service.carrier = service.read_carrier();
        service.start_threads().map_err(setup_failure)?;
        service.follow_allotment();
        service.update_syn_rules();
        service.paths.env.announce_addresses();
        Ok(service)
    }

    /// Serves until it is told to stop or, if `linger` is given, until it has been unused that long.
    /// The kernel's connections then go back to it, and the peers of the others are sent resets.
    pub fn run(mut self, directives: Directives, linger: Option<Duration>) -> Result<(), Error> {
        self.io.watch_edges(&directives.bell, EventSource::Directives).map_err(setup_failure)?;
        self.directives = Some(directives);
        self.linger = linger;
        // A service on demand is for one user's programs, and may be under their seccomp filter.
        if linger.is_none()
            && !self.config.no_splice
            && rustix::process::geteuid().is_root()
            && let Err(error) = self.open_routed()
        {
            tracing::warn!(
                "connections between network namespaces, or through NAT, stay with the kernel: {error} \
                (pairing their ends needs CAP_BPF and CAP_NET_ADMIN)"
            );
        }
        self.run_until_stopped();
        self.thaw_all();
        self.reset_all();
        if self.threads.as_ref().is_some_and(|threads| threads.has_failed) {
            return Err(Error::new("go on", "a fast-path thread has panicked", "report the message above"));
        }
        Ok(())
    }
}
