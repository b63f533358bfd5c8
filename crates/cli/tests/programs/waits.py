"""Waits for a spliced peer, and prints how often the kernel put it to sleep.

Usage: waits.py CALL MICROSECONDS COUNT [CGROUP]

It makes COUNT requests, of which the peer takes MICROSECONDS over each. CALL is how it waits: recv, poll or epoll. It
makes them from within CGROUP, where the peer is not.
"""

import os
import resource
import select
import socket
import sys
import time
from pathlib import Path


def serve(sock):
    while request := sock.recv(4):
        until = time.monotonic() + int.from_bytes(request, "big") / 1e6
        while time.monotonic() < until:
            pass
        sock.sendall(b".")


def main(call, microseconds, count, cgroup=None):
    listener = socket.create_server(("127.0.0.1", 0))
    if os.fork() == 0:
        return serve(listener.accept()[0])
    sock = socket.create_connection(listener.getsockname())
    poller = select.epoll() if call == "epoll" else select.poll()
    poller.register(sock, select.POLLIN)
    poller.register(os.pipe()[0], select.POLLIN)

    def ask(microseconds):
        sock.sendall(microseconds.to_bytes(4, "big"))
        assert call == "recv" or len(poller.poll()) == 1
        assert sock.recv(1) == b"."

    for _ in range(100):
        ask(0)
    if cgroup:
        Path(cgroup, "cgroup.procs").write_text(str(os.getpid()))
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
    for _ in range(int(count)):
        ask(int(microseconds))
    print(resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw - before)


main(*sys.argv[1:])
