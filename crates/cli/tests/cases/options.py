"""Addresses, listening and socket options."""

import fcntl
import os
import select
import signal
import socket
import struct
import time
from errno import (
    EADDRINUSE,
    EAGAIN,
    ECONNREFUSED,
    ECONNRESET,
    EINVAL,
    EISCONN,
    ENOENT,
    ENOPROTOOPT,
    ETIMEDOUT,
)
from socket import AF_INET6, IPPROTO_IP, IPPROTO_IPV6, IPPROTO_TCP, SOL_SOCKET

from harness import (
    MOMENT,
    STACK,
    blocked,
    case,
    case_that_may_fall_back,
    case_with_no_splice,
    connected,
    dial,
    errno_of,
    eventually,
    listen,
    main,
    raises,
    read_exactly,
    read_to_end,
    ready,
    reset,
    same,
    soon,
    stuff,
    talk,
)

ESTABLISHED, FIN_WAIT2, CLOSE, CLOSE_WAIT, LISTEN = 1, 5, 7, 8, 10
TIMEOUT = struct.pack("ll", 7, 500000)
INHERITED = [
    (SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (SOL_SOCKET, socket.SO_RCVLOWAT, 2),
    (SOL_SOCKET, socket.SO_OOBINLINE, 1),
    (SOL_SOCKET, socket.SO_RCVBUF, 50000),
    (SOL_SOCKET, socket.SO_SNDBUF, 60000),
    (SOL_SOCKET, socket.SO_RCVTIMEO, TIMEOUT),
    (SOL_SOCKET, socket.SO_SNDTIMEO, TIMEOUT),
    (SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 3)),
    (SOL_SOCKET, socket.SO_REUSEADDR, 1),
    (IPPROTO_TCP, socket.TCP_NODELAY, 1),
    (IPPROTO_TCP, socket.TCP_KEEPIDLE, 77),
    (IPPROTO_TCP, socket.TCP_KEEPINTVL, 11),
    (IPPROTO_TCP, socket.TCP_KEEPCNT, 3),
    (IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 9000),
]


def values(sock):
    return {(level, name): sock.getsockopt(level, name, 16) for level, name, _ in INHERITED}


def configured(sock):
    for option in INHERITED:
        sock.setsockopt(*option)
    return sock


def state(sock):
    return sock.getsockopt(IPPROTO_TCP, socket.TCP_INFO, 1)[0]


def names_agree(a, b):
    same((a.getsockname(), a.getpeername()), (b.getpeername(), b.getsockname()))
    talk(a, b)


@case
def options_read_back_wherever_they_were_set():
    expected, server, client = (
        values(configured(socket.socket())),
        configured(listen()),
        configured(socket.socket()),
    )
    client.connect(server.getsockname())
    for sock in (client, server.accept()[0], *map(configured, connected())):
        same(values(sock), expected)


@case_with_no_splice
def an_inherited_option_can_be_turned_off():
    _a, b = connected(configured(listen()))
    for level, name, off in (
        (SOL_SOCKET, socket.SO_LINGER, bytes(8)),
        (SOL_SOCKET, socket.SO_RCVTIMEO, bytes(16)),
        (IPPROTO_TCP, socket.TCP_NODELAY, bytes(4)),
    ):
        b.setsockopt(level, name, off)
        same(b.getsockopt(level, name, 4), bytes(4))


@case
def wrong_options_get_linux_s_errors():
    a, _b = connected()
    same(errno_of(a.setsockopt, IPPROTO_TCP, 999, 1), ENOPROTOOPT)
    same(errno_of(a.getsockopt, SOL_SOCKET, 999), ENOPROTOOPT)
    same(errno_of(a.setsockopt, IPPROTO_TCP, socket.TCP_KEEPIDLE, 0), EINVAL)
    same(errno_of(a.setsockopt, SOL_SOCKET, socket.SO_LINGER, 1), EINVAL)


@case
def a_connected_socket_cannot_start_again():
    server = listen()
    for sock in connected(server):
        same(errno_of(sock.connect, server.getsockname()), EISCONN)
        same(errno_of(sock.bind, ("127.0.0.1", 0)), EINVAL)
        same(errno_of(sock.listen), EINVAL)
        same(sock.getsockopt(SOL_SOCKET, socket.SO_ACCEPTCONN), 0)


