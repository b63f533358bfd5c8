"""select, poll and epoll."""

import asyncio
import fcntl
import os
import select
import socket
import time
from errno import EBADF, EEXIST, EINVAL, ELOOP, ENOENT
from select import EPOLLERR, EPOLLET, EPOLLEXCLUSIVE, EPOLLHUP, EPOLLIN, EPOLLONESHOT, EPOLLOUT, EPOLLRDHUP

from harness import (
    MOMENT,
    PATIENCE,
    Task,
    await_sleep,
    blocked,
    case,
    case_that_may_fall_back,
    case_with_no_splice,
    connected,
    dial,
    epoll_of,
    errno_of,
    eventually,
    fork,
    listen,
    main,
    payload,
    raises,
    read_exactly,
    ready,
    reap,
    reset,
    same,
    soon,
    stuff,
    talk,
)


def readable(*socks):
    return [(sock.fileno(), EPOLLIN) for sock in socks]


def with_a_byte():
    a, b = connected()
    a.send(b"x")
    ready(b)
    return a, b


@case
def every_kind_of_wait_wakes_for_a_socket_or_a_pipe():
    (a, b), (out, into) = connected(), os.pipe()
    poller, epoller = select.poll(), epoll_of(b, out)
    poller.register(b, select.POLLIN)
    poller.register(out, select.POLLIN)
    for wait in (
        lambda: select.select([b.fileno(), out], [], [])[0],
        lambda: list(dict(poller.poll())),
        lambda: list(dict(epoller.poll())),
    ):
        for source, sink in ((a.fileno(), b.fileno()), (into, out)):
            soon(os.write, source, b"x")
            same((wait(), os.read(sink, 9)), ([sink], b"x"))


@case
def every_kind_of_wait_lasts_its_timeout():
    _a, b = connected()
    for wait in (
        lambda: select.select([b], [], [], 0.04)[0],
        lambda: ready(b, seconds=0.04),
        lambda: epoll_of(b).poll(0.04),
    ):
        began = time.monotonic()
        assert not wait()
        assert time.monotonic() - began >= 0.04


@case
def a_closed_descriptor_fails_select_and_is_flagged_by_poll():
    _a, b = connected()
    with raises(EBADF):
        select.select([b, 50], [], [], 0)
    poller = select.poll()
    poller.register(b, select.POLLIN)
    poller.register(50, select.POLLIN)
    same(poller.poll(), [(50, select.POLLNVAL)])


@case
def poll_finds_one_among_hundreds():
    server, poller = listen(), select.poll()
    pairs = [connected(server) for _ in range(300)]
    for _, b in pairs:
        poller.register(b, select.POLLIN)
    soon(pairs[217][0].send, b"x")
    same(poller.poll(), readable(pairs[217][1]))


@case
def several_threads_poll_one_socket():
    a, b = connected()
    tasks = [Task(ready, b) for _ in range(24)]
    soon(a.send, b"x")
    same([task.result() for task in tasks], [select.POLLIN] * 24)


@case
def an_edge_comes_with_each_arrival_and_no_other_time():
    a, b = connected()
    poller = epoll_of(b, events=EPOLLIN | EPOLLET)
    for _ in range(3):
        a.send(b"x")
        same((poller.poll(PATIENCE), poller.poll(MOMENT)), (readable(b), []))


@case
def an_edge_comes_when_room_returns():
    a, b = connected()
    poller = epoll_of(a, events=EPOLLOUT | EPOLLET)
    a.setblocking(False)
    reader = Task(read_exactly, b, 32 << 20)
    left = 32 << 20
    while left:
        try:
            left -= a.send(bytes(min(left, 1 << 20)))
        except BlockingIOError:
            same(poller.poll(PATIENCE), [(a.fileno(), EPOLLOUT)])
    reader.result()


@case
def a_full_socket_is_not_writable_until_it_is_read():
    a, b = connected()
    total, poller = stuff(a), epoll_of(a, events=EPOLLOUT)
    soon(read_exactly, b, total)
    same(poller.poll(PATIENCE), [(a.fileno(), EPOLLOUT)])


@case_with_no_splice
def a_listener_gives_an_edge_for_each_connection():
    server = listen()
    poller, clients = epoll_of(server, events=EPOLLIN | EPOLLET), []
    for _ in range(3):
        clients.append(dial(server))
        same((poller.poll(PATIENCE), poller.poll(0)), (readable(server), []))


