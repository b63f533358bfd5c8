"""A server of large values, and what may happen to a reader while it has some of them only by reference.

Usage: values.py serve [FILE_SIZE_LIMIT], or values.py CASE
"""

import contextlib
import ctypes
import fcntl
import hashlib
import os
import resource
import selectors
import signal
import socket
import struct
import subprocess
import sys
import termios
import time

ADDRESS = ("127.0.0.1", 7000)
SIZE = 512 << 10
PUBLIC = slice(100_001, 400_001)


def value(version=0):
    return hashlib.shake_128(b"%d" % version).digest(SIZE)


WHOLE = value()
TWICE = 2 * WHOLE


def serve(file_size_limit=resource.RLIM_INFINITY):
    """Each byte from a client is a command."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (file_size_limit, file_size_limit))
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    selector, listener, stored = selectors.DefaultSelector(), socket.create_server(ADDRESS), bytearray(value())
    selector.register(listener, selectors.EVENT_READ)
    print("listening")
    while True:
        for (client, *_), _ in selector.select():
            if client is listener:
                selector.register(listener.accept()[0], selectors.EVENT_READ)
                continue
            match client.recv(1):
                case b"g":
                    client.sendall(stored)
                case b"p":
                    client.sendall(memoryview(stored)[PUBLIC])
                case b"m":
                    stored[SIZE // 2] ^= 0xFF
                case b"n":
                    stored[:] = value(1)
                case b"s":
                    time.sleep(1000)
                case b"k":
                    os.kill(os.getpid(), signal.SIGKILL)
                case b"f":
                    if os.fork() == 0:
                        client.sendall(b"child")
                        client.shutdown(socket.SHUT_WR)
                        os._exit(0)
                case b"q":
                    return
                case _:
                    selector.unregister(client)
                    client.close()


def blobs(pid="self"):
    """The start, the end and the inode of each blob that a process has mapped."""
    with open(f"/proc/{pid}/maps") as maps:
        rows = [line.split() for line in maps if "tasio-blob" in line]
    return [(*(int(address, 16) for address in row[0].split("-")), row[4]) for row in rows]


def expect(connection, wanted):
    assert connection.recv(len(wanted), socket.MSG_WAITALL) == wanted


def eventually(holds):
    while not holds():
        time.sleep(0.005)


def warmed(command=b"g", wanted=WHOLE):
    """A connection on which the answer to this command comes by reference."""
    connection = socket.create_connection(ADDRESS)
    left = 8
    while left:
        connection.sendall(command)
        expect(connection, wanted)
        left -= bool(blobs())
    return connection


def with_unread(then=b""):
    """A connection with two values unread, after which the server has been sent more commands."""
    connection = warmed()
    connection.sendall(b"gg" + then)
    eventually(lambda: struct.unpack("i", fcntl.ioctl(connection, termios.FIONREAD, bytes(4)))[0] >= 2 * SIZE)
    return connection


def many_connections_share_one_blob():
    connections, buffer = [warmed() for _ in range(5)], bytearray(SIZE)
    with open("sink", "w+b", buffering=0) as sink:
        for connection in connections * 40:
            connection.sendall(b"g")
            connection.recv_into(buffer, SIZE, socket.MSG_WAITALL)
            os.pwrite(sink.fileno(), buffer, 0)
            assert b"".join(os.pread(sink.fileno(), 8192, at) for at in range(0, SIZE, 8192)) == WHOLE
    assert len(blobs()) == 1, blobs()


def only_the_bytes_sent_can_be_seen():
    if os.fork() == 0:
        warmed()
        os._exit(0)
    assert os.wait()[1] == 0
    with warmed(b"p", WHOLE[PUBLIC]):
        assert all(ctypes.string_at(start, end - start) in WHOLE[PUBLIC] for start, end, _ in blobs())


def later_changes_do_not_show():
    connection, changed = with_unread(b"mgng"), bytearray(WHOLE)
    changed[SIZE // 2] ^= 0xFF
    expect(connection, 2 * WHOLE + changed + value(1))


def peeks_and_small_reads_cross_holes():
    connection = with_unread()
    assert connection.recv(2 * SIZE, socket.MSG_PEEK) == 2 * WHOLE
    assert connection.recv_into(bytearray(70_001), 0, socket.MSG_TRUNC) == 70_001
    parts = [bytearray(size) for size in (1, 0, 40_000, 3)]
    assert connection.recvmsg_into(parts)[0] == 40_004 and b"".join(parts) == WHOLE[70_001:110_005]
    for at in range(110_005, 2 * SIZE, 3001):
        expect(connection, TWICE[at : at + 3001])


def the_writer_closes():
    connection = with_unread(b"c")
    time.sleep(0.1)
    assert connection.makefile("rb").read() == TWICE


def the_writer_is_killed():
    connection = with_unread(b"k")
    time.sleep(0.1)
    assert connection.makefile("rb").read() == TWICE


def the_writers_child_ends_the_stream():
    connection = with_unread(b"fs")
    time.sleep(0.1)
    assert connection.makefile("rb").read() == TWICE + b"child"


def the_readers_child_reads():
    connection = with_unread()
    if os.fork() == 0:
        expect(connection, TWICE)
        for _ in range(20):
            connection.sendall(b"ng")
            expect(connection, value(1))
        os._exit(0)
    assert os.wait()[1] == 0
    connection.sendall(b"g")
    expect(connection, value(1))


def the_reader_shuts_down():
    connection = with_unread(b"s")
    connection.shutdown(socket.SHUT_RD)
    expect(connection, TWICE)


def a_program_without_tasio_reads_while_the_writer_sleeps():
    connection = with_unread(b"s")
    time.sleep(0.1)
    output = subprocess.check_output(["/usr/bin/head", "-c", str(2 * SIZE)], stdin=connection, env={})
    assert output == TWICE


def the_service_goes():
    connection = with_unread()
    print("ready")
    eventually(lambda: os.path.exists("go"))
    expect(connection, TWICE)
    for command, wanted in [(b"g", WHOLE)] * 20 + [(b"ng", value(1))] + [(b"g", value(1))] * 20:
        connection.sendall(command)
        expect(connection, wanted)


def an_idle_blob_is_dropped():
    connection = warmed()
    connection.settimeout(0.2)
    while blobs():
        with contextlib.suppress(TimeoutError):
            connection.recv(1)
    print("dropped")
    time.sleep(1000)


def nothing_comes_by_reference():
    connection = socket.create_connection(ADDRESS)
    for _ in range(30):
        connection.sendall(b"g")
        expect(connection, WHOLE)
    assert not blobs()


def stop_the_server():
    socket.create_connection(ADDRESS).sendall(b"q")


globals()[sys.argv[1]](*map(int, sys.argv[2:]))