@case
def a_cork_holds_bytes_until_it_is_pulled():
    def attempt():
        a, b = connected()
        a.setsockopt(IPPROTO_TCP, socket.TCP_CORK, 1)
        began = time.monotonic()
        a.send(b"ab")
        a.send(b"cd")
        was_held = not ready(b, seconds=MOMENT)
        a.setsockopt(IPPROTO_TCP, socket.TCP_CORK, 0)
        same(read_exactly(b, 4), b"abcd")
        # A cork gives way by itself after 200 ms, so a slower attempt shows nothing, and is repeated.
        is_conclusive = time.monotonic() - began < 0.19
        # A splice has no segments to save, and shows its bytes at once.
        assert was_held or not is_conclusive or STACK == "spliced"
        return is_conclusive

    eventually(attempt)


@case
def a_forgotten_cork_gives_way():
    a, b = connected()
    a.setsockopt(IPPROTO_TCP, socket.TCP_CORK, 1)
    for _ in range(2):
        a.send(b"x")
        same(b.recv(1), b"x")


@case
def the_low_water_mark_holds_back_poll_and_read():
    a, b = connected()
    b.setsockopt(SOL_SOCKET, socket.SO_RCVLOWAT, 4)
    a.send(b"ab")
    assert not ready(b, seconds=MOMENT)
    soon(a.send, b"cdef")
    same(b.recv(9), b"abcdef")


@case
def small_buffers_hold_little():
    server, client = listen(), socket.socket()
    server.setsockopt(SOL_SOCKET, socket.SO_RCVBUF, 8192)
    client.setsockopt(SOL_SOCKET, socket.SO_SNDBUF, 8192)
    client.connect(server.getsockname())
    peer, total = server.accept()[0], stuff(client)
    assert 8192 <= total < 200000, total
    read_exactly(peer, total)


@case
def the_buffers_hold_what_they_claim_to():
    a, _b = connected()
    a.setsockopt(SOL_SOCKET, socket.SO_SNDBUF, 200000)
    assert stuff(a) >= 200000


@case
def linger_waits_for_the_peer_to_take_everything():
    a, b = connected()
    a.setsockopt(SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 5))
    total = stuff(a)
    closer = blocked(a.close)
    same(len(read_to_end(b)), total)
    closer.result()


@case
def the_user_timeout_ends_a_stalled_connection():
    a, _b = connected()
    a.setsockopt(IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 300)
    with raises(ETIMEDOUT):
        a.sendall(bytes(64 << 20))


@case
def deferred_accept_waits_for_the_first_byte():
    server = listen()
    server.setsockopt(IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, 30)
    client = dial(server)
    assert not ready(server, seconds=0.1)
    soon(client.send, b"x")
    same(server.accept()[0].recv(1, socket.MSG_DONTWAIT), b"x")


@case
def tcp_info_follows_the_state():
    server = listen()
    a, b = connected(server)
    same([state(server), state(a), state(b)], [LISTEN, ESTABLISHED, ESTABLISHED])
    assert a.getsockopt(IPPROTO_TCP, socket.TCP_MAXSEG) > 536
    a.shutdown(socket.SHUT_WR)
    eventually(lambda: (state(a), state(b)) == (FIN_WAIT2, CLOSE_WAIT))
    reset(b)
    eventually(lambda: state(a) == CLOSE)


@case_with_no_splice
def tcp_info_counts_a_listener_s_queue():
    server = listen(backlog=9)
    clients = [dial(server) for _ in range(3)]
    eventually(
        lambda: struct.unpack_from("II", server.getsockopt(IPPROTO_TCP, socket.TCP_INFO, 32), 24) == (len(clients), 9)
    )


def congestion(sock):
    return sock.getsockopt(IPPROTO_TCP, socket.TCP_CONGESTION, 16).rstrip(b"\0")