@case
def errors_are_reported_unasked_but_not_once_disarmed():
    a, b = with_a_byte()
    deaf, spent = epoll_of(b, events=0), epoll_of(b, events=EPOLLIN | EPOLLONESHOT)
    same(spent.poll(0), readable(b))
    reset(a)
    same((deaf.poll(PATIENCE), spent.poll(0)), ([(b.fileno(), EPOLLERR | EPOLLHUP)], []))


@case
def a_small_event_array_serves_everyone_in_turn():
    pairs, (out, into) = [with_a_byte() for _ in range(8)], os.pipe()
    os.write(into, b"x")
    poller = epoll_of(out, *(b for _, b in pairs))
    same(len({poller.poll(0, 1)[0][0] for _ in range(1000)}), 9)


@case
def a_wait_without_timeout_sees_a_pipe_that_was_just_written():
    (_a, b), (out, into) = connected(), os.pipe()
    poller = epoll_of(b, out)
    for _ in range(200):
        same(poller.poll(0), [])
        os.write(into, b"x")
        same((poller.poll(0), os.read(out, 1)), ([(out, EPOLLIN)], b"x"))


@case
def adding_a_ready_socket_wakes_a_thread_that_waits_on_an_empty_set():
    poller = select.epoll()
    waiter = blocked(poller.poll)
    _a, b = with_a_byte()
    poller.register(b, EPOLLIN)
    same(waiter.result(), readable(b))


@case
def changing_the_set_wakes_a_sleeping_thread():
    (_a, b), (_c, d), (out, into) = connected(), with_a_byte(), os.pipe()
    poller = epoll_of(b)
    os.write(into, b"x")
    for change, fd, events in (
        (poller.register, d.fileno(), EPOLLIN),
        (poller.register, out, EPOLLIN),
        (poller.modify, b.fileno(), EPOLLOUT),
    ):
        waiter = blocked(poller.poll)
        change(fd, events | EPOLLONESHOT)
        same(waiter.result(), [(fd, events)])


@case
def a_level_wakes_every_thread_on_the_set():
    a, b = connected()
    poller = epoll_of(b)
    waiters = [blocked(poller.poll) for _ in range(3)]
    a.send(b"x")
    same([waiter.result() for waiter in waiters], [readable(b)] * 3)


@case
def threads_that_share_a_set_never_get_the_same_one_shot():
    server = listen()
    pairs, busy = [connected(server) for _ in range(8)], set()
    poller = epoll_of(*(b for _, b in pairs), events=EPOLLIN | EPOLLONESHOT)

    def work():
        while True:
            for fd, _ in poller.poll(-1, 2):
                assert fd not in busy
                busy.add(fd)
                os.write(fd, os.read(fd, 99))
                busy.remove(fd)
                poller.modify(fd, EPOLLIN | EPOLLONESHOT)

    def ask(sock):
        for number in range(400):
            sock.send(b"%d" % number)
            same(sock.recv(99), b"%d" % number)

    for _ in range(4):
        Task(work)
    for task in [Task(ask, a) for a, _ in pairs]:
        task.result()


@case
def exclusive_waiters_between_them_accept_everything():
    server, accepted = listen(), []
    server.setblocking(False)

    def work(poller):
        while poller.poll():
            errno_of(lambda: accepted.append(server.accept()[0]))

    for _ in range(4):
        Task(work, epoll_of(server, events=EPOLLIN | EPOLLEXCLUSIVE))
    clients = [dial(server) for _ in range(100)]
    eventually(lambda: len(accepted) == len(clients))


@case
def an_exclusive_event_goes_to_a_set_that_is_waited_on():
    server = listen()
    sets = [epoll_of(server, events=EPOLLIN | EPOLLEXCLUSIVE) for _ in range(3)]
    for poller in sets:
        waiter, client = blocked(poller.poll), dial(server)
        same(waiter.result(), readable(server))
        talk(client, server.accept()[0])


@case
def epoll_ctl_refuses_what_linux_refuses():
    a, b = connected()
    poller = epoll_of(b)
    same(errno_of(poller.register, b), EEXIST)
    same((errno_of(poller.modify, a, EPOLLIN), errno_of(poller.unregister, a)), (ENOENT, ENOENT))
    same(errno_of(poller.modify, b, EPOLLIN | EPOLLEXCLUSIVE), EINVAL)
    same(errno_of(poller.register, a, EPOLLRDHUP | EPOLLEXCLUSIVE), EINVAL)
    poller.register(a, EPOLLIN | EPOLLEXCLUSIVE)
    same(errno_of(poller.modify, a, EPOLLIN), EINVAL)
    same(errno_of(poller.register, poller), EINVAL)
    outer = epoll_of(poller)
    same(errno_of(poller.register, outer), ELOOP)


