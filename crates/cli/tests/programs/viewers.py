"""Usage: viewers.py URL FILE. Eight viewers fetch FILE again and again, and check it, until the server has gone.

Half of them keep their connections open, and one of each half reads slowly. Only a new connection may fail, and only
before its response has begun.
"""

import http.client
import ssl
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

URL = urlsplit(sys.argv[1])
FILE = Path(sys.argv[2])
CONTENT = FILE.read_bytes()


def connect():
    if URL.scheme == "http":
        return http.client.HTTPConnection(URL.netloc)
    return http.client.HTTPSConnection(URL.netloc, context=ssl._create_unverified_context())


def watch(number):
    connection = connect()
    headers = {"Connection": "close"} if number % 2 else {}
    while True:
        is_new = connection.sock is None
        try:
            connection.request("GET", "/" + FILE.name, headers=headers)
            response = connection.getresponse()
        except OSError:
            if is_new:
                return
            raise
        content = bytearray()
        while piece := response.read(1 << 16):
            content += piece
            time.sleep(0.01 if number < 2 else 0)
        assert content == CONTENT, f"{len(content)} bytes"
        sys.stdout.write("whole\n")


list(ThreadPoolExecutor(8).map(watch, range(8)))
