"""Ends Redis at random moments, and checks that it still has every SET that it acknowledged.

    acknowledged.py kill|cut ROUNDS SEED TASIO FLAG...

With `cut`, the data is on an ext4 of its own, which is shut down without writing anything more, as a
power cut would. That needs a private mount namespace. Prints what it has counted, as JSON.
"""

import fcntl
import itertools
import json
import os
import random
import re
import shutil
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

ending, rounds, seed, tasio, *flags = sys.argv[1:]
chance = random.Random(seed)
NOISE = chance.randbytes(1 << 20)
DATA = Path("disk/data")
REDIS = "redis-server --appendonly yes --appendfsync always --auto-aof-rewrite-percentage 0 --logfile /dev/null"
SHUT_DOWN, WITHOUT_FLUSHING = 0x8004587D, struct.pack("I", 2)
# Loading a longer history would take most of the time.
ROUNDS_PER_DATABASE = 5
counts = Counter()
numbers = itertools.count()


def value_of(key):
    own = random.Random(key)
    start, length = own.randrange(1 << 19), own.choice([10, 3000, 70_000, 200_000, 400_000])
    return key + NOISE[start : start + length + own.randrange(5000)]


class Client:
    def __init__(self, server):
        while True:
            assert server.poll() is None, server.stderr.read()
            try:
                self.socket = socket.create_connection(("127.0.0.1", 6379))
                self.replies = self.socket.makefile("rb")
                if self.ask(b"PING") == b"+PONG":
                    return
            except ConnectionError:
                pass
            time.sleep(0.002)

    def ask(self, *words):
        self.socket.sendall(b"*%d\r\n" % len(words) + b"".join(b"$%d\r\n%s\r\n" % (len(it), it) for it in words))
        line = self.replies.readline()[:-2]
        return self.replies.read(int(line[1:]) + 2)[:-2] if re.match(rb"\$\d", line) else line

    def keep_setting(self, acknowledged):
        try:
            while self.ask(b"SET", key := b"%d" % next(numbers), value_of(key)) == b"+OK":
                acknowledged.append(key)
        except ConnectionError:
            pass


def start():
    command = [tasio, "run", "--persist", DATA, *flags, "--", *REDIS.split(), "--save", "", "--dir", DATA]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, process_group=0)


def kill(server):
    assert server.poll() is None, server.stderr.read()
    os.killpg(server.pid, signal.SIGKILL)
    note_recovery(server.communicate()[1])


def note_recovery(said):
    restored = sum(map(int, re.findall(r"restored the last (\d+) bytes", said)))
    counts.update(recoveries=int(restored != 0), restored_bytes=restored)


def mount():
    subprocess.run(["mount", "-o", "loop", "image", "disk"], check=True)


def cut_power():
    Path("disk/unsynced").write_text("this must not survive")
    disk = os.open("disk", os.O_RDONLY)
    fcntl.ioctl(disk, SHUT_DOWN, WITHOUT_FLUSHING)
    os.close(disk)
    # A child of the server may still be on its way out.
    while subprocess.run(["umount", "disk"], stderr=subprocess.DEVNULL, check=False).returncode != 0:
        time.sleep(0.01)
    mount()
    assert not Path("disk/unsynced").exists() or Path("disk/unsynced").stat().st_size == 0


def check(client, acknowledged):
    for key in acknowledged:
        assert client.ask(b"GET", key) == value_of(key), f"SET {key} was acknowledged and is lost"


def play_round(acknowledged):
    server = start()
    clients = [Client(server) for _ in range(3)]
    check(clients[0], acknowledged)
    writers = [threading.Thread(target=client.keep_setting, args=[acknowledged]) for client in clients[1:]]
    for writer in writers:
        writer.start()
    # The long rounds reach a digest in the background.
    time.sleep(chance.uniform(0, 0.06 if chance.random() < 0.9 else 0.4))
    if chance.random() < 0.2:
        clients[0].ask(b"BGREWRITEAOF")
        time.sleep(chance.uniform(0, 0.03))
    kill(server)
    for writer in writers:
        writer.join()
    if ending == "cut":
        cut_power()
    if chance.random() < 0.2:
        # This one is killed as it recovers, or soon after.
        server = start()
        time.sleep(chance.uniform(0, 0.015))
        kill(server)
        if ending == "cut":
            cut_power()
    if chance.random() < 0.2:
        note_recovery(subprocess.run([tasio, "recover", DATA], capture_output=True, text=True, check=True).stderr)


def play_database():
    DATA.mkdir()
    subprocess.run(["sync", "disk"], check=True)
    acknowledged = []
    for _ in range(ROUNDS_PER_DATABASE):
        play_round(acknowledged)
    server = start()
    check(Client(server), acknowledged)
    server.terminate()
    note_recovery(server.communicate()[1])
    assert server.returncode == 0 and not (DATA / ".tasio-log").exists()
    counts.update(rounds=ROUNDS_PER_DATABASE, sets=len(acknowledged))
    shutil.rmtree(DATA)


os.mkdir("disk")
if ending == "cut":
    subprocess.run(["mkfs.ext4", "-q", "-b", "4096", "image", "1G"], stdout=subprocess.DEVNULL, check=True)
    mount()
while counts["rounds"] < int(rounds):
    play_database()
print(json.dumps(counts))
