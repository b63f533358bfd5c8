//! Opening a connection: through the service where that owns addresses or splices nothing, and otherwise through the
//! kernel.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

use tasio_queues::control::Refusal;
use tasio_queues::stats::OptionName;
use tasio_queues::{SocketOption, SocketOptions, Terms};

use crate::{Caller, Client, Connection, Errno, Fallback, Session};

/// What is known of a TCP socket that has neither connected nor listened.
#[derive(Default)]
pub struct Unconnected {
    /// The options that its connection or listener will start with.
    pub options: SocketOptions,
    /// The bits of an option of its that tasio cannot carry out, or zero.
    unsupported_option: AtomicU32,
    /// Whether a fork has given it to another process too.
    pub is_shared: AtomicBool,
}

impl Unconnected {
    /// A socket that has a copy of these options.
    pub fn with_options(options: &SocketOptions) -> Self {
        let socket = Self::default();
        socket.options.inherit(options);
        socket
    }

    /// A copy of this socket, for a forked child or for the listener that it becomes.
    pub fn inherit(&self) -> Self {
        let unsupported_option = self.unsupported_option.load(Relaxed).into();
        Self { unsupported_option, is_shared: true.into(), ..Self::with_options(&self.options) }
    }

    /// Notes an option that tasio cannot carry out.
    pub fn note_unsupported_option(&self, option: OptionName) {
        self.unsupported_option.store(option.bits(), Relaxed);
    }

    pub(crate) fn refusal(&self) -> Option<Fallback> {
        OptionName::from_bits(self.unsupported_option.load(Relaxed)).map(Fallback::SocketOption)
    }

    fn check_supported(&self, to: SocketAddr) -> Result<(), Fallback> {
        let is_wrong_family =
            to.ip().to_canonical().is_ipv4() && self.options.enabled(SocketOption::Ipv6Only).is_some();
        if let Some(refusal) = self.refusal() {
            Err(refusal)
        } else if is_wrong_family {
            Err(Fallback::SocketOption(OptionName::of(libc::IPPROTO_IPV6, libc::IPV6_V6ONLY)))
        } else if self.is_shared.load(Relaxed) {
            Err(Fallback::SharedSocket)
        } else {
            Ok(())
        }
    }
}

/// One attempt of a call of `connect`.
pub struct Connect<'a> {
    /// The kernel's socket, which shows the network namespace.
    pub socket: BorrowedFd<'a>,
    /// What has been set on it.
    pub settings: &'a Unconnected,
    /// Whether it is bound, so that the connection must come from its address.
    pub is_bound: bool,
    /// The peer's address.
    pub to: SocketAddr,
    /// Whether the caller is willing to [pause](Route::Pause).
    pub may_pause: bool,
}

impl Connect<'_> {
    /// How long to leave a listener that has only just been made or handed on, before asking again.
    pub const PAUSE: Duration = Duration::from_millis(1);
    /// How many pauses a call makes if its caller is prepared to wait.
    pub const BLOCKING_PAUSES: u32 = 250;
    /// How many it makes on a socket that should not block.
    pub const NONBLOCKING_PAUSES: u32 = 3;
}

/// Who is to carry a new connection.
pub enum Route {
    /// The service. The handshake is under way or done: see [`Connection::handshake`].
    Accelerated(Connection),
    /// That is not known yet. Try again after [`Connect::PAUSE`].
    Pause,
    /// The kernel, for this reason. The caller then [follows](Client::follow) the connection.
    Kernel(Fallback),
}

impl Client {
    /// The session, if the service wants to be asked about this connection. If not, this is why the kernel opens it. A
    /// caller asks this first, so that it otherwise makes no system call on the service's behalf.
    pub fn session_for_connect(
        &self,
        to: SocketAddr,
        settings: &Unconnected,
    ) -> Result<Arc<Session>, Fallback> {
        let session = self.session_for_new_socket(Duration::ZERO);
        settings.check_supported(to)?;
        let session = session?;
        let terms = session.terms();
        let ip = to.ip().to_canonical();
        let may_open = terms.contains(Terms::NO_SPLICE)
            || terms.contains(Terms::DEVICE) && !ip.is_loopback() && !ip.is_unspecified();
        match self.disabled() {
            Some(reason) if may_open => Err(reason),
            _ if terms.contains(Terms::RULES) => Ok(session),
            _ if terms.contains(Terms::OFF) => Err(Fallback::Refused(Refusal::Off)),
            _ if may_open => Ok(session),
            _ => Err(Fallback::ShortLived),
        }
    }

    /// Asks the service for a connection. This waits for its answer, but not for the network.
    pub fn connect<C: Caller>(&self, call: &Connect<'_>) -> Result<Route, Errno> {
        let opened = self.offer(call.socket, |session| {
            call.settings.check_supported(call.to)?;
            session.connect(call.to, call.is_bound.then_some(call.socket))
        });
        match opened {
            Ok(connection) => {
                connection.inherit_options(&call.settings.options);
                self.counts.add_accelerated();
                C::with_pacing(|pacing| pacing.note_connect(connection.session()));
                Ok(Route::Accelerated(connection))
            }
            Err(Fallback::Refused(Refusal::Unattended)) if call.may_pause => Ok(Route::Pause),
            // This is the error that connect(2) gives for a local firewall's rule.
            Err(Fallback::Refused(Refusal::Denied)) => Err(Errno::PERM),
            // The peer has seen a connection already, and must not be sent a second.
            Err(Fallback::Unmapped) => Err(Errno::NOBUFS),
            Err(reason) => Ok(Route::Kernel(reason)),
        }
    }
}
