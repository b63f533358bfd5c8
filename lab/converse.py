"""Talks to one of Debian's servers on this host until the service shows the server's end as spliced.

Usage: converse.py UNIT. It prints the cgroup of the process that has that end.
"""

import itertools
import json
import socket
import struct
import subprocess
import sys
from pathlib import Path

STARTUP = b"\0\3\0\0user\0postgres\0\0"
READY = b"Z\0\0\0\5I"
SOURCE = b"SOURCE /lab HTTP/1.0\r\nAuthorization: Basic c291cmNlOmhhY2ttZQ==\r\nContent-Type: audio/mpeg\r\n\r\n"

# Each server's port, its greeting and the end of the answer, and then the same for a request.
PROTOCOLS = {
    "redis-server": (6379, b"", b"", b"ping\r\n", b"+PONG\r\n"),
    "memcached": (11211, b"", b"", b"get none\r\n", b"END\r\n"),
    "nginx": (80, b"", b"", b"HEAD / HTTP/1.1\r\nHost: lab\r\n\r\n", b"\r\n\r\n"),
    "postgresql": (5432, struct.pack("!I", 4 + len(STARTUP)) + STARTUP, READY, b"Q\0\0\0\rselect 1\0", READY),
    "icecast2": (8000, SOURCE, b"\r\n\r\n", bytes(14_000), b""),
}


def exchange(connection: socket.socket, request: bytes, ending: bytes) -> None:
    connection.sendall(request)
    answer = b""
    while not answer.endswith(ending):
        more = connection.recv(4096)
        assert more, f"the server hung up after {answer!r}"
        answer += more


def main() -> None:
    port, greeting, welcome, request, ending = PROTOCOLS[sys.argv[1]]
    with socket.create_connection(("127.0.0.1", port)) as connection:
        exchange(connection, greeting, welcome)
        # nginx closes a connection after a thousand requests.
        for number in itertools.count(1):
            exchange(connection, request, ending)
            if number % 150 == 0:
                stat = json.loads(subprocess.check_output(["tasio", "stat", "--json"]))
                for row in stat["open_connections"]:
                    if row["local"].endswith(f":{port}") and row["path"] == "spliced" and row["messages_received"]:
                        return print(Path(f"/proc/{row['pid']}/cgroup").read_text())
                assert number < 900, stat


main()
