"""The guest's end of `traffic`. It reads the whole of each message, whose length comes first, and then sends it back.

Usage: store_and_return.py ADDRESS PORT [USER]   `::` takes both families. A worker of that user's does the serving.
"""

import os
import pwd
import selectors
import socket
import sys

LENGTH_BYTES = 4


def become_worker(user: str) -> None:
    if os.fork() != 0:
        sys.exit(os.wait()[1] != 0)
    account = pwd.getpwnam(user)
    os.setgroups([])
    os.setgid(account.pw_gid)
    os.setuid(account.pw_uid)


def answer(connection: socket.socket) -> bool:
    """Returns one message, and says whether there was one. Any error ends the server, so that the peer notices."""
    message = bytearray(connection.recv(1 << 16))
    if not message:
        return False
    while len(message) < LENGTH_BYTES + int.from_bytes(message[:LENGTH_BYTES]):
        part = connection.recv(1 << 16)
        assert part, "the stream ended within a message"
        message += part
    connection.sendall(message)
    return True


def serve(host: str, port: str, user: str | None = None) -> None:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, int(port)), family=family, backlog=1024, dualstack_ipv6=host == "::")
    if user:
        become_worker(user)
    selector = selectors.DefaultSelector()
    selector.register(listener, selectors.EVENT_READ)
    while True:
        for key, _ in selector.select():
            if key.data is None:
                connection = listener.accept()[0]
                selector.register(connection, selectors.EVENT_READ, connection)
            elif not answer(key.data):
                selector.unregister(key.data)
                key.data.close()


if __name__ == "__main__":
    serve(*sys.argv[1:])
