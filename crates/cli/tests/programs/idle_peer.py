"""A writer that leaves bytes in a splice and then makes no further call, and a reader that must still get them.

Usage: idle_peer.py write
       idle_peer.py shut_down|hand_on
"""

import os
import signal
import socket
import subprocess
import sys
import time

ADDRESS = ("127.0.0.1", 7000)
LAST_WORDS = bytes(range(250)) * 20


def is_spliced(sock):
    return os.stat(f"/proc/self/fd/{sock.fileno()}").st_ino != os.fstat(sock.fileno()).st_ino


def write():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    server = socket.create_server(ADDRESS)
    print("listening")
    while True:
        with server.accept()[0] as sock:
            while sock.recv(1) == b"?":
                sock.sendall(b"!")
            sock.sendall(LAST_WORDS)
            signal.sigwait([signal.SIGUSR1])


def connect():
    sock, spliced = socket.create_connection(ADDRESS), 0
    while spliced < 200:
        sock.sendall(b"?")
        assert sock.recv(1) == b"!"
        spliced = spliced + 1 if is_spliced(sock) else 0
    sock.sendall(b".")
    sock.recv(len(LAST_WORDS), socket.MSG_PEEK | socket.MSG_WAITALL)
    time.sleep(0.02)
    return sock


def shut_down():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    for turn in range(5):
        with connect() as sock:
            sock.shutdown(socket.SHUT_RDWR)
            print("shut down", turn)
            signal.sigwait([signal.SIGUSR1])
            assert b"".join(iter(lambda: sock.recv(777), b"")) == LAST_WORDS


def hand_on():
    sock = connect()
    assert subprocess.check_output(["head", "-c", str(len(LAST_WORDS))], stdin=sock, env={}) == LAST_WORDS


globals()[sys.argv[1]]()
