"""Programs for the users of one service. The first argument names the role, and the rest are numbers."""

import contextlib
import errno
import hashlib
import os
import select
import socket
import sys
import time

HOST = "127.0.0.1"
PORT = 7000


def block(number, length=50_000):
    return hashlib.shake_128(b"secret %d" % number).digest(length)


def take(connection, length):
    return connection.recv(length, socket.MSG_WAITALL)


def victim():
    """Sends itself checked bytes, on old connections and new ones, until there is a file `stop`."""
    listener = socket.create_server((HOST, PORT))

    def pair():
        return socket.create_connection((HOST, PORT)), listener.accept()[0]

    def check(ends, number):
        ends[0].sendall(block(number))
        assert select.select([ends[1]], [], [], 20)[0]
        assert take(ends[1], 50_000) == block(number)

    ends, (sender, receiver), (post, box) = pair(), pair(), socket.socketpair()
    # This one waits in the post, where anyone who could name it might adopt it.
    socket.send_fds(post, [b"x"], [receiver.fileno()])
    receiver.close()
    check(ends, 0)
    print("streaming")
    number = 0
    while not os.path.exists("stop"):
        number += 1
        check(ends, number)
        check(pair(), number)
        time.sleep(0.005)
    check(ends, number + 1)
    check((sender, socket.socket(fileno=socket.recv_fds(box, 1, 1)[1][0])), 0)


def echo_without_blocking():
    """Echoes in one thread, and drops a peer that fails or takes too little."""
    listener, poller, connections = socket.create_server((HOST, PORT)), select.epoll(), {}
    poller.register(listener, select.EPOLLIN)
    print("listening")

    def is_served(connection):
        with contextlib.suppress(OSError):
            try:
                data = connection.recv(1 << 16)
            except BlockingIOError:
                return True
            return data and connection.send(data) == len(data)

    while True:
        for fd, _ in poller.poll():
            if fd == listener.fileno():
                connection = listener.accept()[0]
                connection.setblocking(False)
                connections[connection.fileno()] = connection
                poller.register(connection, select.EPOLLIN)
            elif not is_served(connections[fd]):
                poller.unregister(fd)
                connections.pop(fd).close()


def sink(count, length):
    """Accepts connections, waits for a file `read`, and then checks all that they bring."""
    listener = socket.create_server((HOST, PORT))
    select.select([listener], [], [], 0)
    print("listening")
    connections = [listener.accept()[0] for _ in range(count)]
    while not os.path.exists("read"):
        time.sleep(0.005)
    received = {connection: [] for connection in connections}
    while connections:
        for connection in select.select(connections, [], [])[0]:
            received[connection].append(connection.recv(1 << 20))
            if not received[connection][-1]:
                connections.remove(connection)
    expected = block(0, length)
    assert all(b"".join(pieces) == expected for pieces in received.values())


def source(count, length):
    """Sends on many connections, and prints how long the sink took to get all of it."""
    data, began = memoryview(block(0, length)), time.monotonic()
    connections = [socket.create_connection((HOST, PORT)) for _ in range(count)]
    unsent = dict.fromkeys(connections, data)
    while unsent:
        writable = select.select([], unsent, [], 0.3)[1]
        if not writable:
            print("held up")
        for connection in writable:
            unsent[connection] = unsent[connection][connection.send(unsent[connection], socket.MSG_DONTWAIT) :]
            if not unsent[connection]:
                del unsent[connection]
                connection.shutdown(socket.SHUT_WR)
    assert all(connection.recv(1) == b"" for connection in connections)
    print(time.monotonic() - began)


def knock(*ports):
    """Listens on each port, and prints what comes of connecting to it, blocking and not."""
    for port in ports:
        with socket.create_server((HOST, port)), socket.socket() as patient, socket.socket() as hasty:
            hasty.setblocking(False)
            print(*(errno.errorcode.get(client.connect_ex((HOST, port)), "ok") for client in (patient, hasty)))


globals()[sys.argv[1]](*map(int, sys.argv[2:]))
