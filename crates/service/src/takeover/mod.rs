//! The kernel's connections through the device, which the service carries for a while.
//!
//! | Step | Where |
//! |---|---|
//! | A client offers one. Its route must leave by the device, with no NAT or IPsec. | `path`, `taking` |
//! | The XDP program watches for a frame that the service would have got whole. | `taking` |
//! | The client writes to its ring, and sends its socket. The frames are claimed, and the socket is frozen. | `freeze` |
//! | The fast path carries it, until there is a [`Cause`] to give it back. | `giving` |
//! | The socket is thawed, and given the frames that came meanwhile. | `thaw` |

mod freeze;
mod giving;
mod guardian;
mod obstacle;
mod path;
mod sockopt;
mod taking;
mod thaw;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, eventfd};
use tasio_dataplane::{Cause, CoreDriver, LastState, Notifier, QueueId, TcbId};
use tasio_nic::{Injector, SequenceReader, Steering};
use tasio_queues::control::{Party, Traffic};
use tasio_queues::{Change, ClientId, SpliceMemory};
use tasio_slowpath::{Charge, SlowPath};
use tasio_wire::FourTuple;

pub use self::freeze::rehearse;
use self::freeze::{Frozen, Held, Refused, Snapshot, Tools};
pub use self::guardian::Guardian;
pub(crate) use self::obstacle::Obstacle;
pub(crate) use self::path::SharedLink;
use self::path::{Path, ShunnedPeers};
use self::thaw::Thawed;
use crate::deferred_close::run_later;
use crate::machine::Machine;
use crate::netlink::Conntrack;
use crate::worker::protocol_time;

/// For this long after a connection has gone back in good order, its frames need not be watched for again. An idle peer
/// would not answer a second probe so soon.
const PROOF_LASTS: Duration = Duration::from_secs(1);

/// What the steps work with.
pub(crate) struct Parts<'a> {
    pub(crate) paths: &'a mut SlowPath<Machine>,
    /// It is missing once the device has gone.
    pub(crate) steering: Option<&'a mut Steering>,
    pub(crate) now: Instant,
    /// The zero of the protocol's clock.
    pub(crate) started: Instant,
}

impl Parts<'_> {
    fn update_clock(&mut self) {
        self.now = Instant::now();
        self.paths.handle_time(protocol_time(self.started, self.now));
    }
}

/// A connection, as a client has offered it.
#[derive(Clone, Copy)]
pub(crate) struct Offer {
    pub(crate) client: ClientId,
    pub(crate) holder: Party,
    pub(crate) cookie: u64,
    pub(crate) tuple: FourTuple,
    /// Who owns the socket.
    pub(crate) user: u32,
    pub(crate) traffic: Traffic,
}

enum Stage {
    /// The client has the memory, whose file this is, and the kernel has the connection.
    Granted(OwnedFd),
    /// The kernel has yet to deliver its bytes. It has been waited for since this time.
    Draining(Held, Instant),
    /// Its user's thread has the socket, and was first asked at this time.
    Freezing(Instant),
    Carried(Held, Snapshot, TcbId),
    /// The flow has gone, and the kernel has no route.
    Stranded(Held, Snapshot, LastState),
    Returning,
}

struct Takeover {
    offer: Offer,
    path: Path,
    memory: Arc<SpliceMemory>,
    stage: Stage,
    /// The queue that its frames have been seen to come by, if the device has been split by its own.
    queue: Option<QueueId>,
    /// Why it is to go back, once that has been decided.
    cause: Option<Cause>,
    /// When its stage next needs a look.
    due: Option<Instant>,
    stranded_at: Option<Instant>,
    /// The frames that have come while neither the kernel nor a flow could take them.
    frames: Vec<Vec<u8>>,
    charges: [Charge; 2],
}

/// What a user's thread has done.
enum Done {
    Frozen(Held, Result<Frozen, Refused>),
    Stranded(Held, Snapshot, LastState),
    Thawed(Thawed),
}

/// That, with the cookie of the socket.
type News = (u64, Done);

/// Totals since the start.
#[derive(Default)]
pub(crate) struct Counters {
    pub(crate) taken: u64,
    /// How many could not be thawed.
    pub(crate) reset: u64,
    pub(crate) given_back: BTreeMap<&'static str, u64>,
    pub(crate) refused: BTreeMap<Obstacle, u64>,
}

/// Every such connection, from its offer to the end of its thaw. Its descriptor shows that a user's thread has news.
pub(crate) struct Takeovers {
    link: SharedLink,
    /// How many queues the device is split into.
    queues: usize,
    tools: Arc<Tools>,
    _black_hole: OwnedFd,
    conntrack: Conntrack,
    /// By their sockets' cookies.
    all: BTreeMap<u64, Takeover>,
    by_tuple: HashMap<FourTuple, u64>,
    timers: BTreeSet<(Instant, u64)>,
    /// The connections whose routes must be looked up again.
    doubted: VecDeque<u64>,
    held_bytes: usize,
    shunned: ShunnedPeers,
    /// When the connections that have just gone back, and had been getting their frames, did so, and by which queue.
    proven_at: HashMap<u64, (Instant, Option<QueueId>)>,
    firewall_changed_at: Option<Instant>,
    done: (mpsc::Sender<News>, mpsc::Receiver<News>),
    bell: Arc<OwnedFd>,
    pub(crate) counters: Counters,
}

