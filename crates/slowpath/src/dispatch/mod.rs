//! The slow path's inputs, and which part handles each.

mod clients;
mod connect;
mod cores;
mod network;
mod queries;
mod status;

use std::collections::VecDeque;

use foldhash::HashMap;
use rustix::io::Errno;
use tasio_dataplane::{Core, CoreDriver, Event, Notifier, Report, TcbId};
use tasio_fastpath::Instant;
use tasio_queues::ClientId;

pub use self::connect::loopback_if_unspecified;
pub use self::queries::{Answer, Page};
use crate::arenas::Owner;
use crate::config::Config;
use crate::env::{Deferred, Env};
use crate::host::Host;
use crate::listeners::Listeners;
use crate::neighbours::Neighbours;
use crate::policy::Policy;
use crate::registry::Registry;
use crate::scaling::Scaler;
use crate::sockets::Sockets;
use crate::tcp::{Connections, Tcp};
use crate::timers::Timer;

/// The slow path. As the [`CoreDriver`] of the first thread, it is given what the flows cannot handle.
pub struct SlowPath<H> {
    /// The machine, the data plane and the accounts.
    pub env: Env<H>,
    registry: Registry,
    sockets: Sockets,
    listeners: Listeners,
    neighbours: Neighbours,
    connections: Connections,
    scaler: Option<Scaler>,
    /// Each client's page of connections, with the number of its flows that have yet to answer.
    unfinished_pages: HashMap<ClientId, (Page, usize)>,
    answers: VecDeque<(ClientId, Answer)>,
}

impl<H: Host> SlowPath<H> {
    /// A service with no clients.
    pub fn new(config: Config, host: H) -> Self {
        Self {
            scaler: config.scaling.clone().map(Scaler::new),
            env: Env::new(config, host),
            registry: Registry::default(),
            sockets: Sockets::default(),
            listeners: Listeners::default(),
            neighbours: Neighbours::default(),
            connections: Connections::default(),
            unfinished_pages: HashMap::default(),
            answers: VecDeque::new(),
        }
    }

    /// Replaces the rules and the limits.
    pub fn set_policy(&mut self, policy: Policy) {
        self.connections.set_rates(&policy);
        self.env.accounts.policy = policy;
    }

    /// Leaves all new connections to the kernel from now on. Those that are open carry on.
    pub fn begin_draining(&mut self) {
        self.env.is_draining = true;
    }

    /// Resets every connection, as the service stops.
    pub fn reset_all(&mut self) {
        self.tcp().reset_all();
        self.run_deferred();
    }

    fn tcp(&mut self) -> Tcp<'_, H> {
        let Self { connections, env, sockets, listeners, neighbours, .. } = self;
        Tcp { state: connections, env, sockets, listeners, neighbours }
    }

    /// Does the work that the parts have left for each other, and takes the reports that orders have drawn
    /// from the first thread's flows. Every input that can leave any ends with this.
    fn run_deferred(&mut self) {
        self.tcp().follow_neighbours();
        while let Some(work) = self.env.deferred.pop_front() {
            match work {
                Deferred::Reset(tcb) => self.tcp().reset(tcb, Errno::CONNRESET),
                Deferred::Withdraw(socket) => self.sockets.withdraw(&mut self.env, socket),
                Deferred::Disown(id) => self.sockets.disown_arenas(&mut self.env, Owner::Listener(id)),
            }
        }
        self.take_reports();
    }

    #[inline]
    fn take_reports(&mut self) {
        while let Some((tcb, report)) = self.env.core.poll_report() {
            self.handle_report(tcb, report);
        }
    }

    fn handle_report(&mut self, tcb: TcbId, report: Report) {
        match (report, self.connections.socket_of(tcb)) {
            (Report::Ended(ending), _) => self.tcp().handle_ending(tcb, ending),
            (Report::GivenBack(state), _) => self.tcp().handle_given_back(tcb, state),
            (Report::Changed(change), Some(socket)) => {
                self.sockets.signal(&mut self.env, socket, change);
                self.sockets.name_watcher(&mut self.env, socket);
            }
            (Report::Corrupt, Some(socket)) => self.sockets.evict_holders(&mut self.env, socket),
            (Report::Changed(change), None) => self.tcp().handle_change(tcb, change),
            (Report::Corrupt, None) => {}
            (Report::Stalled, _) => self.tcp().recheck_next_hop(tcb),
            (Report::TimedOut, _) => self.env.counters.timeouts += 1,
            (Report::Dropped(reason), _) => self.env.drop_frame(reason),
            (Report::Info(requester, info), _) => self.handle_info(requester, *info),
        }
    }

    fn run_timer(&mut self, timer: Timer) {
        let Self { env, sockets, listeners, neighbours, scaler, .. } = self;
        match timer {
            Timer::Handshake(id) => self.tcp().handle_handshake_timer(id),
            Timer::Expire(id) => self.tcp().remove_tcb(id),
            Timer::Uncork(id) => sockets.uncork(env, id),
            Timer::Exported(id) => sockets.close_if_unheld(env, id),
            Timer::TrimArenas => sockets.trim_arenas(env),
            Timer::Abandoned(id) => listeners.remove(env, id),
            Timer::Audit(id) => listeners.audit(env, id),
            Timer::Neighbour(ip) => neighbours.handle_timer(env, ip),
            Timer::Redirect(ip) => neighbours.announce_move(env, ip),
            Timer::Announce => env.send_announcements(),
            Timer::Rescale => scaler.as_mut().expect("only a scaler sets this timer").handle_timer(env),
        }
        self.run_deferred();
    }
}

impl<H: Host> CoreDriver for SlowPath<H> {
    fn core(&self) -> &Core {
        &self.env.core
    }

    fn parts(&mut self) -> (&mut Core, &mut impl Notifier) {
        (&mut self.env.core, &mut self.env.host)
    }

    fn handle_event(&mut self, event: Event<'_>) {
        match event {
            Event::Unmatched(packet, frame, medium) => self.handle_packet(packet, frame, medium),
            Event::Report(tcb, report) => self.handle_report(tcb, report),
        }
    }

    fn next_timer(&self) -> Option<Instant> {
        self.env.timers.next()
    }

    #[inline]
    fn handle_timer(&mut self) -> bool {
        let Some(timer) = self.env.timers.pop_due(self.env.now()) else { return false };
        self.run_timer(timer);
        true
    }
}
