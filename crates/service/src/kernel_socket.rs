//! What the kernel says about a socket that a client has passed. The client's own word counts for nothing.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketType, ipproto, sockopt};
use tasio_control::discovery::namespace_of;
use tasio_slowpath::ListenRequest;

/// Linux's numbers for TCP's states.
const CLOSED: u8 = 7;
const LISTENING: u8 = 10;

/// The start of `struct tcp_info`.
#[derive(Default)]
#[repr(C)]
struct TcpInfo {
    state: u8,
    _rest_of_header: [u8; 7],
    _timers_and_sizes: [u32; 5],
    /// `tcpi_sacked`, in which a listener reports its backlog.
    backlog: u32,
}

/// Reads an option into a `T`, for which any bytes are a value.
fn option<T: Default>(socket: BorrowedFd<'_>, level: i32, name: i32) -> Option<T> {
    let mut value = T::default();
    let mut len = size_of::<T>().try_into().ok()?;
    // SAFETY: the kernel writes at most `len` bytes, and this module asks only for plain integers.
    let result =
        unsafe { libc::getsockopt(socket.as_raw_fd(), level, name, (&raw mut value).cast(), &mut len) };
    (result == 0).then_some(value)
}

/// A TCP socket of the service's own network namespace.
pub(crate) struct KernelSocket<'a> {
    fd: BorrowedFd<'a>,
    info: TcpInfo,
}

impl<'a> KernelSocket<'a> {
    pub(crate) fn inspect(fd: BorrowedFd<'a>, namespace: u64) -> Option<Self> {
        let is_tcp = sockopt::socket_protocol(fd) == Ok(Some(ipproto::TCP))
            && sockopt::socket_type(fd) == Ok(SocketType::STREAM);
        (is_tcp && namespace_of(fd) == namespace).then_some(())?;
        Some(Self { fd, info: option(fd, libc::IPPROTO_TCP, libc::TCP_INFO)? })
    }

    /// Its cookie, if it is unconnected, as the socket that stands for a connection is.
    pub(crate) fn placeholder_cookie(&self) -> Option<u64> {
        sockopt::socket_cookie(self.fd).ok().filter(|_| self.info.state == CLOSED)
    }

    pub(crate) fn address(&self) -> Option<SocketAddr> {
        net::getsockname(self.fd).ok()?.try_into().ok()
    }

    /// What it listens for, if it listens on every interface alike.
    pub(crate) fn listener(&self) -> Option<ListenRequest> {
        let interface: i32 = option(self.fd, libc::SOL_SOCKET, libc::SO_BINDTOIFINDEX)?;
        (self.info.state == LISTENING && interface == 0).then_some(())?;
        Some(ListenRequest {
            cookie: sockopt::socket_cookie(self.fd).ok()?,
            address: self.address()?,
            ipv6_only: sockopt::ipv6_v6only(self.fd).unwrap_or(false),
            backlog: self.info.backlog,
        })
    }
}

/// Whether the first member of this epoll set is the socket with this inode, which shows that whoever made the set has
/// held the socket. It is `None` if there is no `/proc` to ask.
pub(crate) fn is_proof_of(set: BorrowedFd<'_>, inode: u32, any_socket: BorrowedFd<'_>) -> Option<bool> {
    let kind = std::fs::read_link(format!("/proc/self/fd/{}", set.as_raw_fd())).ok()?;
    let sockets = rustix::fs::fstat(any_socket).ok()?.st_dev;
    // The kernel's own form of a device number has twenty bits for the minor.
    let member =
        format!(" ino:{inode:x} sdev:{:x}", rustix::fs::major(sockets) << 20 | rustix::fs::minor(sockets));
    let has_member = || {
        let info = BufReader::new(File::open(format!("/proc/self/fdinfo/{}", set.as_raw_fd())).ok()?);
        info.lines()
            .map_while(Result::ok)
            .find(|line| line.starts_with("tfd:"))
            .map(|line| line.ends_with(&member))
    };
    Some(kind.as_os_str() == "anon_inode:[eventpoll]" && has_member() == Some(true))
}

/// Whether this is a TCP socket with no connection to linger over.
pub(crate) fn closes_at_once(fd: BorrowedFd<'_>) -> bool {
    option(fd, libc::IPPROTO_TCP, libc::TCP_INFO)
        .is_some_and(|info: TcpInfo| [CLOSED, LISTENING].contains(&info.state))
}

/// Marks an end of a new socket pair as the service's. Returns false for any other descriptor.
///
/// A client ends when its socket hangs up, which it never would if the service held both ends. All
/// of the service's ends have names, so refusing any pair with a name rules that out.
pub(crate) fn claim_control_socket(fd: BorrowedFd<'_>) -> bool {
    let is_unnamed = |name: net::SocketAddrAny| {
        name.address_family() == AddressFamily::UNIX
            && name.addr_len() as usize == size_of::<libc::sa_family_t>()
    };
    let is_new = sockopt::socket_type(fd) == Ok(SocketType::SEQPACKET)
        && net::getsockname(fd).is_ok_and(is_unnamed)
        && net::getpeername(fd).is_ok_and(|name| name.is_some_and(is_unnamed));
    if is_new {
        // The kernel picks the name: see unix(7). A sandbox that forbids this must not break forks.
        let _ = net::bind(fd, &SocketAddrUnix::new_unnamed());
        let _ = sockopt::set_socket_passcred(fd, true);
    }
    is_new
}

/// A pidfd for the process that has connected a Unix socket.
pub(crate) fn peer_process(socket: BorrowedFd<'_>) -> io::Result<OwnedFd> {
    const SO_PEERPIDFD: i32 = 77;
    let fd = option(socket, libc::SOL_SOCKET, SO_PEERPIDFD).ok_or_else(io::Error::last_os_error)?;
    // SAFETY: the kernel has just opened it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

/// A socket's network namespace, and the user who made the user namespace that owns it. That user can forge any packet
/// and any socket there. It needs `CAP_NET_ADMIN`.
pub(crate) fn network_namespace(socket: BorrowedFd<'_>) -> Option<(OwnedFd, u32)> {
    const SIOCGSKNS: libc::Ioctl = 0x894c;
    let open = |from: BorrowedFd<'_>, request| {
        // SAFETY: these requests have no argument, and give a new descriptor.
        unsafe {
            Some(libc::ioctl(from.as_raw_fd(), request))
                .filter(|&fd| fd >= 0)
                .map(|fd| OwnedFd::from_raw_fd(fd))
        }
    };
    let network = open(socket, SIOCGSKNS)?;
    let users = open(network.as_fd(), libc::NS_GET_USERNS)?;
    let mut maker: libc::uid_t = 0;
    // SAFETY: this request writes one user id.
    let result = unsafe { libc::ioctl(users.as_raw_fd(), libc::NS_GET_OWNER_UID, &raw mut maker) };
    (result == 0).then_some((network, maker))
}

/// Whether this is a socket for `sock_diag`.
pub(crate) fn is_diag_socket(fd: BorrowedFd<'_>) -> bool {
    sockopt::socket_domain(fd) == Ok(AddressFamily::NETLINK)
        && sockopt::socket_protocol(fd) == Ok(Some(net::netlink::SOCK_DIAG))
}

/// Whether the peer of a Unix socket has yet to take something that was sent to it.
pub(crate) fn has_unread_output(socket: BorrowedFd<'_>) -> bool {
    let mut bytes = 0;
    // SAFETY: this request writes one `int`, or nothing if it fails.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
    // The kernel counts one byte for a message that is just being freed.
    bytes > 1
}