@case
def a_congestion_control_can_be_chosen_before_and_after_connecting():
    for name in [b"reno"] if STACK != "unspliced" else [b"reno", b"cubic", b"dctcp", b"dctcp-rate", b"timely"]:
        server, client = listen(), socket.socket()
        for sock in (server, client):
            sock.setsockopt(IPPROTO_TCP, socket.TCP_CONGESTION, name)
            same(congestion(sock), name)
        client.connect(server.getsockname())
        accepted = server.accept()[0]
        same((congestion(client), congestion(accepted)), (name, name))
        talk(client, accepted)
        client.setsockopt(IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
        with raises(ENOENT):
            client.setsockopt(IPPROTO_TCP, socket.TCP_CONGESTION, b"unheard-of")
        same(congestion(client), b"reno")
        talk(client, accepted)


@case_that_may_fall_back
def options_that_only_the_kernel_has_still_take_effect():
    server, client = listen(), socket.socket()
    client.setsockopt(IPPROTO_TCP, socket.TCP_MAXSEG, 600)
    client.setsockopt(IPPROTO_IP, socket.IP_TTL, 5)
    client.connect(server.getsockname())
    peer = server.accept()[0]
    assert peer.getsockopt(IPPROTO_TCP, socket.TCP_MAXSEG) <= 600
    talk(client, peer)


@case_that_may_fall_back
def fast_open_connects_as_it_sends():
    server, client = listen(), socket.socket()
    client.sendto(b"hello", socket.MSG_FASTOPEN, server.getsockname())
    same(server.accept()[0].recv(9), b"hello")


@case_that_may_fall_back
def a_socket_that_asks_for_sigio_gets_it():
    server, client, caught = listen(), socket.socket(), []
    signal.signal(signal.SIGIO, lambda *_: caught.append(True))
    fcntl.fcntl(client, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(client, fcntl.F_SETFL, os.O_ASYNC)
    client.connect(server.getsockname())
    peer = server.accept()[0]
    caught.clear()
    peer.send(b"x")
    eventually(lambda: caught)


@case
def a_bound_client_keeps_its_address():
    server, client = listen("0.0.0.0"), socket.socket()
    client.bind(("127.0.0.7", 0))
    name = client.getsockname()
    client.connect(("127.0.0.9", server.getsockname()[1]))
    peer, seen = server.accept()
    same((seen, peer.getsockname()[0]), (name, "127.0.0.9"))
    names_agree(client, peer)


@case
def connecting_to_any_address_means_this_host():
    a, b = connected(listen("0.0.0.0"))
    same(a.getpeername()[0], "127.0.0.1")
    names_agree(a, b)


@case
def ipv6_works():
    a, b = connected(listen("::1"))
    same((a.getsockname()[0], b.getsockopt(SOL_SOCKET, socket.SO_DOMAIN)), ("::1", AF_INET6))
    names_agree(a, b)


@case
def a_dual_stack_listener_sees_ipv4_as_mapped():
    server = listen("::", dualstack_ipv6=True)
    for host, seen in (("127.0.0.1", "::ffff:127.0.0.1"), ("::1", "::1")):
        client = socket.create_connection((host, server.getsockname()[1]))
        peer, address = server.accept()
        same((address[:2], peer.getsockname()[0]), ((seen, client.getsockname()[1]), seen))
        talk(client, peer)


@case
def an_ipv6_socket_reaches_an_ipv4_listener():
    server, client = listen(), socket.socket(AF_INET6)
    client.connect(("::ffff:127.0.0.1", server.getsockname()[1]))
    peer, address = server.accept()
    same((address[0], client.getsockname()[0]), ("127.0.0.1", "::ffff:127.0.0.1"))
    talk(client, peer)


@case_that_may_fall_back
def a_listener_refuses_other_families_and_addresses():
    only_six, one_address = listen("::"), listen("127.0.0.2")
    same(only_six.getsockopt(IPPROTO_IPV6, socket.IPV6_V6ONLY), 1)
    for server in (only_six, one_address):
        talk(*connected(server))
        same(socket.socket().connect_ex(("127.0.0.1", server.getsockname()[1])), ECONNREFUSED)


@case
def each_family_has_its_own_listener_on_one_port():
    six = listen("::")
    four = socket.create_server(("0.0.0.0", six.getsockname()[1]))
    names_agree(*connected(six))
    names_agree(*connected(four))


@case_that_may_fall_back
def a_port_is_taken_until_its_listener_closes():
    server = listen()
    address, (a, b) = server.getsockname(), connected(server)
    with raises(EADDRINUSE):
        socket.create_server(address)
    server.close()
    same(socket.socket().connect_ex(address), ECONNREFUSED)
    talk(*connected(socket.create_server(address)))
    talk(a, b)


@case
def reuseport_spreads_connections_and_survives_a_close():
    first = listen(reuse_port=True)
    second = socket.create_server(first.getsockname(), reuse_port=True)
    clients = [dial(first) for _ in range(40)]
    eventually(lambda: len(select.select([first, second], [], [], 0)[0]) == 2)
    first.close()
    eventually(lambda: ECONNRESET in [errno_of(client.recv, 1, socket.MSG_DONTWAIT) for client in clients])
    second.setblocking(False)
    while errno_of(second.accept) != EAGAIN:
        pass
    second.setblocking(True)
    for _ in range(10):
        talk(*connected(second))


@case_that_may_fall_back
def connections_beyond_the_backlog_wait_their_turn():
    server, clients = listen(backlog=2), [socket.socket() for _ in range(5)]
    for client in clients:
        client.setblocking(False)
        client.connect_ex(server.getsockname())
    same({server.accept()[1] for _ in clients}, {client.getsockname() for client in clients})


main()
