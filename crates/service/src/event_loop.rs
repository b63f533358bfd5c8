//! The service's first thread: start up, poll while there is work, sleep when there is none, and stop.

mod cores;
mod network;
mod orders;
mod source;
mod turn;

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use rustix::event::{Timespec, epoll};
use rustix::process::{Resource, getrlimit, setrlimit};
use tasio_fastpath::FrameQueue;
use tasio_nic::{Claim, Device, Link, Xdp};
use tasio_queues::{ClientId, Context};
use tasio_slowpath::{LOOPBACK_MTU, SlowPath};
use tasio_spin::{Spin, Spinner};
use tasio_wire::ETHERNET_HEADER_LEN;

use self::cores::Layout;
use self::orders::{DRAIN_LOOK, Drain};
pub use self::orders::{Order, Orders, Remote};
pub(crate) use self::source::Source;
use self::turn::LOOPBACK_BURST;
use crate::capture::{Captures, Tap};
use crate::clients::Client;
use crate::doorway::{Doorway, Lease};
use crate::machine::Machine;
use crate::netlink::Netlink;
use crate::steward::Steward;
use crate::threads::Threads;
use crate::{Config, DeviceName, Error, cpus};

/// How often a thread that does not sleep looks at its descriptors: when busy, and when spinning.
const BUSY_LOOK: Duration = Duration::from_micros(100);
const IDLE_LOOK: Duration = Duration::from_micros(15);

/// How often the counters are checked for something to warn of.
const REVIEW: Duration = Duration::from_secs(1);

/// A service that is ready for clients.
pub struct Service {
    pub(crate) config: Config,
    pub(crate) paths: SlowPath<Machine>,
    /// They end before the device whose queues they have.
    pub(crate) threads: Option<Threads>,
    steward: Option<Steward>,
    pub(crate) device: Option<Box<dyn Device>>,
    /// The device's [carrier](Device::carrier), as the slow path last heard of it.
    carrier: Option<u64>,
    loopback: FrameQueue,
    pub(crate) doorway: Doorway,
    pub(crate) epoll: OwnedFd,
    /// Closed to make room for turning a process away when descriptors have run out.
    pub(crate) spare_descriptor: Option<OwnedFd>,
    pub(crate) clients: HashMap<ClientId, Client>,
    /// The clients whose queues are being polled.
    pub(crate) hot: Vec<ClientId>,
    pub(crate) last_client: ClientId,
    pub(crate) evictions: u64,
    pub(crate) users: crate::users::Users,
    started: Instant,
    pub(crate) now: Instant,
    looked: Instant,
    /// When the counters were last checked, until they have given their warning.
    reviewed: Option<Instant>,
    /// How many turns have sent anything.
    sends: usize,
    /// The fallbacks that clients who have gone had counted.
    pub(crate) past_fallbacks: [u64; Context::FALLBACKS.len()],
    pub(crate) captures: Captures,
    pub(crate) tap: Tap,
    orders: Option<Orders>,
    pub(crate) drain: Option<Drain>,
    stopping: bool,
}

fn setup_failure(error: impl std::fmt::Display) -> Error {
    Error::new("start the service", error, "check the limits on descriptors and memory")
}

/// `threads` is the number of fast-path threads, each of which would like a queue.
#[cfg_attr(not(feature = "dpdk"), expect(unused_variables))]
fn open_device(config: &Config, threads: usize) -> Result<Option<Box<dyn Device>>, Error> {
    let mut device: Box<dyn Device> = match &config.device {
        None => return Ok(None),
        Some(DeviceName::Xdp(interface)) => Box::new(Xdp::open(interface)?),
        #[cfg(feature = "dpdk")]
        Some(DeviceName::Dpdk(device)) => Box::new(tasio_nic::Dpdk::open(device, threads)?),
        #[cfg(not(feature = "dpdk"))]
        Some(DeviceName::Dpdk(_)) => {
            return Err(Error::new("use DPDK", "this build has none", "build with `--features dpdk`"));
        }
        Some(DeviceName::Link(path)) => Box::new(Link::open(path)?),
    };
    config.ip.iter().try_for_each(|owned| device.claim(Claim::Address(owned.0.ip.into())))?;
    Ok(Some(device))
}

/// Every client costs a few descriptors. Says how many the service may have.
fn raise_descriptor_limit() -> usize {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    let _ = setrlimit(Resource::Nofile, limit);
    getrlimit(Resource::Nofile).current.and_then(|most| most.try_into().ok()).unwrap_or(usize::MAX)
}

