"""Keeps many connections busy, opens and closes some all the while, and checks every byte.

Usage: crowd.py serve|load ADDRESS. The load ends at SIGUSR1.
"""

import asyncio
import random
import signal
import socket
import sys

role, address = sys.argv[1:]
PORT, CONNECTIONS = 7003, 24


async def echo(reader, writer):
    while data := await reader.read(1 << 16):
        writer.write(data)
        await writer.drain()
    writer.close()


async def serve():
    server = await asyncio.start_server(echo, address, PORT)
    asyncio.get_running_loop().call_later(0.01, print, "listening")
    await server.serve_forever()


async def converse(chance, ending):
    while not ending.is_set():
        reader, writer = await asyncio.open_connection(address, PORT)
        for _ in range(chance.choice([1, 30, 300])):
            sent = chance.randbytes(chance.choice([1, 64, 3000, 30_000]))
            writer.write(sent)
            assert await reader.readexactly(len(sent)) == sent
            if ending.is_set():
                break
        state = writer.get_extra_info("socket").getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)
        assert state == b"\x01", state
        writer.write_eof()
        assert await reader.read() == b""
        writer.close()


async def load():
    ending = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, ending.set)
    print("loading")
    await asyncio.gather(*(converse(random.Random(seed), ending) for seed in range(CONNECTIONS)))


asyncio.run(serve() if role == "serve" else load())
