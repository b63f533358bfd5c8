"""Keeps checked traffic going with an echo server, and prints after each round who carried it.

Usage: chatter.py PORT [ADDRESS]

A round is `spliced` if the kernel sent next to no segments, `kernel` if it sent one for each message, and otherwise
`mixed`. SIGUSR1 has it open and end other connections in every way, and SIGUSR2 ends it.
"""

import os
import select
import signal
import socket
import sys
import time

EXCHANGES = 50
# Were each to wait a second for the service, these would outlast the test's patience.
CHORES = 40
ADDRESS = (sys.argv[2] if sys.argv[2:] else "127.0.0.1", int(sys.argv[1]))
# How many of the three connections' ends are in this network namespace.
SENDERS = 6 if ADDRESS[0] == "127.0.0.1" else 3


def kernel_segments():
    with open("/proc/net/snmp") as table:
        names, counts = (line.split() for line in table if line.startswith("Tcp:"))
    return int(counts[names.index("OutSegs")])


def exchange(connection, wait=lambda: None):
    message = os.urandom(300)
    connection.sendall(message)
    wait()
    assert connection.recv(len(message), socket.MSG_WAITALL) == message


def end(connection):
    connection.sendall(b"last words")
    connection.shutdown(socket.SHUT_WR)
    assert b"".join(iter(lambda: connection.recv(99), b"")) == b"last words"
    connection.close()


def chore():
    """Listens, connects, accepts and forks, and uses the connection enough for it to be offered."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        near, far = socket.create_connection(listener.getsockname()), listener.accept()[0]
    child = os.fork()
    if child == 0:
        near.close()
        while data := far.recv(999):
            far.sendall(data)
        os._exit(0)
    far.close()
    for connection in (near, socket.create_connection(ADDRESS)):
        for _ in range(100):
            exchange(connection)
        end(connection)
    assert os.waitpid(child, 0)[1] == 0


def main():
    signals = [signal.SIGUSR1, signal.SIGUSR2]
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    blocking, polled, epolled = (socket.create_connection(ADDRESS) for _ in range(3))
    poller = select.epoll()
    poller.register(epolled, select.EPOLLIN)
    while signal.SIGUSR2 not in signal.sigpending():
        before = kernel_segments()
        for _ in range(EXCHANGES):
            exchange(blocking)
            exchange(polled, lambda: select.select([polled], [], []))
            exchange(epolled, poller.poll)
        segments = kernel_segments() - before
        print("spliced" if segments < 10 else "kernel" if segments >= SENDERS * EXCHANGES else "mixed")
        time.sleep(0.02)
        if signal.sigtimedwait([signal.SIGUSR1], 0):
            for _ in range(CHORES):
                chore()
            print("chores done")
    for connection in (blocking, polled, epolled):
        end(connection)


main()