impl Service {
    /// Opens the device, and then the control socket at `socket`.
    pub fn start(config: Config, socket: &Path) -> Result<Self, Error> {
        config.check()?;
        let (descriptors, lease) = (raise_descriptor_limit(), Lease::take(socket)?);
        let Layout { cpus, scaling, steward } = Layout::new(&config)?;
        let device = open_device(&config, cpus.len())?;
        let mut secret = [0; 16];
        rustix::rand::getrandom(&mut secret, rustix::rand::GetRandomFlags::empty()).map_err(setup_failure)?;
        let settings = config.for_slow_path(device.as_deref(), scaling, secret)?;
        let interface =
            device.as_ref().and_then(|device| device.interface()).filter(|_| config.ip.is_empty());
        let machine = Machine::new(Netlink::open().map_err(setup_failure)?, interface, descriptors);
        let (epoll, now) =
            (epoll::create(epoll::CreateFlags::CLOEXEC).map_err(setup_failure)?, Instant::now());
        let captures = Captures::default();
        let mut service = Self {
            config,
            paths: SlowPath::new(settings, machine),
            threads: None,
            steward,
            device,
            carrier: None,
            loopback: FrameQueue::new(LOOPBACK_BURST, ETHERNET_HEADER_LEN + usize::from(LOOPBACK_MTU)),
            doorway: Doorway::open(lease)?,
            spare_descriptor: epoll.try_clone().ok(),
            epoll,
            clients: HashMap::default(),
            hot: Vec::new(),
            last_client: ClientId::MIN,
            evictions: 0,
            users: Default::default(),
            started: now,
            now,
            looked: now,
            reviewed: Some(now),
            sends: 0,
            past_fallbacks: Default::default(),
            tap: captures.tap(),
            captures,
            orders: None,
            drain: None,
            stopping: false,
        };
        service.watch(service.doorway.as_fd(), Source::Doorway)?;
        service.watch(service.paths.host.netlink.as_fd(), Source::Netlink)?;
        for fd in service.device.iter().flat_map(|device| device.descriptors()) {
            service.watch(fd, Source::Device)?;
        }
        service.start_threads(&cpus).map_err(setup_failure)?;
        service.follow_allotment();
        service.share_host_addresses()?;
        service.carrier = service.read_carrier();
        service.paths.announce_addresses();
        Ok(service)
    }

    fn start_threads(&mut self, cpus: &[usize]) -> std::io::Result<()> {
        let Some((&first, others)) = cpus.split_first() else { return Ok(()) };
        if let Some(device) = self.device.as_deref_mut().filter(|_| !others.is_empty()) {
            let threads = self.threads.insert(Threads::start(
                others,
                &self.paths,
                device,
                &self.captures,
                self.started,
            )?);
            let edges = epoll::EventFlags::IN | epoll::EventFlags::ET;
            epoll::add(&self.epoll, threads.alarm(), Source::Threads.into(), edges)?;
        }
        Ok(cpus::confine(None, &[first])?)
    }

    fn watch(&self, fd: BorrowedFd<'_>, source: Source) -> Result<(), Error> {
        epoll::add(&self.epoll, fd, source.into(), epoll::EventFlags::IN).map_err(setup_failure)
    }

