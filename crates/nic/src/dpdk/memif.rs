//! What `net_memif` needs in order to outlive its peer.
//!
//! When the peer goes, the driver unmaps the rings on DPDK's interrupt thread, though another thread may be reading
//! them. So the interrupt thread is made to hold a write lock whenever it works: it is given a descriptor that is
//! always readable, whose handler releases the lock, sleeps, and takes it again. A burst needs the read lock, and never
//! waits for it. The driver's client connects only as it starts, so the same handler restarts it to reconnect.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::os::fd::IntoRawFd;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixDatagram;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use rustix::event::{EventfdFlags, eventfd};
use tasio_dpdk_sys as sys;

use super::carrier::LinkState;
use super::check;
use super::spec::{DeviceSpec, DriverKind};

/// How long the interrupt thread sleeps without the lock. A handshake takes about eight such sleeps at each end.
const SLEEP_WHEN_UP: Duration = Duration::from_millis(20);
const SLEEP_WHEN_DOWN: Duration = Duration::from_millis(2);

/// How often a client tries to connect, and how long it allows for the handshake once a server has accepted.
const RECONNECT: Duration = Duration::from_millis(100);
const HANDSHAKE: Duration = Duration::from_secs(2);

/// How long closing waits for the lock. A peer that is stopped in mid-handshake can block the interrupt thread
/// indefinitely.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// A memif port, whose link the interrupt thread polls and reconnects.
pub(super) struct MemifPort {
    port: u16,
    carrier: Arc<LinkState>,
    /// For a client, when to connect again if its link is down then.
    connect_at: Option<Instant>,
}

static PORTS: RwLock<Vec<MemifPort>> = RwLock::new(Vec::new());

static HANDLER_HAS_RUN: OnceLock<()> = OnceLock::new();

/// The read lock. While it is held, no memif's link comes or goes.
pub(super) type BurstLock = RwLockReadGuard<'static, Vec<MemifPort>>;

/// The write lock, which excludes the interrupt thread and all bursts.
pub(super) struct WriteLock(RwLockWriteGuard<'static, Vec<MemifPort>>);

#[inline]
pub(super) fn try_read_lock() -> Option<BurstLock> {
    PORTS.try_read().ok()
}

impl WriteLock {
    /// Takes the lock, having first made the interrupt thread use it. DPDK must have started.
    pub(super) fn install() -> Result<Self, c_int> {
        static HANDLER: OnceLock<Result<(), c_int>> = OnceLock::new();
        let register = || {
            let always_readable = eventfd(1, EventfdFlags::CLOEXEC).map_err(|error| -error.raw_os_error())?;
            // SAFETY: DPDK has started, and the descriptor is never closed.
            check(unsafe { sys::tasio_call_when_readable(always_readable.into_raw_fd(), on_interrupt) })
        };
        (*HANDLER.get_or_init(register))?;
        HANDLER_HAS_RUN.wait();
        Ok(Self::acquire())
    }

    fn acquire() -> Self {
        Self(PORTS.write().unwrap_or_else(PoisonError::into_inner))
    }

    /// Starts a port that has been set up. A client need not find its server yet.
    pub(super) fn start_port(
        &mut self,
        spec: &DeviceSpec,
        port: u16,
        carrier: Arc<LinkState>,
    ) -> Result<(), c_int> {
        if is_server(spec) {
            // SAFETY: the lock keeps every other user of the port away.
            check(unsafe { sys::rte_eth_dev_start(port) })?;
        }
        self.0.push(MemifPort { port, carrier, connect_at: (!is_server(spec)).then(Instant::now) });
        Ok(())
    }
}

/// Stops a port. It is never closed, since the driver would free a listener that is still being watched.
pub(super) fn stop_port(port: u16) {
    let deadline = Instant::now() + CLOSE_TIMEOUT;
    while Instant::now() < deadline {
        if let Ok(mut ports) = PORTS.try_write() {
            ports.retain(|memif| memif.port != port);
            // SAFETY: the lock keeps every other user of the port away.
            unsafe { sys::rte_eth_dev_stop(port) };
            return;
        }
        thread::sleep(SLEEP_WHEN_DOWN / 4);
    }
}

extern "C" fn on_interrupt(_: *mut c_void) {
    thread_local!(static HELD: Cell<Option<WriteLock>> = const { Cell::new(None) });
    HANDLER_HAS_RUN.get_or_init(|| ());
    let mut write_lock = HELD.take().unwrap_or_else(WriteLock::acquire);
    write_lock.0.iter_mut().for_each(MemifPort::poll);
    let all_up = write_lock.0.iter().all(|memif| memif.carrier.get().is_some());
    drop(write_lock);
    thread::sleep(if all_up { SLEEP_WHEN_UP } else { SLEEP_WHEN_DOWN });
    HELD.set(Some(WriteLock::acquire()));
}

impl MemifPort {
    /// Polls the link, and reconnects a client whose link is down. The write lock must be held.
    fn poll(&mut self) {
        // SAFETY: the port is never closed.
        self.carrier.set(unsafe { sys::tasio_port_is_up(self.port) });
        let Some(connect_at) = &mut self.connect_at else { return };
        let now = Instant::now();
        if self.carrier.get().is_some() {
            *connect_at = now + RECONNECT;
        } else if now >= *connect_at {
            // SAFETY: the lock keeps every other user of the port away.
            let is_connected = unsafe {
                sys::rte_eth_dev_stop(self.port);
                sys::rte_eth_dev_start(self.port) == 0
            };
            *connect_at = now + if is_connected { HANDSHAKE } else { RECONNECT };
        }
    }
}

fn is_server(spec: &DeviceSpec) -> bool {
    spec.argument("role").is_some_and(|role| role.contains("server") || role.contains("master"))
}

/// The file that a server listens on, unless its socket is abstract.
pub(super) fn socket_file(spec: &DeviceSpec) -> Option<PathBuf> {
    let is_file = spec.driver == DriverKind::Memif
        && is_server(spec)
        && spec.argument("socket-abstract").is_some_and(|is| is.contains("no"));
    is_file.then(|| spec.argument("socket").unwrap_or("/run/memif.sock").into())
}

/// Removes the socket of a server that was killed. The test is to connect a datagram socket: a live server's socket
/// fails that with `EPROTOTYPE`, and the server does not notice.
pub(super) fn remove_stale_socket(spec: &DeviceSpec) {
    let Some(path) = socket_file(spec) else { return };
    let answer = UnixDatagram::unbound().and_then(|socket| socket.connect(&path));
    if answer.is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
        && fs::symlink_metadata(&path).is_ok_and(|file| file.file_type().is_socket())
    {
        let _ = fs::remove_file(path);
    }
}
