"""Programs that live through the death of the service. Each says when it is ready for the next event.

Usage: outage.py ROLE
"""

import os
import select
import signal
import socket
import struct
import sys
import time
from errno import ECONNRESET

sys.path.insert(0, os.path.join(os.path.dirname(__file__), "..", "cases"))
import harness as h  # noqa: E402


def await_event(word):
    print(word)
    signal.sigwait([signal.SIGUSR1])


def is_spliced(one, other):
    """Whether the kernel sends no segments for their messages, by its `tcpi_data_segs_out`."""

    def segments():
        return struct.unpack_from("I", one.getsockopt(socket.SOL_TCP, socket.TCP_INFO, 160), 156)[0]

    h.talk(one, other)
    before = segments()
    h.talk(one, other)
    return segments() == before


def spliced_pair(server=None):
    pair = h.connected(server)
    assert is_spliced(*pair)
    return pair


def blocked_calls_carry_on():
    server, bulk = h.listen(), h.payload(16 << 20)
    pairs = [spliced_pair(server) for _ in range(7)]
    ends, peers = zip(*pairs, strict=True)
    peers[6].send(b"sent before")
    poller = h.epoll_of(ends[3], events=select.EPOLLIN | select.EPOLLET)
    waits = [
        h.blocked(lambda: h.same(ends[0].recv(1), b"x")),
        h.blocked(lambda: h.same(h.ready(ends[1], select.POLLIN, 600), select.POLLIN)),
        h.blocked(lambda: h.same(select.select([ends[2]], [], [])[0], [ends[2]])),
        h.blocked(lambda: h.same(poller.poll(), [(ends[3].fileno(), select.EPOLLIN)])),
        h.blocked(lambda: h.same(ends[4].recv(1), b"")),
        h.blocked(ends[5].sendall, bulk),
    ]
    acceptor = h.blocked(server.accept)
    await_event("blocked")
    assert all(wait.is_alive() for wait in waits)
    for peer in peers[:4]:
        peer.send(b"x")
    peers[4].close()
    assert h.read_exactly(peers[5], len(bulk)) == bulk
    for wait in waits:
        wait.result()
    h.same([end.recv(99) for end in (*ends[1:4], ends[6])], [b"x", b"x", b"x", b"sent before"])
    for pair in pairs[:4] + pairs[5:]:
        h.talk(*pair)
    h.talk(h.dial(server), acceptor.result()[0])


def blocked_calls_fail():
    server = h.listen()
    pairs = [h.connected(server) for _ in range(6)]
    ends = [a for a, _ in pairs]
    pairs[5][1].send(b"sent in time")
    h.ready(ends[5])
    waits = [
        h.blocked(lambda: h.same(h.errno_of(ends[0].recv, 1), ECONNRESET)),
        h.blocked(lambda: h.same(h.errno_of(ends[1].sendall, bytes(64 << 20)), ECONNRESET)),
        h.blocked(lambda: h.same(h.ready(ends[2], 0, 600), select.POLLERR | select.POLLHUP)),
        h.blocked(select.select, [ends[3]], [], []),
        h.blocked(h.epoll_of(ends[4], events=select.EPOLLIN | select.EPOLLET).poll),
    ]
    acceptor = h.blocked(server.accept)
    print("blocked")
    for wait in waits:
        wait.result()
    h.same(ends[5].recv(99), b"sent in time")
    for sock in ends * 2:
        h.same(h.errno_of(sock.recv, 1), ECONNRESET)
    h.talk(h.dial(server), acceptor.result()[0])


def listener_across_services():
    server = h.listen()
    poller = h.epoll_of(server)

    def connect():
        client = h.soon(h.dial, server)
        h.same(len(poller.poll(h.PATIENCE)), 1)
        return is_spliced(client.result(), server.accept()[0])

    for turn in range(2):
        h.eventually(connect)
        await_event(f"accelerated {turn}")
        assert not connect()
        await_event(f"on the kernel {turn}")
    h.eventually(connect)


def fork_with_a_splice_after_the_outage():
    a, b = spliced_pair()
    b.send(b"unread")
    await_event("connected")
    h.reap(h.fork(lambda: (h.same(a.recv(99), b"unread"), h.talk(a, b), h.talk(*h.connected()))))
    h.talk(a, b)


def fork_after_the_outage():
    a, _b = h.connected()
    await_event("connected")
    h.reap(h.fork(lambda: (h.same(h.errno_of(a.recv, 1), ECONNRESET), h.talk(*h.connected()))))


def echo_for_ever():
    server = socket.create_server(("127.0.0.1", 7000))
    h.ready(server, seconds=0.001)
    print("listening")
    while True:
        h.Task(h.errno_of, h.echo, server.accept()[0])


def hold_everything():
    a, b = h.connected()
    h.stuff(a)
    h.dial(h.listen())
    h.epoll_of(b).poll(0)
    remote = socket.create_connection(("127.0.0.1", 7000))
    h.check_echo(remote)
    remote.send(bytes(100000))
    print("holding")
    time.sleep(600)


def talk_once():
    print("accelerated" if is_spliced(*h.connected()) else "on the kernel")


# This comes before any thread, since each must block it.
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
globals()[sys.argv[1]]()
