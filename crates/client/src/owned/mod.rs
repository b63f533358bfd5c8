//! A kernel connection whose descriptor the program never sees, through every take-over and give-back.
//!
//! All calls on it come here, so its socket needs no hiding. Each call holds a lock for reading. A switch between the
//! kernel and a splice only ever tries that lock for writing, and so happens between calls and never waits for one.

mod fork;
mod transfer;

use std::cell::UnsafeCell;
use std::ffi::c_int;
use std::io;
use std::net::{Shutdown, TcpStream};
use std::os::fd::AsFd;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard};
use std::task::Waker;

pub use self::fork::{OwnedFork, hold_off_forks};
use self::transfer::errno_of;
pub use self::transfer::{Transfer, Waiting};
use crate::OptionName;
use crate::options::is_harmless_to_splice;
use crate::{Candidate, Client, Errno, Fallback, Review, Splice, coarse_now, lock};

/// One process's hold on a kernel connection. Dropping it closes the socket.
pub struct OwnedConnection {
    socket: Arc<TcpStream>,
    /// It is missing if the connection stays with the kernel.
    followed: Option<Followed>,
    /// The cell lets a forked child replace the lock, on which threads that it lacks may have counts.
    splice: UnsafeCell<RwLock<Option<Arc<Splice>>>>,
    switches: AtomicU32,
    /// It is locked only while forks are held off.
    observers: Mutex<Vec<Waker>>,
}

// SAFETY: the cell is written only in a process that has one thread.
unsafe impl Sync for OwnedConnection {}

struct Followed {
    client: Arc<Client>,
    candidate: Arc<Candidate>,
    /// Its place among the connections that a fork shares.
    key: usize,
}

impl OwnedConnection {
    /// Takes a socket on which no call has been made, and which a preloaded library does not know. Under the policy
    /// `always` it is taken over at once.
    pub fn new(socket: TcpStream, client: &Arc<Client>, candidate: Option<Arc<Candidate>>) -> Arc<Self> {
        let Some(candidate) = candidate else { return Self::left_to_kernel(socket) };
        // A program with no descriptor cannot wait behind the client's back.
        candidate.note_wait();
        let is_due = candidate.is_due();
        let connection =
            fork::list(|key| Self::with(socket, Some(Followed { client: client.clone(), candidate, key })));
        if is_due {
            connection.switch();
        }
        connection
    }

    /// Takes a socket that is never to be spliced. Its calls go through libc, where a preloaded library sees them.
    pub fn left_to_kernel(socket: TcpStream) -> Arc<Self> {
        Self::with(socket, None)
    }

    fn with(socket: TcpStream, followed: Option<Followed>) -> Arc<Self> {
        Arc::new(Self {
            socket: Arc::new(socket),
            followed,
            splice: UnsafeCell::default(),
            switches: AtomicU32::new(0),
            observers: Mutex::default(),
        })
    }

    /// The kernel's socket, for waiting, and for the options of a connection that is new. No byte may move through it.
    #[inline]
    pub fn socket(&self) -> &Arc<TcpStream> {
        &self.socket
    }

    /// See [`Candidate::expect_bulk`].
    pub fn expect_bulk(&self) {
        if let Some(followed) = &self.followed {
            followed.candidate.expect_bulk();
        }
    }

    /// How many splices have begun or been finished, wrapping. It is odd while there is one.
    #[inline]
    pub fn switches(&self) -> u32 {
        self.switches.load(SeqCst)
    }

    #[inline]
    fn calls(&self) -> &RwLock<Option<Arc<Splice>>> {
        // SAFETY: the only write is in a forked child, whose one thread is in no call on the connection.
        unsafe { &*self.splice.get() }
    }

    #[inline]
    fn enter(&self) -> RwLockReadGuard<'_, Option<Arc<Splice>>> {
        self.calls().read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Lends out the splice, if there is one. There is no switch meanwhile.
    #[inline]
    pub fn with_splice<T>(&self, work: impl FnOnce(&Splice) -> T) -> Option<T> {
        self.enter().as_deref().map(work)
    }

    /// Whether both ends have taken the connection over, and it has not gone back to the kernel.
    pub fn is_spliced(&self) -> bool {
        self.with_splice(|splice| splice.has_begun() && !splice.is_given_back()) == Some(true)
    }

