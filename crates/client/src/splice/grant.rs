//! Offering a socket to the service, and the memory that it grants in return.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::net::{
    AddressFamily, SocketFlags, SocketType, getpeername, getsockname, netlink, socket_with, sockopt,
};
use smallvec::SmallVec;
use tasio_control::discovery::namespace_of;
use tasio_queues::control::{Pairing, PeerPath, Refusal, Reply, Request, SocketName, Traffic};
use tasio_queues::stats::ConnectionKey;
use tasio_queues::system::coarse_now;
use tasio_queues::{Change, Handle, SpliceEnd, SpliceMemory, Terms};

use crate::handles::NO_SOCKET;
use crate::session::{Answer, BRIEF_WAIT, LONG_WAIT};
use crate::{Errno, Fallback, Session, lock};

/// Each grant is a mapping. Linux lets a process have 65,530 by default, and the program needs its share.
const MAX_GRANTS: usize = 32_768;

static GRANTS: AtomicUsize = AtomicUsize::new(0);

/// A socket's name, and the proof that this process holds it.
fn show(socket: BorrowedFd<'_>) -> Result<(SocketName, OwnedFd), Errno> {
    let remote = getpeername(socket).ok().flatten().map(SocketAddr::try_from).transpose()?;
    let name = SocketName {
        cookie: sockopt::socket_cookie(socket)?,
        local: getsockname(socket)?.try_into()?,
        remote,
    };
    let proof = epoll::create(CreateFlags::CLOEXEC)?;
    epoll::add(&proof, socket, EventData::new_u64(0), EventFlags::empty())?;
    Ok((name, proof))
}

/// A socket through which the service can ask the kernel about the network namespace of this one.
fn diag_socket_for(socket: BorrowedFd<'_>) -> Result<OwnedFd, Fallback> {
    match socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, Some(netlink::SOCK_DIAG))
    {
        Ok(diag_socket) if namespace_of(diag_socket.as_fd()) == namespace_of(socket) => Ok(diag_socket),
        Err(Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM) => Err(Fallback::EXHAUSTED),
        _ => Err(Fallback::OtherNamespace),
    }
}

/// The service's record of one of this process's kernel sockets or blobs. Dropping it ends the record.
pub(crate) struct Record {
    pub(crate) session: Arc<Session>,
    pub(crate) cookie: u64,
}

impl Drop for Record {
    fn drop(&mut self) {
        self.session.withdraw(self.cookie);
    }
}

/// One end's side of a splice's memory.
pub(crate) struct Grant {
    pub(super) memory: SpliceMemory,
    pub(super) pairing: Pairing,
    pub(super) record: Record,
    pub(super) key: ConnectionKey,
    /// Its name in ready sets. It is given one by [`Offer::answer`].
    pub(super) handle: Handle,
    /// If it is dropped before this is set, the peer is told not to wait.
    pub(super) is_in_use: bool,
}

impl Grant {
    fn new(
        record: Record,
        key: ConnectionKey,
        pairing: Pairing,
        file: Option<OwnedFd>,
    ) -> Result<Self, Fallback> {
        let memory =
            file.and_then(|file| SpliceMemory::open(file.as_fd()).ok()).ok_or(Fallback::EXHAUSTED)?;
        GRANTS.fetch_add(1, Relaxed);
        Ok(Self { memory, pairing, record, key, handle: NO_SOCKET, is_in_use: false })
    }

    #[inline]
    pub(crate) fn end(&self) -> &SpliceEnd {
        self.memory.end(self.pairing.side)
    }

    #[inline]
    pub(crate) fn peer(&self) -> &SpliceEnd {
        self.memory.end(self.pairing.side.other())
    }

    #[inline]
    pub(crate) fn is_on_device(&self) -> bool {
        matches!(self.pairing.path, PeerPath::Device(_))
    }

    pub(crate) fn is_out_of_reach(&self) -> bool {
        self.pairing.is_out_of_reach
    }

    /// Whether the peer or the service has given up on it.
    pub(crate) fn is_stale(&self) -> bool {
        self.memory.is_sealed()
            || !self.record.session.check_alive()
            || self.record.session.shuns(self.pairing.audience)
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        let session = &self.record.session;
        if !session.is_abandoned() {
            if self.handle != NO_SOCKET {
                session.free_handle(self.handle);
            }
            if !self.is_in_use {
                self.memory.seal();
            }
        }
        // The socket has closed, and this may have been its last holder after all.
        self.peer().signal(Change::all(), |_| false);
        GRANTS.fetch_sub(1, Relaxed);
    }
}

