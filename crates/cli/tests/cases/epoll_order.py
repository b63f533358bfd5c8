"""epoll reports sockets in the order in which they became ready, and gives one edge for each event."""

import os
import random
import socket
from select import EPOLLET, EPOLLIN, EPOLLOUT

from harness import ON_KERNEL, STACK, case, connected, dial, epoll_of, eventually, listen, main, ready, same, talk


def pairs(count):
    server = listen()
    made = [connected(server) for _ in range(count)]
    for near, far in made:
        near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # The host's own choice might pace what is sent.
        near.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
        talk(near, far)
    return made


def deliver(near, far):
    near.send(b"x")
    assert ready(far)


def reported(poller, seconds=0):
    return [number for number, _ in poller.poll(seconds, 1024)]


def numbers(*socks):
    return [sock.fileno() for sock in socks]


def settle():
    """Lets the service mark what it has delivered, which it does by the time that it answers."""
    if not ON_KERNEL:
        connected()


@case
def sockets_come_in_order_of_arrival():
    made = pairs(200)
    for mode in (0, EPOLLET):
        poller = epoll_of(*(far for _, far in made), events=EPOLLIN | mode)
        for seed in range(3):
            random.Random(seed).shuffle(made)
            for near, far in made:
                deliver(near, far)
            settle()
            same(reported(poller), numbers(*(far for _, far in made)))
            for _, far in made:
                far.recv(1)
            same(reported(poller), [])


@case
def writes_that_follow_each_other_at_once_keep_their_order():
    made = pairs(8)
    # Segments of different connections may pass each other on their way.
    in_order = sorted if os.environ.get("STACK") == "unspliced" else list
    poller = epoll_of(*(far for _, far in made), events=EPOLLIN | EPOLLET)
    for seed in range(200):
        random.Random(seed).shuffle(made)
        for near, _ in made:
            near.send(b"x")
        found = []
        while len(found) < len(made):
            found += reported(poller, 10)
        same(in_order(found), in_order(numbers(*(far for _, far in made))))
        for _, far in made:
            far.recv(1)


@case
def a_busy_socket_keeps_its_first_place_and_costs_no_other_its_own():
    (a, first), (b, second), (c, third) = reversed(pairs(3))
    poller = epoll_of(third, second, first)
    deliver(a, first)
    for _ in range(5000):
        a.send(b"x")
        first.send(b"y")
    deliver(b, second)
    deliver(c, third)
    deliver(a, first)
    settle()
    same(reported(poller), numbers(first, second, third))


@case
def a_socket_that_is_added_ready_comes_after_those_before():
    (a, first), (b, second), (c, third) = pairs(3)
    deliver(b, second)
    poller = epoll_of(first, third)
    deliver(a, first)
    settle()
    poller.register(second, EPOLLIN)
    deliver(c, third)
    settle()
    same(reported(poller), numbers(first, second, third))
    poller.unregister(first)
    poller.register(first, EPOLLIN)
    same(reported(poller), numbers(second, third, first))


@case
def a_listener_takes_its_place_among_connections():
    server = listen()
    (a, first), (b, second) = connected(server), connected(server)
    poller = epoll_of(server, second, first)
    deliver(a, first)
    settle()
    _client = dial(server)
    assert ready(server)
    settle()
    deliver(b, second)
    settle()
    order = reported(poller)
    # The kernel does not say when its own events came, so they go before or after the spliced ones.
    assert order == numbers(first, server, second) or STACK == "spliced" and order == numbers(first, second, server)


@case
def data_that_races_a_registration_gives_one_edge():
    near, far = connected()
    for _ in range(2000):
        near.send(b"x")
        with epoll_of(far, events=EPOLLIN | EPOLLET) as poller:
            same(reported(poller, 10), numbers(far))
            far.send(b"y")
            near.recv(1)
            same(reported(poller), [])
            far.recv(1)


@case
def a_new_low_water_mark_that_is_met_gives_an_edge():
    near, far = connected()
    poller = epoll_of(far, events=EPOLLIN | EPOLLET)
    near.send(b"abc")
    same(reported(poller, 10), numbers(far))
    far.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 3)
    same(reported(poller), numbers(far))
    same(reported(poller), [])


@case
def opening_gives_one_edge():
    server = listen()
    for _ in range(200):
        with socket.socket() as near:
            near.setblocking(False)
            near.connect_ex(server.getsockname())
            with epoll_of(near, events=EPOLLIN | EPOLLOUT | EPOLLET) as poller:
                same(poller.poll(10), [(near.fileno(), EPOLLOUT)])
                with server.accept()[0]:
                    same(reported(poller), [])


@case
def a_socket_in_dozens_of_sets_gives_each_one_edge():
    near, far = connected()
    pollers = [epoll_of(far, events=EPOLLIN | EPOLLET) for _ in range(30)]
    deliver(near, far)
    for poller in pollers:
        eventually(lambda poller=poller: reported(poller))
    same([reported(poller, 0.003) for poller in pollers], [[]] * 30)


main()