    /// Lets `work` read and write, and then makes any switch that is due.
    #[inline]
    pub fn transfer<T>(&self, waiting: Waiting, work: impl FnOnce(Transfer<'_>) -> T) -> T {
        let Some(Followed { client, candidate, .. }) = &self.followed else {
            return work(Transfer { socket: &self.socket, candidate: None, splice: None, waiting });
        };
        let entered = self.enter();
        let splice = entered.as_deref();
        if let Some(splice) = splice
            && waiting == Waiting::Watched
        {
            splice.note_quiet(coarse_now());
        }
        let result = work(Transfer { socket: &self.socket, candidate: Some(candidate), splice, waiting });
        let is_due = match splice {
            Some(splice) => splice.wants_review() && splice.review(client),
            None => candidate.is_due(),
        };
        drop(entered);
        if is_due {
            self.switch();
        }
        result
    }

    /// Finishes a splice that has been given back, and takes the next step towards a new one if that is due.
    #[cold]
    fn switch(&self) {
        let Some(Followed { client, candidate, .. }) = &self.followed else { return };
        let Some(no_fork) = fork::try_hold_off() else { return };
        let Ok(mut current) = self.calls().try_write() else { return };
        let before = self.switches();
        if let Some(splice) = current.take_if(|splice| splice.is_given_back()) {
            splice.finish(client);
            self.switches.fetch_add(1, SeqCst);
        }
        if current.is_none()
            && candidate.is_due()
            && candidate.review(client, self.socket.as_fd()) == Review::Ready
            && let Some(splice) = candidate.take_over(Box::new(self.socket.clone()))
        {
            self.switches.fetch_add(1, SeqCst);
            current.insert(splice).begin(client);
        }
        let observers = if self.switches() == before { Vec::new() } else { lock(&self.observers).clone() };
        drop((current, no_fork));
        observers.into_iter().for_each(Waker::wake);
    }

    /// Has `observer` woken after every switch. Whoever waits outside a call must then wait in another way.
    pub fn observe(&self, observer: &Waker) {
        let _no_fork = hold_off_forks();
        lock(&self.observers).push(observer.clone());
    }

    /// Undoes [`Self::observe`].
    pub fn stop_observing(&self, observer: &Waker) {
        let _no_fork = hold_off_forks();
        lock(&self.observers).retain(|other| other.data() != observer.data());
    }

    /// Makes a call that asks the socket about itself, or sets an option that a splice leaves to it.
    pub fn with_socket<T>(&self, mut call: impl FnMut(&TcpStream) -> T) -> T {
        match &*self.enter() {
            Some(splice) => splice.between_thaws(|| call(&self.socket)),
            None => call(&self.socket),
        }
    }

    /// Like [`Self::with_socket`], for an option that the service [reads or changes](crate::options::is_read_at_freeze).
    pub fn with_thawed_socket<T>(&self, call: impl FnOnce(&TcpStream) -> T) -> T {
        let entered = self.enter();
        if let Some(splice) = entered.as_ref().filter(|splice| splice.is_on_device()) {
            splice.give_back_wholly();
        }
        call(&self.socket)
    }

    /// Follows the setting of an option. One that only the kernel carries out leaves the connection to it for good.
    pub fn note_option(&self, level: c_int, name: c_int) {
        if !is_harmless_to_splice(level, name) {
            self.forbid(OptionName::of(level, name));
        }
    }

    fn forbid(&self, option: OptionName) {
        let Some(Followed { client, candidate, .. }) = &self.followed else { return };
        let entered = self.enter();
        candidate.forbid(client, Fallback::SocketOption(option));
        if let Some(splice) = &*entered {
            splice.give_back();
        }
    }

    /// Follows a change of `O_NONBLOCK` or of a timeout.
    pub fn refresh_settings(&self) {
        self.with_splice(Splice::refresh_settings);
    }

    /// `shutdown`.
    pub fn shut_down(&self, how: Shutdown) -> io::Result<()> {
        // The socket would still count as established, and a new ring would not know that reading has ended.
        if how == Shutdown::Read {
            self.forbid(OptionName::SHUT_READ);
        }
        let entered = self.enter();
        let Some((splice, followed)) = entered.as_ref().zip(self.followed.as_ref()) else {
            return self.socket.shutdown(how);
        };
        let how = match how {
            Shutdown::Read => rustix::net::Shutdown::Read,
            Shutdown::Write => rustix::net::Shutdown::Write,
            Shutdown::Both => rustix::net::Shutdown::Both,
        };
        Ok(splice.shut_down(&followed.client, how)?)
    }

    /// `SO_ERROR`.
    pub fn take_error(&self) -> Result<Option<Errno>, Errno> {
        match &*self.enter() {
            Some(splice) => Ok(splice.take_error()),
            None => Ok(self.socket.take_error().map_err(errno_of)?.map(errno_of)),
        }
    }
}

impl Drop for OwnedConnection {
    fn drop(&mut self) {
        let Some(Followed { client, candidate, key }) = &self.followed else { return };
        fork::unlist(*key);
        match &*self.enter() {
            Some(splice) => splice.leave(client, true),
            None => _ = candidate.leave(client, self.socket.as_fd()),
        }
    }
}
