"""An echo server and its clients, whose messages can be counted.

Usage: talkers.py serve                 echoes on port 7000, with a process for each connection
       talkers.py count [OPTION]        has 1000 messages of 100 bytes echoed, and as many again at each SIGUSR1
       talkers.py flood NAME            has messages echoed without end, under that name
       talkers.py daemon                becomes a daemon, which waits for the file `go` and then does as `count` once

OPTION is the number of a TCP option to set first.
"""

import itertools
import os
import signal
import socket
import sys
import time

ADDRESS = ("127.0.0.1", 7000)


def serve():
    listener = socket.create_server(ADDRESS)
    print("listening")
    while True:
        with listener.accept()[0] as connection:
            if os.fork() == 0:
                listener.close()
                while message := connection.recv(100):
                    connection.sendall(message)
                return


def exchange(connection):
    for number in range(1000):
        message = b"%100d" % number
        connection.sendall(message)
        assert connection.recv(100, socket.MSG_WAITALL) == message


def count(option=None):
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    connection = socket.socket()
    if option:
        connection.setsockopt(socket.IPPROTO_TCP, int(option), 1000)
    connection.connect(ADDRESS)
    for turn in itertools.count(1):
        exchange(connection)
        # Neither a file nor a pipe counts.
        print(f"done {turn}")
        signal.sigwait([signal.SIGUSR1])


def flood(name):
    with open("/proc/self/comm", "w") as comm:
        comm.write(name)
    connection = socket.create_connection(ADDRESS)
    exchange(connection)
    print("flooding")
    while True:
        exchange(connection)


def daemon():
    if os.fork() == 0:
        os.setsid()
        while not os.path.exists("go"):
            time.sleep(0.01)
        exchange(socket.create_connection(ADDRESS))


globals()[sys.argv[1]](*sys.argv[2:])
