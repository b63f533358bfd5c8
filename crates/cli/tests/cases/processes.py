"""Sockets that cross fork, exec and Unix sockets, and processes that change who and where they are."""

import ctypes
import os
import signal
import socket
import subprocess
import tempfile
import time
from errno import EAGAIN, ECONNREFUSED, ENOENT

from harness import (
    PATIENCE,
    STACK,
    WITHOUT_TASIO,
    Task,
    await_sleep,
    case,
    case_that_may_fall_back,
    check_echo,
    connected,
    dial,
    echo,
    epoll_of,
    errno_of,
    eventually,
    fork,
    give,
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
    soon,
    stuff,
    take,
    talk,
)

NOBODY = 65534


def stays_open(sock):
    assert not ready(sock, seconds=0.15), "the connection ended"


@case
def a_connection_ends_only_with_its_last_holder():
    (a, b), (out, into) = connected(), os.pipe()
    child = fork(os.read, out, 1)
    b.close()
    stays_open(a)
    os.write(into, b"x")
    reap(child)
    same(a.recv(1), b"")


@case
def parent_and_child_read_on_from_each_other():
    a, b = connected()
    a.send(b"abc")
    same(b.recv(1), b"a")
    reap(fork(lambda: same(b.recv(1), b"b")))
    same(b.recv(1), b"c")


@case
def shutdown_and_blocking_are_shared_with_a_child():
    a, b = connected()
    reap(fork(lambda: (b.shutdown(socket.SHUT_WR), os.set_blocking(b.fileno(), False))))
    same((a.recv(1), errno_of(b.recv, 1)), (b"", EAGAIN))


@case
def processes_writing_at_once_lose_nothing():
    a, b = connected()
    children = [fork(lambda mark: [a.sendall(bytes([mark]) * 777) for _ in range(2000)], i) for i in range(4)]
    a.close()
    data = read_to_end(b)
    same([data.count(mark) for mark in range(4)], [777 * 2000] * len(children))


@case
def exit_delivers_what_was_queued():
    a, b = connected()
    reap(fork(lambda: (b.close(), a.sendall(payload(30000)))))
    a.close()
    same(read_to_end(b), payload(30000))


@case
def killing_a_busy_holder_leaves_the_socket_usable():
    a, b = connected()

    def flood():
        while True:
            a.send(bytes(60000))

    def drain():
        while b.recv(60000):
            pass

    for turn in range(10):
        children = [fork(flood), fork(drain)]
        time.sleep(0.003 * turn)
        for child in children:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
    reader = Task(read_to_end, b)
    a.sendall(b"last")
    a.close()
    same(reader.result().lstrip(b"\0"), b"last")


@case
def killing_a_blocked_holder_takes_no_wake_up_with_it():
    a, b = connected()
    stuff(a)
    children = [
        fork(a.recv, 1),
        fork(ready, a),
        fork(lambda: epoll_of(a).poll()),
        fork(a.sendall, bytes(1 << 24)),
    ]
    for child in children:
        await_sleep(child)
    for child in children:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    soon(b.send, b"x")
    same(a.recv(1), b"x")


@case
def workers_share_a_listener_and_outlive_each_other():
    server = listen()

    def work():
        while True:
            with server.accept()[0] as peer:
                peer.send(b"%d" % os.getpid())

    workers = {fork(work) for _ in range(4)}
    while workers:
        answers = {int(read_to_end(client)) for client in [dial(server) for _ in range(20)]}
        assert answers <= workers
        victim = workers.pop()
        os.kill(victim, signal.SIGKILL)
        os.waitpid(victim, 0)


@case
def a_child_for_each_connection():
    server = listen()
    for _ in range(30):
        a, b = connected(server)
        child = fork(lambda a=a, b=b: (a.close(), server.close(), echo(b)))
        b.close()
        check_echo(a)
        a.close()
        reap(child)


@case_that_may_fall_back
def a_socket_made_before_fork_is_connected_for_both():
    server, client = listen(), socket.socket()
    reap(fork(client.connect, server.getsockname()))
    talk(client, server.accept()[0])


@case_that_may_fall_back
def a_socket_made_before_fork_listens_for_both():
    server = socket.socket()
    server.bind(("127.0.0.1", 0))
    reap(fork(server.listen))
    talk(*connected(server))


