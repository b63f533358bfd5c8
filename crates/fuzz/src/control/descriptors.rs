//! Descriptors of every kind to show the service. Sockets are bound and connected on the loopback only.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::time::Duration;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use tasio_queues::control::SocketName;
use tasio_queues::{Blob, BlobFile};

use crate::input::Input;

fn socket(family: AddressFamily, kind: SocketType) -> io::Result<OwnedFd> {
    Ok(net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?)
}

/// The two ends of a control socket for a child. They block, which the service must not rely on.
pub(crate) fn control_pair() -> (OwnedFd, OwnedFd) {
    net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)
        .expect("descriptors")
}

/// A TCP socket as the library makes to stand for a connection.
pub(super) fn placeholder() -> io::Result<OwnedFd> {
    socket(AddressFamily::INET, SocketType::STREAM)
}

/// A TCP socket with a port of the kernel's choice.
fn bound(input: &mut Input<'_>) -> io::Result<OwnedFd> {
    let (v4, v6) = (Ipv4Addr::LOCALHOST, Ipv6Addr::LOCALHOST);
    let ip = input.pick(&[v4.into(), v4.into(), v6.into(), v4.to_ipv6_mapped().into()]);
    let address = SocketAddr::new(ip, 0);
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let fd = socket(family, SocketType::STREAM)?;
    net::bind(&fd, &address)?;
    Ok(fd)
}

pub(super) fn listener(input: &mut Input<'_>) -> io::Result<OwnedFd> {
    let fd = bound(input)?;
    net::listen(&fd, input.pick(&[8, 0, i32::MAX]))?;
    Ok(fd)
}

/// The connecting and the accepting end of a kernel connection.
pub(crate) fn connection() -> io::Result<[TcpStream; 2]> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    Ok([TcpStream::connect(listener.local_addr()?)?, listener.accept()?.0])
}

/// A socket's name, and the proof of holding it.
pub(super) fn show(socket: BorrowedFd<'_>) -> io::Result<(SocketName, OwnedFd)> {
    let name = SocketName {
        cookie: sockopt::socket_cookie(socket)?,
        local: net::getsockname(socket)?.try_into()?,
        remote: net::getpeername(socket).ok().flatten().map(SocketAddr::try_from).transpose()?,
    };
    let proof = epoll::create(CreateFlags::CLOEXEC)?;
    epoll::add(&proof, socket, EventData::new_u64(0), EventFlags::empty())?;
    Ok((name, proof))
}

/// A descriptor of any other kind, or both ends of something.
pub(super) fn any(input: &mut Input<'_>) -> io::Result<Vec<OwnedFd>> {
    fn both((first, second): (impl Into<OwnedFd>, impl Into<OwnedFd>)) -> Vec<OwnedFd> {
        vec![first.into(), second.into()]
    }
    Ok(match input.below(13) {
        0 | 1 => vec![placeholder()?],
        2 => vec![bound(input)?],
        3 => {
            let [stream, accepted] = connection()?;
            sockopt::set_socket_linger(&stream, Some(Duration::from_secs(input.pick(&[0, 1]))))?;
            both((stream, accepted))
        }
        4 => vec![UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?.into()],
        5 => both(io::pipe()?),
        6 => vec![memfd_create("passed", MemfdFlags::CLOEXEC)?],
        7 => vec![eventfd(0, EventfdFlags::CLOEXEC)?],
        8 => both(UnixStream::pair()?),
        9 => both(UnixDatagram::pair()?),
        10 => vec![socket(AddressFamily::UNIX, SocketType::SEQPACKET)?],
        11 => Vec::from_iter(BlobFile::create(&[0; Blob::MIN_LEN])),
        _ => both(control_pair()),
    })
}
