"""Opens, accepts and closes a connection while other threads wait for the service to answer TCP_INFO.

Usage: overtaking.py OWN-ADDRESS PEER-ADDRESS. At each SIGUSR1 it does so, and prints how many threads still wait.
"""

import ctypes
import itertools
import signal
import socket
import sys
import threading
import time

signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
libc = ctypes.CDLL(None)
own, peer = sys.argv[1:]
listener = socket.create_server((own, 7005))
connections = [socket.create_connection((peer, 7004)) for _ in range(16)]
print("connected")


def ask(connection):
    """Python's own `getsockopt` would keep the other threads from running."""
    state, length = ctypes.c_uint8(), ctypes.c_int(1)
    result = libc.getsockopt(
        connection.fileno(), socket.IPPROTO_TCP, socket.TCP_INFO, ctypes.byref(state), ctypes.byref(length)
    )
    assert (result, state.value) == (0, 1)


for turn in itertools.count(1):
    signal.sigwait([signal.SIGUSR1])
    askers = [threading.Thread(target=ask, args=[connection]) for connection in connections]
    for asker in askers:
        asker.start()
    time.sleep(0.2)
    with socket.create_connection((own, 7005)) as near, listener.accept()[0] as far:
        near.sendall(b"x")
        assert far.recv(1) == b"x"
    print(f"round {turn} had {sum(asker.is_alive() for asker in askers)} waiting")
    print(f"overtaken {turn}")
    for asker in askers:
        asker.join()
    print(f"answered {turn}")