@case
def a_daemon_keeps_its_listener_and_epoll_set():
    server = listen()
    poller, address = epoll_of(server), server.getsockname()
    a, b = connected(server)
    poller.register(b)

    def daemon():
        a.close()
        same(ctypes.CDLL(None).daemon(0, 1), 0)
        signal.alarm(PATIENCE)
        poller.modify(b, 1)
        same(poller.poll(), [(b.fileno(), 1)])
        b.send(b.recv(1))
        poller.unregister(b)
        same(poller.poll(), [(server.fileno(), 1)])
        echo(server.accept()[0])

    child = fork(daemon)
    server.close()
    poller.close()
    b.close()
    reap(child)
    a.send(b"x")
    same(a.recv(1), b"x")
    check_echo(socket.create_connection(address))


@case
def subprocess_leaves_the_parent_s_sockets_alone():
    a, b = connected()
    poller = epoll_of(b)
    subprocess.run(["true"], check=True)
    with raises(ENOENT):
        subprocess.run(["/no/such/program"], stdin=b, check=True)
    a.send(b"x")
    same((len(poller.poll(PATIENCE)), b.recv(1)), (1, b"x"))
    b.close()
    same(a.recv(1), b"")


@case
def exec_closes_what_is_marked():
    a, b = connected()
    fork(os.execvp, "sleep", ["sleep", "60"])
    b.close()
    same(a.recv(1), b"")


@case
def a_connection_passes_through_a_chain_of_programs():
    a, b = connected()
    a.send(b"first\nsecond\n")
    child = subprocess.Popen(["sh", "-c", 'read line; echo "$line!"; exec env cat'], stdin=b, stdout=b)
    b.close()
    same(read_exactly(a, 14), b"first!\nsecond\n")
    a.shutdown(socket.SHUT_WR)
    same((a.recv(1), child.wait()), (b"", 0))


@case
def stdio_programs_filter_a_connection():
    for command, expected in (
        ("sort", b"a\nb\n"),
        ("sed s/a/c/", b"b\nc\n"),
        ("wc -l", b"2\n"),
        ("tac", b"a\nb\n"),
        ("grep a", b"a\n"),
        ("head -n 1", b"b\n"),
        ("tr a c", b"b\nc\n"),
        ("tee", b"b\na\n"),
    ):
        a, b = connected()
        a.send(b"b\na\n")
        a.shutdown(socket.SHUT_WR)
        child = subprocess.Popen(command.split(), stdin=b, stdout=b)
        b.close()
        same((command, read_to_end(a), child.wait()), (command, expected, 0))


@case
def bash_talks_through_its_own_redirections():
    server = listen()
    ready(server, seconds=0)
    script = (
        'exec 5<>/dev/tcp/%s/%d; echo hello >&5; read -r word <&5; printf "$word" >&5; cat <&5' % server.getsockname()
    )
    child = subprocess.Popen(["bash", "-c", script], stdout=subprocess.PIPE)
    peer = server.accept()[0]
    same(read_exactly(peer, 6), b"hello\n")
    peer.send(b"again\nrest")
    same(read_exactly(peer, 5), b"again")
    peer.close()
    same(child.communicate()[0], b"rest")


@case
def posix_spawn_hands_over_a_connection():
    a, b = connected()
    actions = [(os.POSIX_SPAWN_DUP2, b.fileno(), fd) for fd in (0, 1)]
    child = os.posix_spawnp("cat", ["cat"], os.environ, file_actions=actions)
    b.close()
    check_echo(a)
    a.close()
    reap(child)


@case
def system_hands_over_a_connection():
    a, b = connected()
    b.set_inheritable(True)
    same(os.system(f"echo hello >&{b.fileno()}"), 0)
    b.close()
    same(read_to_end(a), b"hello\n")


@case
def exec_keeps_a_connection_s_names_and_options():
    a, b = connected()
    b.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    code = "s = given[0]; s.send(repr((s.getpeername(), s.getsockname(), s.getsockopt(6, 1))).encode())"
    same(python(code, b).wait(), 0)
    same(a.recv(999).decode(), repr((a.getsockname(), a.getpeername(), 1)))


@case
def exec_keeps_a_listener_and_its_queue():
    server = listen()
    early, address = dial(server), server.getsockname()
    python("while True: given[0].accept()[0].send(b'hello')", server)
    server.close()
    same(read_to_end(early), b"hello")
    same(read_to_end(socket.create_connection(address)), b"hello")


@case_that_may_fall_back
def a_listener_serves_a_program_without_the_library():
    server = listen()
    talk(*connected(server))
    address = server.getsockname()
    python("while True: given[0].accept()[0].send(b'hello')", server, env=WITHOUT_TASIO)
    server.close()
    same(read_to_end(socket.create_connection(address)), b"hello")


