"""The peer's clients of `store_and_return`. They check every byte, and fail on any error or long pause."""

import contextlib
import random
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from guest import eventually
from server import Server
from store_and_return import LENGTH_BYTES

# An emulated guest on a busy machine pauses for a second or two by itself.
MAX_PAUSE_SECONDS = 5
LARGE_BYTES = 8_000_000
# A connection is offered after about 50 calls, and an emulated service then needs time to take it over.
ROUND = 150
ROUND_SECONDS = 1.5


class Client:
    def __init__(self, host: str, port: int):
        self.socket = socket.create_connection((host, port), timeout=MAX_PAUSE_SECONDS)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # With a small buffer, the last send of an upload returns when little is left to deliver.
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 200_000)
        self.exchanges = 0
        self.longest_pause = 0.0

    @contextlib.contextmanager
    def timed(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.longest_pause = max(self.longest_pause, time.monotonic() - began)

    def exchange(self, size: int) -> None:
        message = size.to_bytes(LENGTH_BYTES) + random.randbytes(size)
        unsent = memoryview(message)
        while unsent:
            with self.timed():
                unsent = unsent[self.socket.send(unsent) :]
        answer = bytearray()
        while len(answer) < len(message):
            with self.timed():
                part = self.socket.recv(1 << 16)
            assert part, "the server has closed the connection"
            answer += part
        assert answer == message, "the bytes that came back differ"
        self.exchanges += 1

    def exchange_small(self) -> None:
        self.exchange(random.randrange(1, 200))

    def chat(self) -> None:
        """Trades small messages for long enough to be taken over."""
        for _ in range(ROUND):
            self.exchange_small()
        deadline = time.monotonic() + ROUND_SECONDS
        while time.monotonic() < deadline:
            self.exchange_small()

    def finish(self) -> None:
        self.socket.shutdown(socket.SHUT_WR)
        assert self.socket.recv(1) == b""


@contextlib.contextmanager
def connected(hosts: Sequence[str], port: int) -> Iterator[list[Client]]:
    """One client for each of the addresses. All must close in good order."""
    with contextlib.ExitStack() as sockets:
        clients = []
        for host in hosts:
            clients.append(Client(host, port))
            sockets.enter_context(clients[-1].socket)
        yield clients
        for client in clients:
            client.finish()
        print(f"the longest pause was {max(client.longest_pause for client in clients):.2f} s")


def converse(host: str, port: int = 7000) -> None:
    """Trades small messages, then a large upload and download, then small messages again, on one connection."""
    with connected([host], port) as [client]:
        client.chat()
        client.exchange(LARGE_BYTES)
        client.chat()


class Load:
    """Clients that trade small messages without a rest, beside one that uploads and downloads."""

    def __init__(self, clients: list[Client], pool: ThreadPoolExecutor):
        self.clients = clients
        self.stopping = threading.Event()
        self.jobs = [pool.submit(self.keep_chatting, client) for client in clients[1:]]
        self.jobs.append(pool.submit(self.keep_transferring, clients[0]))

    def keep_chatting(self, client: Client) -> None:
        while not self.stopping.is_set():
            client.exchange_small()

    def keep_transferring(self, client: Client) -> None:
        while not self.stopping.wait(0.5):
            client.exchange(LARGE_BYTES // 16)

    def check(self) -> None:
        """Raises the error of any client that has failed."""
        for job in self.jobs:
            if job.done():
                job.result()

    def await_progress(self, exchanges: int = ROUND) -> None:
        """Waits for so many more exchanges on each connection of small messages."""
        goals = [(client, client.exchanges + exchanges) for client in self.clients[1:]]

        def is_reached() -> bool:
            self.check()
            return all(client.exchanges >= goal for client, goal in goals)

        eventually("every client has made progress", is_reached)


@contextlib.contextmanager
def load(hosts: Sequence[str], port: int = 7000) -> Iterator[Load]:
    """Keeps a connection of small messages to each of the addresses, and one of large messages to the first."""
    with connected([hosts[0], *hosts], port) as clients:
        with ThreadPoolExecutor(len(clients)) as pool:
            running = Load(clients, pool)
            try:
                yield running
            finally:
                running.stopping.set()
        running.check()


def await_takeover_of_all(server: Server, running: Load) -> None:
    """Waits until the service carries as many connections as trade small messages, and they have made progress."""
    count = len(running.clients) - 1

    def are_carried() -> bool:
        running.check()
        return [row["path"] for row in server.stat()["open_connections"]].count("device") >= count

    eventually("the service carries every connection of small messages", are_carried)
    running.await_progress(20)
    assert server.takeovers() >= count