impl Takeovers {
    /// Fails if the service lacks a privilege.
    pub(crate) fn open(link: SharedLink, queues: usize, steering: &mut Steering) -> io::Result<Self> {
        rehearse()?;
        let filter = steering.freezing_filter().try_clone_to_owned()?;
        Ok(Self {
            link,
            queues,
            _black_hole: thaw::open_black_hole(steering)?,
            tools: Arc::new(Tools { filter, reader: SequenceReader::open()?, injector: Injector::open()? }),
            conntrack: Conntrack::open(),
            all: BTreeMap::new(),
            by_tuple: HashMap::new(),
            timers: BTreeSet::new(),
            doubted: VecDeque::new(),
            held_bytes: 0,
            shunned: ShunnedPeers::default(),
            proven_at: HashMap::new(),
            firewall_changed_at: None,
            done: mpsc::channel(),
            bell: Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?),
            counters: Counters::default(),
        })
    }

    pub(crate) fn has(&self, cookie: u64) -> bool {
        self.all.contains_key(&cookie)
    }

    pub(crate) fn len(&self) -> usize {
        self.all.len()
    }

    /// The connections that are being carried, each with its memory and its round-trip time when it was frozen.
    pub(crate) fn carried(&self) -> impl Iterator<Item = (&Offer, &SpliceMemory, Option<Duration>)> {
        self.all.values().filter_map(|takeover| match &takeover.stage {
            Stage::Carried(_, snapshot, _) => Some((&takeover.offer, &*takeover.memory, snapshot.rtt)),
            _ => None,
        })
    }

    /// When [`Self::handle_time`] next has something to do.
    pub(crate) fn deadline(&self, now: Instant) -> Option<Instant> {
        if self.doubted.is_empty() { self.timers.first().map(|&(due, _)| due) } else { Some(now) }
    }

    /// Takes the news of the users' threads and of the XDP program, and does what is due.
    pub(crate) fn handle_time(&mut self, parts: &mut Parts<'_>) {
        while let Ok((cookie, done)) = self.done.1.try_recv() {
            match done {
                Done::Frozen(held, frozen) => self.handle_frozen(parts, cookie, held, frozen),
                Done::Stranded(held, snapshot, state) => {
                    self.handle_stranded(parts, cookie, held, snapshot, state)
                }
                Done::Thawed(thawed) => self.handle_thawed(parts, cookie, thawed),
            }
        }
        while let Some((cookie, sighting)) =
            parts.steering.as_mut().and_then(|steering| steering.poll_sighting())
        {
            self.handle_sighting(parts, cookie, sighting);
        }
        while let Some(&(_, cookie)) = self.timers.first().filter(|&&(due, _)| due <= parts.now) {
            self.set_timer(cookie, None);
            match self.take_stage(cookie, |stage| matches!(stage, Stage::Draining(..))) {
                Some(Stage::Draining(held, since)) => self.start_freezing(parts, cookie, held, since),
                _ => self.give_back(parts, cookie, Cause::Age),
            }
        }
        self.check_doubted(parts);
    }

    /// Takes a connection's stage if it is wanted, which the caller then replaces.
    fn take_stage(&mut self, cookie: u64, is_wanted: impl Fn(&Stage) -> bool) -> Option<Stage> {
        let takeover = self.all.get_mut(&cookie).filter(|takeover| is_wanted(&takeover.stage))?;
        Some(std::mem::replace(&mut takeover.stage, Stage::Returning))
    }

    fn set_timer(&mut self, cookie: u64, due: Option<Instant>) {
        let Some(takeover) = self.all.get_mut(&cookie) else { return };
        if let Some(old) = std::mem::replace(&mut takeover.due, due) {
            self.timers.remove(&(old, cookie));
        }
        self.timers.extend(due.map(|due| (due, cookie)));
    }

    /// Has the connection's user's thread do some work on its socket.
    fn run(&self, cookie: u64, work: impl FnOnce(&Tools) -> Done + Send + 'static) {
        let (tools, done, bell) = (self.tools.clone(), self.done.0.clone(), self.bell.clone());
        let job = move || {
            let _ = done.send((cookie, work(&tools)));
            let _ = rustix::io::write(&bell, &1_u64.to_ne_bytes());
        };
        run_later(Box::new(job), self.all[&cookie].charges[0].account());
    }

    fn count_obstacle(&mut self, obstacle: Obstacle) {
        let count = self.counters.refused.entry(obstacle).or_default();
        if let Some(advice) = obstacle.advice().filter(|_| *count == 0) {
            tracing::warn!("{advice}");
        }
        *count += 1;
    }
}

impl Takeover {
    /// Wakes the client's threads, so that they look again at which way the bytes go.
    fn signal(&self, parts: &mut Parts<'_>, change: Change) {
        let host = &mut parts.paths.env.host;
        let mark = |watch| host.mark(self.offer.client, watch, change) == tasio_dataplane::Marked::Asleep;
        self.memory.end(SpliceMemory::CLIENT).signal(change, mark);
    }
}

/// To be watched edge-triggered, and never read.
impl AsFd for Takeovers {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}
