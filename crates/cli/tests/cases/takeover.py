"""Connections that are taken over, given back and taken over again. These cases hold under both policies."""

import ctypes
import fcntl
import os
import resource
import select
import signal
import socket
import struct
import subprocess
import termios
import time
from errno import EADDRINUSE, EAGAIN
from socket import IPPROTO_TCP, SOL_SOCKET

from harness import (
    MOMENT,
    ON_KERNEL,
    PATIENCE,
    STACK,
    WITHOUT_TASIO,
    Task,
    await_sleep,
    blocked,
    case,
    case_that_may_fall_back,
    connected,
    echo,
    epoll_of,
    eventually,
    fork,
    give,
    int_ioctl,
    listen,
    main,
    payload,
    python,
    raises,
    read_exactly,
    read_to_end,
    ready,
    reap,
    same,
    stuff,
    take,
    talk,
)

# One that trades small messages is accelerated within this many exchanges.
EXCHANGES = 100


def kernel_table():
    with open("/proc/net/tcp") as table:
        return [line.split() for line in table][1:]


def is_spliced(sock):
    """The socket at a spliced connection's number is unconnected, so the kernel does not list it."""
    return os.readlink(f"/proc/self/fd/{sock.fileno()}") not in {f"socket:[{row[9]}]" for row in kernel_table()}


def exchange(near, far=None, count=EXCHANGES):
    """Without `far`, the other end echoes by itself."""
    for _ in range(count):
        near.sendall(b"?")
        if far:
            far.sendall(far.recv(1))
        same(near.recv(1), b"?")


def echo_times(sock, count):
    for _ in range(count):
        sock.sendall(sock.recv(1))


def warm(near, far=None):
    """Uses a connection until it is spliced. The service answers in its own time, which a busy machine stretches."""
    eventually(lambda: exchange(near, far) or ON_KERNEL or is_spliced(near) and is_spliced(far or near))
    exchange(near, far, 8)
    return near, far


def spliced():
    return warm(*connected())


def force_give_back(sock):
    sock.setsockopt(SOL_SOCKET, socket.SO_RCVLOWAT, 1)


def with_child(serve):
    """Gives one end of a connection, and a child that has the other and has echoed until it was spliced."""
    server = listen()

    def child():
        sock = socket.create_connection(server.getsockname())
        while sock.recv(1) == b"?":
            sock.sendall(b"?")
        serve(sock)

    pid = fork(child)
    sock = server.accept()[0]
    warm(sock)
    sock.sendall(b".")
    return sock, pid


def output_of(code, *socks):
    child = python(code, *socks, env=WITHOUT_TASIO, stdout=subprocess.PIPE)
    return child.communicate(timeout=PATIENCE)[0]


READ_BACKLOG = "import sys; sys.stdout.buffer.write(given[0].recv(30000, socket.MSG_WAITALL))"


@case
def the_kernel_lists_the_connection_and_keeps_its_port():
    a, b = spliced()
    ports = [f"{port:04X}" for _, port in (a.getsockname(), b.getsockname())]
    assert [*ports, "01"] in [[row[1][-4:], row[2][-4:], row[3]] for row in kernel_table()]
    with raises(EADDRINUSE):
        socket.socket().bind(a.getsockname())


@case_that_may_fall_back
def a_large_write_ahead_of_the_accept_waits_for_it_only_briefly():
    def kernel_octets():
        with open("/proc/net/netstat") as table:
            names, values = (row.split() for row in table if row.startswith("IpExt:"))
        return int(values[names.index("OutOctets")])

    server, data = listen(), payload(100000)
    unaccepted = socket.create_connection(server.getsockname())
    unaccepted.sendall(data)
    same(read_exactly(server.accept()[0], len(data)), data)

    client, before = socket.create_connection(server.getsockname()), kernel_octets()
    reader = Task(lambda: read_exactly(server.accept()[0], len(data)), after=lambda: time.sleep(MOMENT))
    client.sendall(data)
    same(reader.result(), data)
    same(kernel_octets() - before < len(data), STACK == "spliced")


