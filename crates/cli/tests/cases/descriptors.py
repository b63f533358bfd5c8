"""Duplicating, closing and running out of descriptors."""

import ctypes
import fcntl
import os
import resource
import socket
import stat
import time
from errno import EAGAIN, EMFILE, ENOTSOCK, ENOTTY

from harness import (
    MOMENT,
    PATIENCE,
    Task,
    case,
    case_that_may_fall_back,
    connected,
    dial,
    epoll_of,
    errno_of,
    listen,
    main,
    raises,
    ready,
    same,
    soon,
    talk,
)

libc = ctypes.CDLL(None, use_errno=True)
CLOSE_RANGE_CLOEXEC = 4


def limit_descriptors(count):
    resource.setrlimit(resource.RLIMIT_NOFILE, (count, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))


def open_numbers():
    return [int(name) for name in os.listdir("/proc/self/fd")]


def hoard():
    taken = []
    while not errno_of(lambda: taken.append(os.open("/dev/null", os.O_RDONLY))):
        pass
    return taken


def survives(sweep):
    """Sweeps away every descriptor above a connection and its set. They, and new ones, must still work."""
    a, b = connected()
    poller, (c, d) = epoll_of(b), connected()
    poller.poll(0.001)
    fcntl.fcntl(d, fcntl.F_DUPFD, 200)
    d.close()
    sweep(100)
    same(c.recv(1), b"")
    soon(a.send, b"x")
    same((len(poller.poll(PATIENCE)), b.recv(1)), (1, b"x"))
    talk(*connected())


@case
def a_loop_that_closes_every_number_spares_the_rest():
    survives(lambda first: [libc.close(fd) for fd in range(first, max(open_numbers()) + 100)])


@case
def close_range_spares_the_rest():
    survives(lambda first: same(libc.close_range(first, -1, 0), 0))


@case
def closefrom_spares_the_rest():
    survives(libc.closefrom)


@case
def dup2_onto_every_open_number_spares_the_rest():
    def overwrite(first):
        null = os.open("/dev/null", os.O_WRONLY)
        for _ in range(3):
            for fd in (fd for fd in open_numbers() if fd >= first):
                same(os.dup2(null, fd), fd)
                assert stat.S_ISCHR(os.fstat(fd).st_mode)

    survives(overwrite)


@case
def close_range_can_mark_instead_of_closing():
    a, b = connected()
    b.set_inheritable(True)
    same(libc.close_range(3, -1, CLOSE_RANGE_CLOEXEC), 0)
    assert not b.get_inheritable()
    talk(a, b)


@case
def numbers_are_handed_out_lowest_first():
    server = listen()
    a, b = connected(server)
    poller = epoll_of(b)
    poller.poll(0.001)
    ready(a, seconds=0.001)
    same([server.fileno(), a.fileno(), b.fileno(), poller.fileno(), os.dup(0)], [3, 4, 5, 6, 7])


@case
def connections_take_one_of_the_program_s_numbers_each():
    server = listen()
    talk(*connected(server))
    numbers = [sock.fileno() for sock in [sock for _ in range(100) for sock in connected(server)]]
    same(numbers, list(range(numbers[0], numbers[0] + 200)))


@case
def a_file_that_takes_a_closed_socket_s_number_is_a_file():
    a, b = connected()
    number = b.fileno()
    b.close()
    files = [os.open("/dev/zero", os.O_RDONLY) for _ in range(3)]
    assert number in files
    same((os.read(number, 2), a.recv(1)), (bytes(2), b""))


@case
def dup2_over_a_socket_closes_it():
    (a, b), (out, into) = connected(), os.pipe()
    os.dup2(into, b.fileno())
    os.write(b.fileno(), b"pipe")
    same((a.recv(1), os.read(out, 9), errno_of(b.send, b"x")), (b"", b"pipe", ENOTSOCK))


@case
def duplicates_share_blocking_but_not_close_on_exec():
    _a, b = connected()
    copy = fcntl.fcntl(b, fcntl.F_DUPFD, 0)
    os.set_blocking(copy, False)
    same(
        (errno_of(os.read, b.fileno(), 1), os.get_inheritable(copy), b.get_inheritable()),
        (EAGAIN, True, False),
    )


@case
def a_duplicate_made_before_connect_is_connected_too():
    server, client = listen(), socket.socket()
    copy = client.dup()
    client.connect(server.getsockname())
    client.close()
    talk(copy, server.accept()[0])


@case
def a_duplicate_made_before_listen_accepts():
    server = socket.socket()
    copy = server.dup()
    server.bind(("127.0.0.1", 0))
    server.listen()
    server.close()
    talk(*connected(copy))


@case
def a_socket_looks_like_one():
    a, b = connected()
    assert stat.S_ISSOCK(os.fstat(a.fileno()).st_mode)
    assert os.fstat(a.fileno()).st_ino != os.fstat(b.fileno()).st_ino
    same(errno_of(os.get_terminal_size, a.fileno()), ENOTTY)
    found = socket.socket(fileno=os.dup(b.fileno()))
    same((found.family, found.type, found.proto), (socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP))


@case
def accept_without_a_descriptor_leaves_the_connection_waiting():
    server = listen()
    (a, b), client = connected(server), dial(server)
    ready(server)
    limit_descriptors(64)
    taken = hoard()
    with raises(EMFILE):
        server.accept()
    talk(a, b)
    os.close(taken.pop())
    talk(client, server.accept()[0])


@case
def waiting_needs_no_spare_descriptor():
    a, b = connected()
    poller = epoll_of(b)
    limit_descriptors(64)
    hoard()
    for wait in (lambda: b.recv(1, socket.MSG_PEEK), lambda: ready(b), lambda: poller.poll(PATIENCE)):
        # `soon` would need a descriptor to read /proc.
        Task(a.send, b"x", after=lambda: time.sleep(MOMENT))
        assert wait()
        same(b.recv(1), b"x")


@case_that_may_fall_back
def the_last_descriptors_still_make_a_connection():
    limit_descriptors(64)
    taken = hoard()
    for _ in range(3):
        os.close(taken.pop())
    talk(*connected())


@case
def a_raised_limit_can_be_used():
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    limit_descriptors(min(hard, 8192))
    a, b = connected()
    high = socket.socket(fileno=os.dup2(b.fileno(), min(hard, 8192) - 1))
    b.close()
    talk(a, high)


@case
def udp_and_unix_sockets_work_beside_tcp():
    (a, b), datagrams = connected(), socket.socket(type=socket.SOCK_DGRAM)
    datagrams.bind(a.getpeername())
    datagrams.connect(datagrams.getsockname())
    talk(datagrams, datagrams)
    talk(*socket.socketpair())
    talk(a, b)


main()
