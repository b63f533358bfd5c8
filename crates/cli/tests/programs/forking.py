"""Forks while it holds connections that the service carries.

Usage: forking.py PEER-ADDRESS. It first forks after each message of a local connection, which is spliced meanwhile.
At each SIGUSR1 a child then sends a byte on every carried connection, closes it and exits.
"""

import itertools
import os
import signal
import socket
import sys

signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
carried = [socket.create_connection((sys.argv[1], 7004)) for _ in range(16)]


def in_a_child(work):
    if os.fork() == 0:
        work()
        os._exit(0)
    assert os.wait()[1] == 0


def send_and_close():
    for connection in carried:
        connection.sendall(b"x")
        connection.close()


with socket.create_server(("127.0.0.1", 0)) as listener:
    for messages in range(1, 80):
        with socket.create_connection(listener.getsockname()) as near, listener.accept()[0] as far:
            for sender, receiver in itertools.islice(itertools.cycle([(near, far), (far, near)]), messages):
                sender.sendall(b"x")
                assert receiver.recv(1) == b"x"
            in_a_child(lambda: None)
print("forked")

for turn in itertools.count(1):
    signal.sigwait([signal.SIGUSR1])
    in_a_child(send_and_close)
    print(f"sent {turn}")