@case
def byte_counts_and_queue_sizes_include_what_was_carried():
    def received(sock):
        return struct.unpack_from("Q", sock.getsockopt(IPPROTO_TCP, socket.TCP_INFO, 256), 128)[0]

    a, b = spliced()
    before = received(b)
    a.sendall(payload(5000))
    eventually(lambda: int_ioctl(b, termios.FIONREAD) == 5000)
    same(received(b) - before, 5000)
    force_give_back(b)
    same((read_exactly(b, 5000), received(b) - before), (payload(5000), 5000))


@case
def urgent_data_keeps_its_place():
    a, b = spliced()
    a.sendall(b"before")
    a.send(b"!", socket.MSG_OOB)
    a.sendall(b"after")
    assert ready(b, select.POLLPRI)
    same([b.recv(1, socket.MSG_OOB), b.recv(99), b.recv(99)], [b"!", b"before", b"after"])


@case
def sigio_comes_once_it_is_asked_for():
    a, b = spliced()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGIO])
    fcntl.fcntl(b, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(b, fcntl.F_SETFL, os.O_ASYNC)
    a.sendall(b"x")
    assert signal.sigtimedwait([signal.SIGIO], PATIENCE)
    same(b.recv(1), b"x")


@case
def an_option_that_only_the_kernel_has_applies_to_unread_bytes():
    a, b = spliced()
    a.sendall(b"abcd")
    b.setsockopt(SOL_SOCKET, socket.SO_RCVLOWAT, 6)
    assert not ready(b, seconds=0.03)
    a.sendall(b"ef")
    assert ready(b)
    same(b.recv(9), b"abcdef")


@case
def a_negative_timeout_never_waits():
    _, b = spliced()
    b.setsockopt(SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", -1, 0))
    with raises(EAGAIN):
        b.recv(1)


@case
def unread_bytes_in_both_directions_survive_and_the_connection_gains_again():
    a, b = spliced()
    for seed in range(3):
        a.sendall(payload(20000, seed))
        b.sendall(payload(9000, seed))
        force_give_back(a)
        assert not is_spliced(a)
        same((read_exactly(b, 20000), read_exactly(a, 9000)), (payload(20000, seed), payload(9000, seed)))
        warm(a, b)


@case
def full_buffers_survive_a_give_back():
    a, b = spliced()
    total = stuff(a)
    force_give_back(b)
    a.close()
    same(read_to_end(b), bytes(total))


@case
def a_peek_sees_the_bytes_on_both_sides_of_a_take_over():
    a, b = connected()
    a.sendall(b"early")
    eventually(lambda: b.sendall(b"?") or a.recv(1) and (ON_KERNEL or is_spliced(a) and is_spliced(b)))
    a.sendall(b" and late")
    same(b.recv(14, socket.MSG_PEEK | socket.MSG_WAITALL), b"early and late")


@case
def a_blocked_reader_and_writer_carry_on_after_a_give_back():
    a, b = spliced()
    reader, writer = blocked(a.recv, 1), blocked(a.sendall, payload(16 << 20))
    force_give_back(a)
    same(read_exactly(b, 16 << 20), payload(16 << 20))
    b.sendall(b"x")
    same((reader.result(), writer.result()), (b"x", None))


@case
def a_reader_that_is_always_blocked_is_taken_over():
    a, b = connected()
    task = Task(echo, b)
    eventually(lambda: exchange(a) or ON_KERNEL or is_spliced(a) and is_spliced(b))
    a.close()
    task.result()


def hand_on_backlog(end_writer):
    def write_and_idle(sock):
        sock.sendall(payload(30000))
        signal.pause()

    sock, pid = with_child(write_and_idle)
    eventually(lambda: int_ioctl(sock, termios.FIONREAD) == 30000)
    end_writer(pid)
    child = python(READ_BACKLOG, sock, env=WITHOUT_TASIO, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    output = child.communicate(timeout=PATIENCE)[0]
    os.kill(pid, signal.SIGKILL)
    return sock, child.returncode, output


@case
def an_idle_writer_s_bytes_reach_a_program_without_the_library():
    same(hand_on_backlog(await_sleep)[1:], (0, payload(30000)))


@case
def a_stopped_writer_s_bytes_do_too():
    same(hand_on_backlog(lambda pid: os.kill(pid, signal.SIGSTOP))[1:], (0, payload(30000)))


@case
def a_closed_writer_s_bytes_do_too():
    sock, pid = with_child(lambda sock: (sock.sendall(payload(30000)), sock.close()))
    reap(pid)
    same(output_of(READ_BACKLOG, sock), payload(30000))


@case
def a_killed_writer_s_bytes_are_handed_on_or_kept_and_never_cut_short():
    def kill(pid):
        os.kill(pid, signal.SIGKILL)
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)

    sock, status, output = hand_on_backlog(kill)
    same(output if status == 0 else read_to_end(sock), payload(30000))


@case
def a_killed_writer_s_bytes_come_before_the_end():
    sock, pid = with_child(lambda sock: (sock.sendall(payload(30000)), os.kill(os.getpid(), signal.SIGKILL)))
    os.waitpid(pid, 0)
    same(read_to_end(sock), payload(30000))


@case
def a_blocked_read_ends_when_the_peer_is_killed():
    sock, pid = with_child(lambda _: signal.pause())
    reader = blocked(sock.recv, 1)
    os.kill(pid, signal.SIGKILL)
    same(reader.result(), b"")


@case
def a_poll_of_many_ends_when_a_peer_is_killed_however_busy_the_others_are():
    for is_busy in (False, True):
        (sock, pid), pairs = with_child(lambda _: signal.pause()), [spliced() for _ in range(10)]
        poller = select.poll()
        for polled in (sock, *(near for near, _ in pairs)):
            poller.register(polled, select.POLLIN)
        near, far = pairs[0]

        def poll_until_the_end(poller, sock, near):
            while sock.fileno() not in dict(poller.poll()):
                near.recv(99)

        task = blocked(poll_until_the_end, poller, sock, near)
        for turn in range(PATIENCE * 500):
            if turn == 5:
                os.kill(pid, signal.SIGKILL)
            if is_busy:
                far.sendall(b"!")
            task.join(0.002)
            if not task.is_alive():
                break
        assert not task.is_alive()
        same(sock.recv(1), b"")


@case
def an_epoll_set_is_woken_every_time_when_it_is_old_forked_or_new():
    def echo_slowly(sock):
        while sock.recv(1):
            time.sleep(0.0003)
            sock.sendall(b"!")

    sock, pid = with_child(echo_slowly)
    same(ready(sock, seconds=MOMENT), 0)
    poller = epoll_of(sock)
    # A lost wake-up would be made up for after half a second, so hundreds would outlast the test.
    for _ in range(2):
        for _ in range(400):
            sock.sendall(b"?")
            same(len(poller.poll()), 1)
            same(sock.recv(1), b"!")
        reap(fork(lambda: None))
    poller.close()
    # Each of these sets gets the doorbell of the one before.
    for _ in range(400):
        with epoll_of(sock) as poller:
            for _ in range(3):
                sock.sendall(b"?")
                same(len(poller.poll()), 1)
                same(sock.recv(1), b"!")
    sock.close()
    reap(pid)


@case
def a_writer_that_closes_while_its_child_holds_the_socket_leaves_its_bytes_to_be_handed_on():
    def write_and_close(sock):
        fork(lambda: sock.recv(1))
        sock.sendall(payload(30000))
        sock.close()

    sock, pid = with_child(write_and_close)
    reap(pid)
    same(output_of(READ_BACKLOG, sock), payload(30000))


@case
def a_killed_writer_s_bytes_can_be_spliced_to_a_pipe():
    sock, pid = with_child(lambda sock: (sock.sendall(b"hello"), os.kill(os.getpid(), signal.SIGKILL)))
    os.waitpid(pid, 0)
    out, into = os.pipe()
    same((os.splice(sock.fileno(), into, 99), os.read(out, 99)), (5, b"hello"))


@case
def a_mode_that_a_departed_holder_set_still_holds():
    a, _ = spliced()
    reap(fork(a.setblocking, False))
    with epoll_of(a), raises(EAGAIN):
        os.read(a.fileno(), 1)


@case
def an_item_that_a_child_adds_to_its_parent_s_set_is_reported():
    (a, b), poller = spliced(), select.epoll()
    reap(fork(poller.register, b, select.EPOLLIN))
    exchange(a, b, 10 * EXCHANGES)
    a.sendall(b"x")
    same(poller.poll(PATIENCE), [(b.fileno(), select.EPOLLIN)])


@case
def a_child_of_a_holder_without_the_library_does_not_speak_for_it():
    (a, b), (out, into), (told, tell) = spliced(), os.pipe(), os.pipe()
    script = 'LD_PRELOAD="$0" /bin/true; echo >&2; read -r _; echo late'
    actions = [(os.POSIX_SPAWN_DUP2, *pair) for pair in ((out, 0), (a.fileno(), 1), (tell, 2))]
    words = ["sh", "-c", script, os.environ.get("LD_PRELOAD", "")]
    pid = os.posix_spawn("/bin/sh", words, WITHOUT_TASIO, file_actions=actions)
    os.read(told, 1)
    exchange(a, b, 20 * EXCHANGES)
    os.write(into, b"\n")
    reap(pid)
    same(b.recv(9), b"late\n")


@case
def a_forked_child_gains_once_its_parent_has_closed():
    a, b = connected()
    pid = fork(lambda: (a.close(), echo(b)))
    b.close()
    warm(a)
    a.close()
    reap(pid)


ECHO = "while data := sock.recv(99): sock.sendall(data)"


@case
def a_connection_gains_again_after_exec():
    a, b = spliced()
    child = python(f"sock = given[0]\n{ECHO}", b)
    b.close()
    warm(a)
    a.close()
    same(child.wait(), 0)


@case
def a_connection_gains_again_after_it_is_passed():
    here, there = socket.socketpair()
    pid = fork(lambda: echo(take(there)))
    a, b = spliced()
    give(here, b)
    warm(a)
    a.close()
    reap(pid)


@case
def a_connection_stays_right_while_a_program_without_the_library_holds_it():
    a, b = spliced()
    child = python(f"sock = given[0]\n{ECHO}", b, env=WITHOUT_TASIO)
    b.close()
    exchange(a, count=20 * EXCHANGES)
    a.close()
    same(child.wait(), 0)


@case
def an_epoll_set_follows_a_connection_through_its_switches():
    a, b = connected()
    with epoll_of(b) as poller:
        for _ in range(3):
            warm(a, b)
            same(poller.poll(0), [])
            a.sendall(b"x")
            same(poller.poll(PATIENCE), [(b.fileno(), select.EPOLLIN)])
            force_give_back(b)
            same((poller.poll(PATIENCE), b.recv(1)), ([(b.fileno(), select.EPOLLIN)], b"x"))


@case
def a_one_shot_item_stays_disarmed_through_a_give_back():
    a, b = spliced()
    with epoll_of(b, events=select.EPOLLIN | select.EPOLLONESHOT) as poller:
        a.sendall(b"x")
        assert poller.poll(PATIENCE)
        force_give_back(b)
        a.sendall(b"y")
        a.shutdown(socket.SHUT_WR)
        b.shutdown(socket.SHUT_WR)
        same(poller.poll(0.03), [])
        poller.modify(b, select.EPOLLIN | select.EPOLLONESHOT)
        assert poller.poll(PATIENCE)


@case
def an_item_outlives_its_number_through_a_give_back():
    a, b = spliced()
    number, copy = b.fileno(), b.dup()
    with epoll_of(b) as poller:
        b.close()
        force_give_back(copy)
        a.sendall(b"x")
        same(poller.poll(PATIENCE), [(number, select.EPOLLIN)])


@case
def a_parent_that_begins_to_wait_for_room_keeps_its_splice_and_its_child_knows():
    (a, b), (out, into) = spliced(), os.pipe()
    with epoll_of(b) as poller:
        pid = fork(lambda: os.read(out, 1) and same(poller.poll(PATIENCE), [(b.fileno(), select.EPOLLOUT)]))
        poller.modify(b, select.EPOLLIN | select.EPOLLOUT)
        assert ON_KERNEL or is_spliced(b)
        os.write(into, b"x")
        reap(pid)
        same(poller.poll(PATIENCE), [(b.fileno(), select.EPOLLOUT)])
        talk(a, b)


@case
def an_epoll_set_is_right_in_a_forked_child_and_after_exec():
    a, b = spliced()
    with epoll_of(b) as poller:
        a.sendall(b"x")
        reap(fork(lambda: same(poller.poll(PATIENCE), [(b.fileno(), select.EPOLLIN)])))
        same((b.recv(1), poller.poll(0)), (b"x", []))
        warm(a, b)
        a.sendall(b"y")
        code = f"print(select.epoll.fromfd({poller.fileno()}).poll(5), given[0].recv(1))"
        child = python(code, b, env=WITHOUT_TASIO, stdout=subprocess.PIPE, also=[poller.fileno()])
        same(child.communicate()[0].decode(), f"[({b.fileno()}, 1)] b'y'\n")


@case
def a_child_that_waits_on_a_shared_set_hears_of_a_socket_that_only_its_parent_holds():
    poller, (out, into) = select.epoll(), os.pipe()
    pid = fork(lambda: os.read(out, 1) and same(len(poller.poll(PATIENCE)), 1))
    a, b = spliced()
    poller.register(b, select.EPOLLIN)
    exchange(a, b, 10 * EXCHANGES)
    a.sendall(b"x")
    os.write(into, b"x")
    reap(pid)


@case
def a_parent_that_has_closed_a_socket_still_hears_of_it_while_its_child_holds_it():
    (a, b), (out, into) = spliced(), os.pipe()
    with epoll_of(b) as poller:
        number, pid = b.fileno(), fork(lambda: (echo_times(b, 10 * EXCHANGES), os.read(out, 1)))
        b.close()
        exchange(a, count=10 * EXCHANGES)
        a.sendall(b"x")
        same(poller.poll(PATIENCE), [(number, select.EPOLLIN)])
        os.write(into, b"x")
        reap(pid)


@case
def a_process_that_alone_waits_on_a_shared_set_gains():
    poller, (out, into) = select.epoll(), os.pipe()
    pid = fork(os.read, out, 1)
    a, b = connected()
    poller.register(b, select.EPOLLIN)
    same(poller.poll(0), [])
    warm(a, b)
    os.write(into, b"x")
    reap(pid)


@case
def a_broker_without_the_library_that_keeps_what_it_passes_on_can_still_use_it():
    door = socket.create_server(f"\0broker-{os.getpid()}", family=socket.AF_UNIX)
    code = f"""
with socket.socket(socket.AF_UNIX) as door:
    door.connect({door.getsockname()!r})
    kept = socket.recv_fds(door, 1, 1)[1]
    socket.send_fds(door, [b"x"], kept)
    door.recv(1)
    os.write(kept[0], b"late")"""
    broker, (a, b) = python(code, env=WITHOUT_TASIO), spliced()
    channel = door.accept()[0]
    give(channel, a)
    a = take(channel)
    exchange(a, b, 20 * EXCHANGES)
    channel.sendall(b"x")
    same((broker.wait(), b.recv(9)), (0, b"late"))


@case
def children_that_are_killed_do_not_pile_up_locks_on_a_socket():
    a, b = spliced()
    force_give_back(a)
    for _ in range(1200):
        os.waitpid(fork(lambda: os.kill(os.getpid(), signal.SIGKILL)), 0)
    with open(f"/proc/self/fdinfo/{a.fileno()}") as report:
        assert report.read().count("lock:") < 1100
    talk(a, b)


@case
def functions_that_are_looked_up_in_libc_by_name_work():
    a, b = spliced()
    libc, room = ctypes.CDLL("libc.so.6"), ctypes.create_string_buffer(9)
    a.sendall(b"one")
    same(libc.write(a.fileno(), b"two", 3), 3)
    same((libc.recv(b.fileno(), room, 6, socket.MSG_WAITALL), room.value), (6, b"onetwo"))


@case
def parked_sockets_leave_the_program_all_of_its_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    pairs, files = [spliced() for _ in range(40)], []
    try:
        while True:
            files.append(socket.socket())
    except OSError:
        assert len(files) > 1024 - 2 * len(pairs) - 32, len(files)
    for pair in pairs:
        talk(*pair)


@case_that_may_fall_back
def a_connection_that_is_hardly_used_is_left_alone():
    a, b = connected()
    exchange(a, b, 5)
    assert not is_spliced(a) or os.environ.get("TASIO_TCP_POLICY") == "always"


main()
