"""Connections for an operator to look at.

Usage: holder.py serve PORT [NAME]         echoes, in a child process with that name, whose pid it prints
       holder.py visit ADDRESS PORT BYTES  has that many bytes echoed
       holder.py hold ADDRESS PORT COUNT   keeps connections open. SIGUSR1 uses them and tries one more,
                                           and SIGUSR2 closes them.

The server takes IPv6 too if BOTH_FAMILIES is set.
"""

import errno
import os
import resource
import selectors
import signal
import socket
import sys


def serve(port, name="server"):
    if os.fork() != 0:
        sys.exit(os.wait()[1] != 0)
    with open("/proc/self/comm", "w") as comm:
        comm.write(name)
    both = {"family": socket.AF_INET6, "dualstack_ipv6": True} if os.environ.get("BOTH_FAMILIES") else {}
    listener = socket.create_server(("", int(port)), backlog=1024, **both)
    selector = selectors.DefaultSelector()
    selector.register(listener, selectors.EVENT_READ)
    selector.select(0.01)
    print(f"{os.getpid()}\nlistening")
    while True:
        for key, _ in selector.select():
            if key.fileobj is listener:
                selector.register(listener.accept()[0], selectors.EVENT_READ)
            elif not echo(key.fileobj):
                selector.unregister(key.fileobj).fileobj.close()


def echo(connection):
    try:
        data = connection.recv(1 << 16)
        connection.sendall(data)
        return data
    except ConnectionError:
        return b""


def exchange(connection, message):
    connection.sendall(message)
    assert connection.recv(len(message), socket.MSG_WAITALL) == message
    return connection


def visit(address, port, count):
    with socket.create_connection((address, port)) as connection:
        for start in range(0, int(count), 50_000):
            exchange(connection, os.urandom(min(50_000, int(count) - start)))
        connection.shutdown(socket.SHUT_WR)
        assert connection.recv(1) == b""


def hold(address, port, count):
    signals, secret = [signal.SIGUSR1, signal.SIGUSR2], f"secret {port}".encode()
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    held = [exchange(socket.create_connection((address, port)), secret) for _ in range(int(count))]
    print("holding")
    turn = 0
    while signal.sigwait(signals) == signal.SIGUSR1:
        turn += 1
        try:
            for connection in held:
                exchange(connection, secret)
            exchange(socket.create_connection((address, port)), secret).close()
            print(turn, "ok")
        except OSError as error:
            print(turn, errno.errorcode[error.errno])


resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
{"serve": serve, "visit": visit, "hold": hold}[sys.argv[1]](*sys.argv[2:])