@case
def nested_sets_follow_the_innermost_socket():
    a, b = connected()
    inner = epoll_of(b)
    middle = epoll_of(inner)
    outer = epoll_of(middle)
    for _ in range(3):
        soon(a.send, b"x")
        same(
            (outer.poll(PATIENCE), outer.poll(0), inner.poll(0)),
            (readable(middle), readable(middle), readable(b)),
        )
        b.recv(1)
        same(outer.poll(0), [])


@case
def a_set_nested_while_empty_follows_later_sockets():
    inner = select.epoll()
    outer = epoll_of(inner, events=EPOLLIN | EPOLLET)
    a, b = connected()
    inner.register(b, EPOLLIN | EPOLLET)
    for _ in range(3):
        soon(a.send, b"x")
        same((outer.poll(PATIENCE), inner.poll(0)), (readable(inner), readable(b)))


@case
def a_set_can_be_polled_and_selected():
    a, b = connected()
    poller = epoll_of(b)
    for wait in (
        lambda seconds: ready(poller, seconds=seconds),
        lambda seconds: select.select([poller], [], [], seconds)[0],
    ):
        assert not wait(0)
        soon(a.send, b"x")
        assert wait(PATIENCE) and wait(0)
        b.recv(1)
        assert not wait(0)


@case
def a_duplicate_of_a_set_is_the_same_set():
    first = select.epoll()
    second = select.epoll.fromfd(os.dup(first.fileno()))
    a, b = connected()
    first.register(b, EPOLLIN)
    first.close()
    soon(a.send, b"x")
    same(second.poll(PATIENCE), readable(b))


@case
def one_socket_wakes_forty_sets():
    a, b = connected()
    sets = [epoll_of(b, events=EPOLLIN | EPOLLET) for _ in range(40)]
    for _ in range(2):
        waiters = [Task(poller.poll) for poller in sets]
        soon(a.send, b"x")
        same([waiter.result() for waiter in waiters], [readable(b)] * 40)


@case
def sets_come_and_go_without_limit():
    a, b = connected()
    for _ in range(1500):
        with epoll_of(b) as poller:
            a.send(b"x")
            same((poller.poll(PATIENCE), b.recv(1)), (readable(b), b"x"))


@case
def a_registration_lasts_until_the_last_duplicate_closes():
    _a, b = with_a_byte()
    poller, copy, expected = epoll_of(b), b.dup(), readable(b)
    b.close()
    same(poller.poll(0), expected)
    copy.close()
    same(poller.poll(0), [])


@case
def a_reused_number_starts_unregistered():
    server = listen()
    poller = select.epoll()
    for _ in range(3):
        a, b = connected(server)
        poller.register(b, EPOLLIN)
        same(poller.poll(0), [])
        a.close()
        same(poller.poll(PATIENCE), readable(b))
        b.close()


@case
def a_socket_registered_before_listen_is_watched():
    server = socket.socket()
    server.bind(("127.0.0.1", 0))
    poller = epoll_of(server)
    server.listen()
    client = soon(dial, server)
    same(poller.poll(PATIENCE), readable(server))
    talk(client.result(), server.accept()[0])


@case
def a_forked_child_waits_on_the_inherited_set():
    a, b = connected()
    poller = epoll_of(b)
    child = fork(lambda: same(poller.poll(PATIENCE), readable(b)))
    await_sleep(child)
    a.send(b"x")
    reap(child)
    same(poller.poll(0), readable(b))


@case_that_may_fall_back
def a_refused_connection_wakes_its_set():
    with listen() as gone:
        address = gone.getsockname()
    client = socket.socket()
    client.setblocking(False)
    poller = epoll_of(client, events=EPOLLOUT | EPOLLET)
    poller.poll(0)
    client.connect_ex(address)
    same(poller.poll(PATIENCE), [(client.fileno(), EPOLLOUT | EPOLLERR | EPOLLHUP)])


@case
def select_takes_high_descriptors_and_both_directions():
    _a, b = with_a_byte()
    high = fcntl.fcntl(b, fcntl.F_DUPFD, 1000)
    same(select.select([high], [high], [high], 0), ([high], [high], []))


@case
def asyncio_serves_many_clients():
    async def serve(reader, writer):
        writer.write(await reader.read())
        await writer.drain()
        writer.close()

    async def ask(address, data):
        reader, writer = await asyncio.open_connection(*address)
        writer.write(data)
        writer.write_eof()
        same(await reader.read(), data)

    async def run():
        address = (await asyncio.start_server(serve, "127.0.0.1", 0)).sockets[0].getsockname()
        await asyncio.gather(*(ask(address, payload(200000, seed)) for seed in range(40)))

    asyncio.run(run())


main()
