"""Large messages, which a server never looks at and a client checks. The first argument names the role."""

import hashlib
import os
import socket
import sys
import time

ADDRESS = ("127.0.0.1", 7000)
SIZE = 512 << 10


def message(number, size=SIZE):
    return hashlib.shake_128(b"%d" % number).digest(4099) * (size // 4099) + bytes(size % 4099)


def accept(count=1):
    listener = socket.create_server(ADDRESS)
    print("listening")
    return [listener.accept()[0] for _ in range(count)]


def connect(count=1):
    return [socket.create_connection(ADDRESS) for _ in range(count)]


def fill(connection, buffer):
    return connection.recv_into(buffer, len(buffer), socket.MSG_WAITALL) == len(buffer)


def expect(connection, wanted):
    assert connection.recv(len(wanted), socket.MSG_WAITALL) == wanted


def echo():
    [connection], buffer = accept(), bytearray(SIZE)
    while fill(connection, buffer):
        connection.sendall(buffer)


def ask(count):
    [connection] = connect()
    for number in range(count):
        connection.sendall(message(number))
        expect(connection, message(number))


def fan_out(count):
    """Passes what the first connection says to all the others."""
    (source, *listeners), buffer = accept(1 + count), bytearray(64 << 10)
    while fill(source, buffer):
        for listener in listeners:
            listener.sendall(buffer)


def feed(count, messages):
    source, *listeners = connect(1 + count)
    for number in range(messages):
        source.sendall(message(number, 64 << 10))
        for listener in listeners:
            expect(listener, message(number, 64 << 10))


def hoard(count):
    """Keeps all that comes, and looks at it only when told that the service has gone."""
    [connection], kept = accept(), [bytearray(SIZE) for _ in range(count)]
    assert all(fill(connection, buffer) for buffer in kept)
    connection.close()
    print("hoarded")
    while not os.path.exists("look"):
        time.sleep(0.01)
    assert all(buffer == message(number) for number, buffer in enumerate(kept))


def pour(count):
    [connection] = connect()
    for number in range(count):
        connection.sendall(message(number))


globals()[sys.argv[1]](*map(int, sys.argv[2:]))
