//! Where the control socket is, who is at its other end, and which network namespace its two ends are in.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use tasio_queues::ABI_VERSION;

/// The variable that names the control socket, for every command and library.
pub const SOCKET_VARIABLE: &str = "TASIO_SOCKET";

/// The variable that `tasio enable` sets, to keep the libraries and the socket in programs whose environment is cleared.
pub const FOLLOW_VARIABLE: &str = "TASIO_FOLLOW_EXEC";

/// The socket of a service that serves the whole machine.
pub const SYSTEM_SOCKET: &str = "/run/tasio/tasio.sock";

/// The socket that the environment names, if it names one.
pub fn named_socket() -> Option<PathBuf> {
    std::env::var_os(SOCKET_VARIABLE).filter(|path| !path.is_empty()).map(PathBuf::from)
}

/// A file that belongs to a socket, and has its name with this ending.
pub fn beside(socket: &Path, ending: &str) -> PathBuf {
    let mut name = socket.as_os_str().to_owned();
    name.push(ending);
    name.into()
}

/// The directory of this user's own services. The service makes it, and checks who can write it.
pub fn user_directory() -> PathBuf {
    format!("/tmp/tasio-{}", rustix::process::geteuid().as_raw()).into()
}

/// The socket of this user's own service for this network namespace.
pub fn user_socket() -> PathBuf {
    user_directory().join(format!("net-{}.sock", own_namespace()))
}

/// A number for the calling thread's network namespace: its cookie, which needs no `/proc`, or before Linux 5.14
/// its inode.
pub fn own_namespace() -> u64 {
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None);
    match socket.map_or(0, |socket| namespace_of(socket.as_fd())) {
        0 => rustix::fs::stat("/proc/thread-self/ns/net").map_or(0, |namespace| namespace.st_ino),
        cookie => cookie,
    }
}

/// If this is [a user's own socket](user_socket), the second name that the system's socket has while its service is for
/// the same network namespace and of this release. A process can tell both from that without asking the service.
pub fn system_alias(socket: &Path) -> Option<PathBuf> {
    let (directory, name) = socket.to_str()?.strip_prefix("/tmp/tasio-")?.split_once("/net-")?;
    directory.parse::<u32>().ok()?;
    let namespace: u64 = name.strip_suffix(".sock")?.parse().ok()?;
    Some(Path::new(SYSTEM_SOCKET).with_file_name(format!("net-{namespace}.{ABI_VERSION}.alias")))
}

/// Whether this is such a name, of any namespace or release.
pub fn is_system_alias(path: &Path) -> bool {
    path.parent() == Path::new(SYSTEM_SOCKET).parent() && path.extension().is_some_and(|kind| kind == "alias")
}

/// The sockets at which to look for a service, in order. Naming a user's own socket, as `tasio run` does for its
/// program, does not keep a process from the system's service.
pub fn candidates() -> Vec<PathBuf> {
    match named_socket() {
        Some(named) => system_alias(&named).into_iter().chain([named]).collect(),
        None => vec![SYSTEM_SOCKET.into(), user_socket()],
    }
}

/// The bit of a control socket's mode which says that its service has no device and no rules, and splices. A process
/// then has nothing to ask before it connects, and can tell so while the service is paused.
pub const PASSIVE_MODE: u32 = 0o1000;

/// Whether the socket at this path has [`PASSIVE_MODE`].
pub fn is_passive(path: &Path) -> bool {
    rustix::fs::stat(path).is_ok_and(|file| file.st_mode & PASSIVE_MODE != 0)
}

/// Connects to a control socket, without waiting for the service.
pub fn connect(path: &Path) -> Result<OwnedFd, Errno> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
    net::connect(&socket, &SocketAddrUnix::new(path)?)?;
    Ok(socket)
}

/// The process at the other end of a Unix socket, as the kernel says.
#[derive(Clone, Copy, Debug)]
pub struct Credentials {
    /// Its id in the caller's pid namespace, unless it is outside that.
    pub pid: Option<u32>,
    /// Its user.
    pub user: u32,
}

impl Credentials {
    pub(crate) fn new(pid: i32, user: u32) -> Self {
        Self { pid: u32::try_from(pid).ok().filter(|&pid| pid != 0), user }
    }

    /// The process that connected or listened, and its effective user. This uses libc, since `rustix` cannot represent
    /// a pid of zero.
    pub fn of(socket: BorrowedFd<'_>) -> Result<Self, Errno> {
        let [pid, user, _group] = socket_option(socket, libc::SO_PEERCRED)?.map(u32::from_ne_bytes);
        Ok(Self::new(pid.cast_signed(), user))
    }
}

/// Whether the service that this socket has reached at `path` may see this process's traffic: only root's and the
/// user's own may.
pub fn is_trusted(socket: BorrowedFd<'_>, path: &Path) -> bool {
    Credentials::of(socket).is_ok_and(|peer| {
        peer.user == 0 || peer.user == rustix::process::geteuid().as_raw() || may_be_root(peer, path)
    })
}

/// In a user namespace, the host's root looks like any other user who has no number there. The path must then vouch for
/// the service: somebody has named or mounted it, and it is not in a directory that anyone can write.
fn may_be_root(peer: Credentials, path: &Path) -> bool {
    const OVERFLOW_USER: u32 = 65_534;
    let has_every_user = |map: String| map.split_whitespace().eq(["0", "0", "4294967295"]);
    let directory = || rustix::fs::stat(std::path::absolute(path).ok()?.parent()?).ok();
    peer.user == OVERFLOW_USER
        && system_alias(path).is_none()
        && directory().is_some_and(|directory| directory.st_mode & 0o022 == 0)
        && std::fs::read_to_string("/proc/self/uid_map").is_ok_and(|map| !has_every_user(map))
}

/// A number that is equal for the sockets of one network namespace. It is zero before Linux 5.14.
pub fn namespace_of(socket: BorrowedFd<'_>) -> u64 {
    const SO_NETNS_COOKIE: i32 = 71;
    socket_option(socket, SO_NETNS_COOKIE).map_or(0, |[cookie]| u64::from_ne_bytes(cookie))
}

/// Reads an option whose value has `COUNT` fields of `WIDTH` bytes each.
fn socket_option<const WIDTH: usize, const COUNT: usize>(
    socket: BorrowedFd<'_>,
    name: i32,
) -> Result<[[u8; WIDTH]; COUNT], Errno> {
    let mut value = [[0; WIDTH]; COUNT];
    let mut len = libc::socklen_t::try_from(size_of_val(&value)).map_err(|_| Errno::INVAL)?;
    let start = value.as_mut_ptr().cast();
    // SAFETY: the pointers are to `len` bytes, and to `len`.
    match unsafe { libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, name, start, &mut len) } {
        0 => Ok(value),
        _ => Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::INVAL)),
    }
}