/// An offer whose other end the service has yet to see.
pub(crate) struct Unmatched {
    record: Record,
    matches_before: u32,
    /// When it was answered, by the coarse clock.
    pub(crate) since: u64,
}

impl Unmatched {
    pub(crate) fn terms(&self) -> Terms {
        self.record.session.terms()
    }

    /// Whether the offer is worth making again.
    pub(crate) fn is_stale(&self) -> bool {
        let Record { session, cookie } = &self.record;
        session.matches(*cookie) != self.matches_before || !session.check_alive()
    }
}

/// What has come of an offer.
pub(crate) enum Outcome {
    Granted(Grant),
    Unmatched(Unmatched),
}

impl Outcome {
    fn of(
        session: &Arc<Session>,
        SocketName { cookie, local, remote }: SocketName,
        matches_before: u32,
        answer: Answer,
    ) -> Result<Self, Fallback> {
        // The service does not find a connection that has begun to close.
        let is_closing = |reason| reason == Fallback::Refused(Refusal::Unsuitable);
        let (reply, [file, ..]) =
            answer.map_err(|reason| if is_closing(reason) { Fallback::ShortLived } else { reason })?;
        let record = Record { session: session.clone(), cookie };
        match reply {
            Reply::Splice(pairing) => {
                Grant::new(record, ConnectionKey::of(local, remote.unwrap_or(local)), pairing, file)
                    .map(Self::Granted)
            }
            Reply::Unmatched => {
                Ok(Self::Unmatched(Unmatched { record, matches_before, since: coarse_now() }))
            }
            _ => Err(Fallback::NoService),
        }
    }
}

/// An offer that the service may not have answered yet.
pub(crate) struct Offer {
    session: Arc<Session>,
    answer: Arc<Mutex<Option<Result<Outcome, Fallback>>>>,
}

impl Offer {
    /// The answer, if it has come.
    pub(crate) fn answer(&self, may_wait: bool) -> Option<Result<Outcome, Fallback>> {
        if !self.session.check_alive() {
            return Some(Err(Fallback::NoService));
        }
        self.session.collect_answers(if may_wait { LONG_WAIT } else { Duration::ZERO });
        let mut answer = lock(&self.answer).take()?;
        if let Ok(Outcome::Granted(grant)) = &mut answer {
            let Some(handle) = self.session.reserve_handle() else { return Some(Err(Fallback::EXHAUSTED)) };
            grant.handle = handle;
        }
        Some(answer)
    }
}

impl Session {
    /// Offers one end of a kernel connection for splicing, and does not wait.
    pub(crate) fn offer(
        self: &Arc<Self>,
        socket: BorrowedFd<'_>,
        traffic: Traffic,
    ) -> Result<Offer, Fallback> {
        let diag_socket = (!self.serves(socket)).then(|| diag_socket_for(socket)).transpose()?;
        let shown = show(socket).ok().filter(|_| GRANTS.load(Relaxed) < MAX_GRANTS);
        let (name, proof) = shown.ok_or(Fallback::Refused(Refusal::Exhausted))?;
        let offer = Offer { session: self.clone(), answer: Arc::default() };
        let slot = offer.answer.clone();
        let fds = SmallVec::<[_; 2]>::from_iter([&proof].into_iter().chain(&diag_socket).map(AsFd::as_fd));
        let matches_before = self.matches(name.cookie);
        self.ask(&Request::Offer(name, traffic), &fds, move |session, answer| {
            *lock(&slot) = Some(Outcome::of(session, name, matches_before, answer));
        })?;
        Ok(offer)
    }

    /// Makes a kernel listener known to the service. Its rules must hold from the first connection, so this waits a
    /// little.
    pub(crate) fn declare(self: &Arc<Self>, socket: BorrowedFd<'_>) -> Result<Record, Fallback> {
        let (name, proof) = show(socket).map_err(|_| Fallback::EXHAUSTED)?;
        self.ask(&Request::Declare(name), &[proof.as_fd()], |_, _| ())?;
        if self.terms().contains(Terms::RULES) {
            self.collect_answers(BRIEF_WAIT);
        }
        Ok(Record { session: self.clone(), cookie: name.cookie })
    }
}
