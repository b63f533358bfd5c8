"""One side of a connection between two hosts.

Usage: endings.py listen|connect ADDRESS ROLE
"""

import os
import select
import signal
import socket
import sys
import time
from errno import ECONNRESET, EPIPE, ETIMEDOUT

sys.path.insert(0, os.path.join(os.path.dirname(__file__), "..", "cases"))
from harness import (  # noqa: E402
    Task,
    echo,
    is_taken_over,
    payload,
    raises,
    read_exactly,
    read_to_end,
    ready,
    reset,
    same,
)

PORT = 7000
# More than the peer's first window, but no more than a socket holds.
QUEUED = payload(200000)


def ask_then_half_close(sock):
    sock.sendall(payload(1 << 20, 1))
    sock.shutdown(socket.SHUT_WR)
    same(read_to_end(sock), payload(1 << 20, 2))


def answer_after_the_end(sock):
    same(read_to_end(sock), payload(1 << 20, 1))
    sock.sendall(payload(1 << 20, 2))


def exit_with_data_queued(sock):
    sock.sendall(QUEUED)
    os._exit(0)


def die_with_data_queued(sock):
    if os.fork() == 0:
        sock.sendall(QUEUED)
        os.kill(os.getpid(), signal.SIGKILL)
    sock.close()
    # The test would end the child, once this process had.
    os.wait()


def read_late(sock):
    time.sleep(0.2)
    data = read_to_end(sock)
    same(len(data), len(QUEUED))
    same(data, QUEUED)


def linger_zero(sock):
    sock.recv(1)
    reset(sock)


def close_unread(sock):
    ready(sock)
    sock.close()


def expect_reset(sock):
    sock.send(b"x")
    with raises(ECONNRESET):
        sock.recv(1)


def close_at_once(sock):
    sock.close()


def write_after_the_end(sock):
    same((sock.recv(1), sock.send(b"x")), (b"", 1))
    same(ready(sock, 0), select.POLLERR | select.POLLHUP)
    with raises(EPIPE):
        sock.send(b"x")


def fill_the_window(sock):
    sock.sendall(payload(12 << 20))


def reopen_the_window(sock):
    time.sleep(0.5)
    same(read_to_end(sock), payload(12 << 20))


def expect_echo(sock):
    data = payload(2 << 20)
    Task(lambda: (sock.sendall(data), sock.shutdown(socket.SHUT_WR)))
    same(read_to_end(sock), data)


def go_quiet(sock):
    sock.send(b"x")
    signal.pause()


def await_the_cut(sock):
    """The test cuts the cable, and then says so."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    read_exactly(sock, 1)
    print("connected")
    signal.sigwait([signal.SIGUSR1])


def time_out_by_keepalive(sock):
    await_the_cut(sock)
    for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT):
        sock.setsockopt(socket.IPPROTO_TCP, option, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    with raises(ETIMEDOUT):
        sock.recv(1)


def time_out_unacknowledged(sock):
    await_the_cut(sock)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 300)
    sock.send(b"x")
    with raises(ETIMEDOUT):
        sock.recv(1)


def accept(address):
    if address == "both":
        server = socket.create_server(("::", PORT), family=socket.AF_INET6, dualstack_ipv6=True)
    else:
        server = socket.create_server((address, PORT), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    ready(server, seconds=0.001)
    print("listening")
    return server.accept()[0]


def warm_up(sock):
    """Trades a byte with the other side, until neither waits for its end to be taken over."""
    while True:
        ours = bytes([is_taken_over(sock) or "AWAIT_TAKEOVER" not in os.environ])
        sock.sendall(ours)
        if ours + read_exactly(sock, 1) == bytes([True, True]):
            return sock


ROLES = {"echo": echo, **globals()}
side, address, role = sys.argv[1:]
ROLES[role](warm_up(accept(address) if side == "listen" else socket.create_connection((address, PORT))))
