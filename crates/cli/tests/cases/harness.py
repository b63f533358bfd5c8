"""What the cases share. A file of cases lists them when given no argument, or runs the one named.

Each case states what Linux does, and runs on the kernel too. STACK is `kernel`, `spliced`, `auto` or
`unspliced`.
"""

import contextlib
import errno
import fcntl
import os
import random
import select
import socket
import struct
import subprocess
import sys
import threading
import time
import traceback

STACK = os.environ.get("STACK", "kernel")
ON_KERNEL = STACK == "kernel"
PATIENCE = 10
# A short pause, in seconds. It proves nothing about another thread: `await_sleep` does.
MOMENT = 0.03
WITHOUT_TASIO = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
CASES = {}


def case(function):
    """A case in which the service must carry every connection, or else must splice one."""
    CASES[function.__name__] = (function, "")


def case_with_no_splice(function):
    """A case in which no connection is both accepted and open, as a splice needs."""
    return case_that_may_fall_back(function) if STACK == "spliced" else case(function)


def case_that_may_fall_back(function):
    CASES[function.__name__] = (function, " may_fall_back")


def fail_at_once(*_):
    traceback.print_exc()
    os._exit(1)


def main():
    if len(sys.argv) == 1:
        print("\n".join(name + note for name, (_, note) in CASES.items()))
        return
    threading.excepthook = fail_at_once
    CASES[sys.argv[1]][0]()


def same(found, expected):
    assert found == expected, f"{found!r:.200} is not {expected!r:.200}"


@contextlib.contextmanager
def raises(*numbers):
    try:
        yield
    except OSError as error:
        assert error.errno in numbers, f"{error!r} is not {[errno.errorcode[n] for n in numbers]}"
    else:
        raise AssertionError(f"no {errno.errorcode[numbers[0]]}")


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)


def await_sleep(pid="self"):
    """Waits until every thread of a process, other than the caller, has stopped spinning and sleeps."""

    def is_running(thread):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError), open(f"/proc/{thread}/stat") as stat:
            return stat.read().rpartition(") ")[2][0] in "RD"

    def all_sleep():
        return not any(map(is_running, set(os.listdir(f"/proc/{pid}/task")) - {str(threading.get_native_id())}))

    # The first sleep may be a short one on the way, such as for the interpreter's lock.
    eventually(all_sleep)
    time.sleep(MOMENT)
    eventually(all_sleep)


def listen(host="127.0.0.1", **options):
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, 0), family=family, **{"backlog": 1024, **options})


def dial(server):
    client = socket.socket(server.family)
    client.connect(server.getsockname())
    return client


def connected(server=None):
    server = server or listen()
    return dial(server), server.accept()[0]


def is_taken_over(sock):
    """The file at such a connection's number is not its socket, which `fstat` still describes."""
    return os.stat(f"/proc/self/fd/{sock.fileno()}").st_ino != os.fstat(sock.fileno()).st_ino


def payload(length, seed=0):
    return random.Random(seed).randbytes(length)


def read_exactly(sock, length):
    data = bytearray()
    while len(data) < length:
        piece = sock.recv(min(length - len(data), 1 << 20))
        assert piece, f"the stream ended after {len(data)} of {length} bytes"
        data += piece
    return bytes(data)


def read_to_end(sock):
    return b"".join(iter(lambda: sock.recv(1 << 20), b""))


def talk(one, other):
    """Checks that bytes pass both ways."""
    for source, sink in ((one, other), (other, one)):
        source.sendall(payload(3000))
        same(read_exactly(sink, 3000), payload(3000))


def echo(sock):
    while data := sock.recv(1 << 16):
        sock.sendall(data)


def check_echo(sock):
    sock.sendall(payload(20000))
    same(read_exactly(sock, 20000), payload(20000))


def stuff(sock):
    """Writes zeros until there is no more room, and says how many."""
    total = 0
    while True:
        try:
            total += sock.send(bytes(1 << 16), socket.MSG_DONTWAIT)
        except BlockingIOError:
            if not ready(sock, select.POLLOUT, 0.1):
                return total


def ready(descriptor, events=select.POLLIN, seconds=PATIENCE):
    poller = select.poll()
    poller.register(descriptor, events)
    return sum(mask for _, mask in poller.poll(seconds * 1000))


def epoll_of(*descriptors, events=select.EPOLLIN):
    poller = select.epoll()
    for descriptor in descriptors:
        poller.register(descriptor, events)
    return poller


def int_ioctl(sock, request):
    return struct.unpack("i", fcntl.ioctl(sock, request, bytes(4)))[0]


def reset(sock):
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    sock.close()


class Task(threading.Thread):
    """A call that runs in another thread, once `after` has returned."""

    def __init__(self, function, *arguments, after=lambda: None):
        super().__init__(daemon=True)
        self.call, self.after, self.value = lambda: function(*arguments), after, None
        self.start()

    def run(self):
        self.after()
        self.value = self.call()

    def result(self):
        self.join(PATIENCE)
        assert not self.is_alive(), "the thread is stuck"
        return self.value


def soon(function, *arguments):
    """Makes the call once this thread has blocked."""
    return Task(function, *arguments, after=await_sleep)


def blocked(function, *arguments):
    task = Task(function, *arguments)
    await_sleep()
    assert task.is_alive(), f"it did not block, but gave {task.value!r}"
    return task


def errno_of(function, *arguments):
    try:
        function(*arguments)
    except OSError as error:
        return error.errno
    return 0


def fork(function, *arguments):
    pid = os.fork()
    if pid == 0:
        try:
            function(*arguments)
        except BaseException:
            fail_at_once()
        os._exit(0)
    return pid


def reap(pid):
    same(os.waitpid(pid, 0)[1], 0)


def python(code, *socks, also=(), **options):
    """Starts a program that has the sockets in the list `given`, and the descriptors in `also`."""
    numbers = [sock.fileno() for sock in socks]
    prelude = f"import os, select, socket; given = [socket.socket(fileno=fd) for fd in {numbers}]\n"
    return subprocess.Popen([sys.executable, "-S", "-c", prelude + code], pass_fds=[*numbers, *also], **options)


def give(channel, sock):
    socket.send_fds(channel, [b"x"], [sock.fileno()])
    sock.close()


def take(channel):
    return socket.socket(fileno=socket.recv_fds(channel, 1, 1)[1][0])
