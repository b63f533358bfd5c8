"""Opens connections to itself one after another, and makes checked exchanges on each.

Usage: lifetimes.py COUNT EXCHANGES
"""

import socket
import sys

count, exchanges = map(int, sys.argv[1:])
listener = socket.create_server(("127.0.0.1", 0))
for _ in range(count):
    with socket.create_connection(listener.getsockname()) as client, listener.accept()[0] as server:
        for number in range(exchanges):
            message = number.to_bytes(4, "big")
            client.sendall(message)
            server.sendall(server.recv(4))
            assert client.recv(4) == message