    /// Serves until it is told to stop or, if `linger` is given, until it has been unused that long.
    /// Peers are then sent resets.
    pub fn run(mut self, orders: Orders, linger: Option<Duration>) -> Result<(), Error> {
        let edges = epoll::EventFlags::IN | epoll::EventFlags::ET;
        epoll::add(&self.epoll, &orders.bell, Source::Orders.into(), edges).map_err(setup_failure)?;
        self.orders = Some(orders);
        let (mut spinner, mut wait, mut used_at) = (Spinner::default(), None::<Spin>, self.now);
        while !self.stopping {
            if self.turn() {
                wait.take().into_iter().for_each(|spin| spinner.finish(spin, self.now));
                let now = Instant::now();
                self.paths.handle_work(now - self.now);
                self.advance_clock(now);
                self.look_if_due(BUSY_LOOK);
                if std::mem::take(&mut self.paths.host.waiters.roused) {
                    spinner.expect_company();
                }
                continue;
            }
            let spin = wait.get_or_insert(Spin::new(self.now));
            if spinner.turn(spin, None) {
                if spinner.yielded_in_vain(spin) && self.lend_cpu() {
                    spinner.finish(*spin, spin.now);
                    spinner.expect_company();
                    *spin = Spin::new(Instant::now());
                }
                if spinner.has_company() {
                    self.paths.host.waiters.unserved = 0;
                }
                self.advance_clock(spin.now);
                self.look_if_due(IDLE_LOOK);
                continue;
            }
            let unused = self.clients.is_empty() && self.paths.inventory().sockets == 0;
            let left = linger.filter(|_| unused).map(|linger| linger.saturating_sub(self.now - used_at));
            self.sleep(left);
            spin.now = self.now;
            used_at = if unused && self.clients.is_empty() { used_at } else { self.now };
            self.stopping |= left == Some(Duration::ZERO) && self.clients.is_empty();
        }
        self.say_farewell();
        if self.threads.as_ref().is_some_and(Threads::has_failed) {
            return Err(Error::new("go on", "a fast-path thread has panicked", "report the message above"));
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn advance_clock(&mut self, now: Instant) {
        self.now = now;
        self.paths.handle_time(self.protocol_time());
    }

    #[inline]
    fn protocol_time(&self) -> tasio_fastpath::Instant {
        tasio_fastpath::Instant::default() + (self.now - self.started)
    }

    #[inline]
    pub(crate) fn look_if_due(&mut self, gap: Duration) {
        if self.now - self.looked >= gap {
            let mut events = [MaybeUninit::uninit(); 64];
            let ready = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default()));
            self.handle_events(ready.map_or(&[], |(ready, _)| ready));
        }
    }

    /// Lets go for the clients that have died, which the one `asking` may know of already.
    pub(crate) fn bury_the_dead(&mut self, asking: ClientId) {
        let mut events = [MaybeUninit::uninit(); 64];
        let ready = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default()));
        for event in ready.iter().flat_map(|(ready, _)| ready.iter()) {
            let hung_up = { event.flags }.contains(epoll::EventFlags::HUP);
            match Source::from(event.data) {
                Source::Control(client) if hung_up && client != asking => self.bury(client),
                // An edge is not reported twice.
                Source::Wake(client) => self.heat(client),
                Source::Orders => self.take_orders(),
                _ => {}
            }
        }
    }

    pub(crate) fn sleep(&mut self, at_most: Option<Duration>) {
        let due = self.paths.poll_deadline().map(|deadline| deadline - self.protocol_time());
        let review = self.reviewed.and(self.device.as_ref()).map(|_| REVIEW);
        let waits = [due, at_most, review, self.drain.map(|_| DRAIN_LOOK), self.captures.longest_sleep()];
        let timeout = waits.into_iter().flatten().min().and_then(|time| Timespec::try_from(time).ok());
        let mut events = [MaybeUninit::uninit(); 64];
        let mut ready: &[epoll::Event] = &[];
        let threads_rest = self.threads.as_ref().is_none_or(|threads| threads.announce_sleep(&self.paths));
        if threads_rest
            && self.announce_sleep()
            && self.device.as_mut().is_none_or(|device| device.prepare_to_sleep())
        {
            ready = epoll::wait(&self.epoll, &mut events, timeout.as_ref()).map_or(&[], |(ready, _)| ready);
            self.device.iter_mut().for_each(|device| device.woke());
        } else if self.paths.is_congested() {
            // The work that waits must go to a thread that may need this CPU.
            std::thread::yield_now();
        }
        self.threads.iter().for_each(Threads::cancel_sleep);
        self.cancel_sleep();
        self.advance_clock(Instant::now());
        self.handle_events(ready);
    }

    fn handle_events(&mut self, events: &[epoll::Event]) {
        self.looked = self.now;
        for event in events {
            match Source::from(event.data) {
                Source::Orders => self.take_orders(),
                Source::Doorway => self.handle_doorway(),
                Source::Netlink => self.handle_netlink(),
                Source::Device => self.handle_device(),
                Source::Threads => {}
                Source::Control(client) => self.handle_request(client),
                Source::Wake(client) => self.heat(client),
            }
        }
        self.cool();
        self.follow_allotment();
        self.follow_drain();
        self.stopping |= self.threads.as_ref().is_some_and(Threads::has_failed);
        if self.reviewed.is_some_and(|then| self.now - then >= REVIEW) {
            self.reviewed =
                self.warning().inspect(|warning| tracing::warn!("{warning}")).is_none().then_some(self.now);
        }
    }
}
