"""What a program may do to a connection that the service has taken over, checked against an echo server.

Usage: carried.py ADDRESS PORT CASE
"""

import fcntl
import os
import socket
import struct
import sys
import tempfile
import termios

sys.path.insert(0, os.path.join(os.path.dirname(__file__), "..", "cases"))
import harness as h  # noqa: E402

PLACE = (sys.argv[1], int(sys.argv[2]))
FAMILY = socket.AF_INET6 if ":" in PLACE[0] else socket.AF_INET


def ping(sock):
    sock.sendall(b"ping")
    h.same(h.read_exactly(sock, 4), b"ping")


def carried(sock=None):
    sock = sock or socket.create_connection(PLACE)
    h.eventually(lambda: ping(sock) or h.is_taken_over(sock))
    return sock


def give_back(sock):
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
    assert not h.is_taken_over(sock)


def tcp_info(sock, offset):
    return struct.unpack_from("I", sock.getsockopt(socket.SOL_TCP, socket.TCP_INFO, offset + 4), offset)[0]


def options_and_names_are_kept():
    options = {
        (socket.SOL_SOCKET, socket.SO_KEEPALIVE): 1,
        (socket.SOL_SOCKET, socket.SO_REUSEADDR): 1,
        (socket.SOL_SOCKET, socket.SO_RCVBUF): 70000,
        (socket.SOL_SOCKET, socket.SO_SNDBUF): 90000,
        (socket.SOL_TCP, socket.TCP_KEEPIDLE): 777,
        (socket.SOL_TCP, socket.TCP_KEEPCNT): 4,
        (socket.SOL_TCP, socket.TCP_NODELAY): 1,
        (socket.SOL_TCP, socket.TCP_USER_TIMEOUT): 54321,
    }

    def describe():
        # The agreed options and the window scales are in the sixth and seventh bytes.
        agreed = sock.getsockopt(socket.SOL_TCP, socket.TCP_INFO, 8)[5:7]
        values = [sock.getsockopt(*name) for name in (*options, (socket.SOL_TCP, socket.TCP_MAXSEG))]
        status = os.fstat(sock.fileno())
        return sock.getsockname(), sock.getpeername(), agreed, values, status.st_uid, status.st_ino

    sock = socket.socket(FAMILY)
    for name, value in options.items():
        sock.setsockopt(*name, value)
    sock.connect(PLACE)
    before = describe()
    give_back(carried(sock))
    h.same(describe(), before)
    h.same(sock.getsockopt(socket.SOL_SOCKET, socket.SO_LINGER, 8), struct.pack("ii", 0, 0))
    h.check_echo(sock)


def unread_and_unsent_bytes_are_kept():
    sock, data, sent = carried(), h.payload(32 << 20), 0
    sock.setblocking(False)
    while h.ready(sock, h.select.POLLOUT, 0.2):
        sent += sock.send(data[sent : sent + 70000])
    give_back(sock)
    sock.setblocking(True)
    assert h.read_exactly(sock, sent) == data[:sent]
    h.check_echo(carried(sock))


def a_stalled_one_goes_back_within_the_window():
    sock = carried()
    total = h.stuff(sock)
    give_back(sock)
    total += h.stuff(sock)
    # The count of segments in flight.
    h.eventually(lambda: tcp_info(sock, 24) == 0)
    assert h.read_exactly(sock, total) == bytes(total)


def peeks_and_counts_stay_right_through_thaws():
    sock = carried()
    for _ in range(100):
        sock.sendall(b"unread")
        h.eventually(lambda: h.int_ioctl(sock, termios.FIONREAD) == 6)
        thaw = h.Task(sock.setsockopt, socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
        while thaw.is_alive():
            h.same((sock.recv(99, socket.MSG_PEEK), h.int_ioctl(sock, termios.FIONREAD)), (b"unread", 6))
        h.same(sock.recv(99), b"unread")
        while not h.is_taken_over(sock):
            ping(sock)


def a_child_and_a_new_program_carry_on():
    sock = carried()
    h.reap(h.fork(h.check_echo, sock))
    for environment in (os.environ, h.WITHOUT_TASIO):
        sock.sendall(b"unread")
        h.ready(sock)
        code = "assert given[0].recv(6, socket.MSG_WAITALL) == b'unread'; given[0].send(b'mine')"
        h.same(h.python(code, sock, env=environment).wait(), 0)
        h.same(h.read_exactly(sock, 4), b"mine")


def a_passed_descriptor_carries_on():
    sock, (near, far) = carried(), socket.socketpair()
    sock.sendall(b"unread")
    h.ready(sock)
    h.give(near, sock)
    sock = h.take(far)
    h.same(h.read_exactly(sock, 6), b"unread")
    h.check_echo(sock)


def files_and_queue_lengths_work():
    sock = carried()
    with tempfile.TemporaryFile() as file:
        file.write(h.payload(50000))
        file.seek(0)
        sock.sendfile(file)
    h.eventually(lambda: h.int_ioctl(sock, termios.FIONREAD) == 50000)
    h.same(struct.unpack("i", fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4))), (0,))
    h.same(h.read_exactly(sock, 50000), h.payload(50000))


def closing_first_leaves_time_wait():
    sock = carried()
    port = f":{sock.getsockname()[1]:04X}"
    sock.close()

    def states():
        with open("/proc/net/tcp6" if FAMILY == socket.AF_INET6 else "/proc/net/tcp") as table:
            return [row[3] for row in map(str.split, table) if row[1].endswith(port)]

    h.eventually(lambda: states() == ["06"])


def silence_goes_back():
    sock = carried()
    h.eventually(lambda: not h.ready(sock, seconds=0.01) and not h.is_taken_over(sock))
    carried(sock)


def bulk_goes_back():
    sock, data = carried(), h.payload(8 << 20)
    writer = h.Task(sock.sendall, data)
    assert h.read_exactly(sock, len(data)) == data
    writer.result()
    carried(sock)


def short_and_bulk_ones_stay():
    for _ in range(50):
        with socket.create_connection(PLACE) as sock:
            ping(sock)
    with socket.create_connection(PLACE) as sock:
        for _ in range(200):
            sock.sendall(bytes(60000))
            h.read_exactly(sock, 60000)


h.threading.excepthook = h.fail_at_once
globals()[sys.argv[3]]()
