//! What `net_memif` needs in order to outlive its peer.
//!
//! When the peer goes, the driver unmaps the rings on DPDK's interrupt thread, though another thread may be
//! reading them. So that thread is made to hold a lock whenever it works: it is given a descriptor that is
//! always readable, whose handler lets go of the lock, rests, and takes it again. A burst never waits for
//! the lock. The driver's client also dials only as it starts, so the same handler starts it anew.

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

use super::carrier::Carrier;
use super::check;
use super::spec::{Driver, Spec};

/// How long the interrupt thread rests. A handshake takes about eight of its turns at each end.
const REST_WHEN_UP: Duration = Duration::from_millis(20);
const REST_WHEN_DOWN: Duration = Duration::from_millis(2);

/// How often a client looks for its server, and how long it gives one that has picked up.
const REDIAL: Duration = Duration::from_millis(100);
const HANDSHAKE: Duration = Duration::from_secs(2);

/// A peer that has been stopped in mid-handshake can keep the interrupt thread for as long as it likes.
const CLOSING_PATIENCE: Duration = Duration::from_secs(1);

/// A port that the interrupt thread looks after.
pub(super) struct Ward {
    port: u16,
    carrier: Arc<Carrier>,
    /// When a client dials again, if its link is down then.
    dial_at: Option<Instant>,
}

static WARDS: RwLock<Vec<Ward>> = RwLock::new(Vec::new());

static FIRST_TURN: OnceLock<()> = OnceLock::new();

/// While this is held, no memif's link comes or goes.
pub(super) type Pass = RwLockReadGuard<'static, Vec<Ward>>;

/// Keeps out the interrupt thread and all bursts.
pub(super) struct Gate(RwLockWriteGuard<'static, Vec<Ward>>);

#[inline]
pub(super) fn try_pass() -> Option<Pass> {
    WARDS.try_read().ok()
}

impl Gate {
    /// Shuts the gate, having first put the interrupt thread behind it. DPDK must have started.
    pub(super) fn install() -> Result<Self, c_int> {
        static HANDLER: OnceLock<Result<(), c_int>> = OnceLock::new();
        let register = || {
            let always_readable = eventfd(1, EventfdFlags::CLOEXEC).map_err(|error| -error.raw_os_error())?;
            // SAFETY: DPDK has started, and the descriptor is never closed.
            check(unsafe { sys::tasio_call_when_readable(always_readable.into_raw_fd(), take_turn) })
        };
        (*HANDLER.get_or_init(register))?;
        FIRST_TURN.wait();
        Ok(Self::shut())
    }

    fn shut() -> Self {
        Self(WARDS.write().unwrap_or_else(PoisonError::into_inner))
    }

    /// Starts a port that has been set up. A client need not find its server yet.
    pub(super) fn admit(&mut self, spec: &Spec, port: u16, carrier: Arc<Carrier>) -> Result<(), c_int> {
        if is_server(spec) {
            // SAFETY: the gate keeps every other user of the port away.
            check(unsafe { sys::rte_eth_dev_start(port) })?;
        }
        self.0.push(Ward { port, carrier, dial_at: (!is_server(spec)).then(Instant::now) });
        Ok(())
    }
}

/// Hangs up. The port is never closed, since the driver would free a listener that is still being watched.
pub(super) fn dismiss(port: u16) {
    let deadline = Instant::now() + CLOSING_PATIENCE;
    while Instant::now() < deadline {
        if let Ok(mut wards) = WARDS.try_write() {
            wards.retain(|ward| ward.port != port);
            // SAFETY: the lock keeps every other user of the port away.
            unsafe { sys::rte_eth_dev_stop(port) };
            return;
        }
        thread::sleep(REST_WHEN_DOWN / 4);
    }
}

extern "C" fn take_turn(_: *mut c_void) {
    thread_local!(static HELD: Cell<Option<Gate>> = const { Cell::new(None) });
    FIRST_TURN.get_or_init(|| ());
    let mut gate = HELD.take().unwrap_or_else(Gate::shut);
    gate.0.iter_mut().for_each(Ward::tend);
    let all_up = gate.0.iter().all(|ward| ward.carrier.get().is_some());
    drop(gate);
    thread::sleep(if all_up { REST_WHEN_UP } else { REST_WHEN_DOWN });
    HELD.set(Some(Gate::shut()));
}

impl Ward {
    /// The gate is shut.
    fn tend(&mut self) {
        // SAFETY: the port is never closed.
        self.carrier.note(unsafe { sys::tasio_port_speed(self.port) });
        let (Some(dial_at), now) = (&mut self.dial_at, Instant::now()) else { return };
        if self.carrier.get().is_some() {
            *dial_at = now + REDIAL;
        } else if now >= *dial_at {
            // SAFETY: the gate keeps every other user of the port away.
            let answered = unsafe {
                sys::rte_eth_dev_stop(self.port);
                sys::rte_eth_dev_start(self.port) == 0
            };
            *dial_at = now + if answered { HANDSHAKE } else { REDIAL };
        }
    }
}

fn is_server(spec: &Spec) -> bool {
    spec.argument("role").is_some_and(|role| role.contains("server") || role.contains("master"))
}

/// The file that a server listens on, unless its socket is abstract.
pub(super) fn socket_file(spec: &Spec) -> Option<PathBuf> {
    let is_file = spec.driver == Driver::Memif
        && is_server(spec)
        && spec.argument("socket-abstract").is_some_and(|is| is.contains("no"));
    is_file.then(|| spec.argument("socket").unwrap_or("/run/memif.sock").into())
}

/// Removes the socket of a server that was killed. A live one refuses a datagram socket for its type, and
/// never hears of it.
pub(super) fn remove_stale_socket(spec: &Spec) {
    let Some(path) = socket_file(spec) else { return };
    let answer = UnixDatagram::unbound().and_then(|socket| socket.connect(&path));
    if answer.is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
        && fs::symlink_metadata(&path).is_ok_and(|file| file.file_type().is_socket())
    {
        let _ = fs::remove_file(path);
    }
}