@case_that_may_fall_back
def one_listener_takes_clients_with_and_without_the_library():
    server = listen()
    poller = epoll_of(server)
    for environment in (WITHOUT_TASIO, os.environ) * 2:
        child = python(f"socket.create_connection({server.getsockname()}).send(b'hello')", env=environment)
        same((len(poller.poll(PATIENCE)), read_to_end(server.accept()[0]), child.wait()), (1, b"hello", 0))


@case
def a_connection_reaches_a_program_without_the_library_or_gives_it_errors():
    (a, b), (here, there) = connected(), socket.socketpair()
    a.send(b"hello")
    code = "fd = socket.recv_fds(given[0], 1, 1)[1][0]; print(os.read(fd, 9))"
    child = python(code, there, env=WITHOUT_TASIO, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    give(here, b.dup())
    output, errors = child.communicate()
    if STACK != "unspliced":
        same(output, b"b'hello'\n")
    else:
        same((output, b"not connected" in errors, b.recv(9)), (b"", True, b"hello"))


@case
def a_connection_in_flight_stays_open():
    (a, b), (here, there) = connected(), socket.socketpair()
    a.send(b"early")
    give(here, b)
    stays_open(a)
    b = take(there)
    same(b.recv(9), b"early")
    talk(a, b)
    b.close()
    same(a.recv(1), b"")


@case
def a_connection_outlives_the_process_that_sent_it():
    server, (here, there) = listen(), socket.socketpair()
    a = dial(server)
    reap(fork(lambda: give(here, server.accept()[0])))
    stays_open(a)
    talk(a, take(there))


@case
def a_connection_dropped_in_flight_ends():
    for drop in (socket.socket.close, lambda channel: channel.recv(1)):
        (a, b), (here, there) = connected(), socket.socketpair()
        give(here, b)
        drop(there)
        same(a.recv(1), b"")


@case
def a_connection_that_returns_is_a_duplicate():
    (a, b), (here, there) = connected(), socket.socketpair()
    poller = epoll_of(b)
    give(here, b.dup())
    copy = take(there)
    a.send(b"xy")
    same((len(poller.poll(PATIENCE)), copy.recv(1), b.recv(1)), (1, b"x", b"y"))
    copy.close()
    talk(a, b)


@case
def a_dispatcher_hands_connections_to_another_program():
    server, (here, there) = listen(), socket.socketpair()
    code = """while True:
        with socket.socket(fileno=socket.recv_fds(given[0], 1, 1)[1][0]) as sock:
            sock.send(sock.recv(9))"""
    python(code, there)
    for number in range(50):
        a, b = connected(server)
        a.send(b"%d" % number)
        give(here, b)
        same(read_to_end(a), b"%d" % number)


@case
def a_listener_in_flight_keeps_its_queue():
    server, (here, there) = listen(), socket.socketpair()
    early = dial(server)
    give(here, server)
    time.sleep(0.15)
    server = take(there)
    talk(early, server.accept()[0])
    ready(server, seconds=0)
    talk(*connected(server))


@case_that_may_fall_back
def a_listener_in_flight_takes_connections():
    server, (here, there) = listen(), socket.socketpair()
    talk(*connected(server))
    address = server.getsockname()
    give(here, server)
    talk(socket.create_connection(address), take(there).accept()[0])


@case_that_may_fall_back
def a_listener_dropped_in_flight_resets_its_queue_and_refuses():
    server, (here, there) = listen(), socket.socketpair()
    early, address = dial(server), server.getsockname()
    give(here, server)
    there.close()
    assert ready(early)
    eventually(lambda: socket.socket().connect_ex(address) == ECONNREFUSED)


@case
def a_jailed_process_and_its_children_stay_connected():
    a, b = connected()
    with tempfile.TemporaryDirectory() as jail:

        def prisoner():
            os.chroot(jail)
            os.chdir("/")
            os.setgid(NOBODY)
            os.setuid(NOBODY)
            talk(a, b)
            talk(*connected())
            reap(fork(lambda: (talk(a, b), talk(*connected()))))

        reap(fork(prisoner))


@case
def a_jail_entered_before_any_socket_cuts_nothing_off():
    os.chroot(os.getcwd())
    os.setuid(NOBODY)
    talk(*connected())


@case
def different_users_talk():
    server = listen()
    ready(server, seconds=0)
    child = fork(lambda: (os.setuid(NOBODY), check_echo(dial(server))))
    echo(server.accept()[0])
    reap(child)


@case_that_may_fall_back
def a_new_network_namespace_does_not_see_the_old_listeners():
    server = listen()
    a, b = connected(server)
    same(ctypes.CDLL(None).unshare(0x40000000), 0)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    same(socket.socket().connect_ex(server.getsockname()), ECONNREFUSED)
    talk(a, b)
    talk(*connected())


main()
