"""Reading, writing and ending a stream."""

import os
import signal
import socket
import struct
import tempfile
import termios
import time
from errno import EAGAIN, ECONNRESET, EINVAL, ENOTCONN, EPIPE, ESPIPE
from select import POLLERR, POLLHUP, POLLIN, POLLOUT, POLLRDHUP
from socket import MSG_DONTWAIT, MSG_MORE, MSG_PEEK, MSG_TRUNC, MSG_WAITALL, SHUT_RD, SHUT_RDWR, SHUT_WR

from harness import (
    MOMENT,
    Task,
    blocked,
    case,
    case_with_no_splice,
    connected,
    dial,
    echo,
    errno_of,
    eventually,
    int_ioctl,
    listen,
    main,
    payload,
    raises,
    read_exactly,
    read_to_end,
    ready,
    reset,
    same,
    soon,
    stuff,
)


def file_of(data):
    file = tempfile.TemporaryFile(buffering=0)
    file.write(data)
    file.seek(0)
    return file


@case
def one_blocking_write_sends_more_than_any_buffer():
    (a, b), data = connected(), payload(24 << 20)
    reader = Task(read_to_end, b)
    same(os.write(a.fileno(), data), len(data))
    a.close()
    same(reader.result(), data)


@case
def both_directions_run_at_once():
    (a, b), data = connected(), payload(8 << 20)
    Task(echo, b)
    Task(a.sendall, data)
    same(read_exactly(a, len(data)), data)


@case
def a_thousand_vectors_keep_their_order():
    a, b = connected()
    parts = [payload(i % 300, i) for i in range(1024)]
    room = [bytearray(len(part)) for part in reversed(parts)]
    Task(a.sendmsg, parts)
    same(b.recvmsg_into(room, 0, MSG_WAITALL)[0], sum(map(len, parts)))
    same(b"".join(room), b"".join(parts))


@case
def waitall_gathers_more_than_any_buffer():
    (a, b), data = connected(), payload(16 << 20)
    Task(a.sendall, data)
    same(b.recv(len(data), MSG_WAITALL), data)


@case
def waitall_stops_at_the_end_of_the_stream():
    a, b = connected()
    a.send(b"abc")
    soon(a.close)
    same(b.recv(10, MSG_WAITALL), b"abc")


@case
def waitall_gives_its_bytes_before_a_reset():
    a, b = connected()
    a.send(b"abc")
    ready(b)
    soon(reset, a)
    same(b.recv(10, MSG_WAITALL), b"abc")
    with raises(ECONNRESET):
        b.recv(1)
    same(b.recv(1), b"")


@case
def peek_with_waitall_waits_and_takes_nothing():
    a, b = connected()
    a.send(b"abc")
    soon(a.send, b"def")
    same(b.recv(6, MSG_PEEK | MSG_WAITALL), b"abcdef")
    same(int_ioctl(b, termios.FIONREAD), 6)


@case
def trunc_discards_without_copying():
    (a, b), room = connected(), bytearray(4)
    a.send(b"abcdef")
    same((b.recv_into(room, 4, MSG_TRUNC), room, b.recv(9)), (4, bytes(4), b"ef"))


@case
def what_more_holds_back_goes_out_by_itself():
    a, b = connected()
    a.send(b"held", MSG_MORE)
    same(b.recv(9), b"held")


@case
def close_sends_what_more_held_back():
    a, b = connected()
    a.send(b"held", MSG_MORE)
    a.close()
    same(read_to_end(b), b"held")


@case_with_no_splice
def bytes_sent_and_closed_before_accept_arrive():
    server = listen()
    with dial(server) as client:
        client.sendall(payload(20000))
    time.sleep(MOMENT)
    same(read_to_end(server.accept()[0]), payload(20000))


@case_with_no_splice
def a_connection_reset_before_accept_is_still_accepted():
    server = listen()
    reset(dial(server))
    time.sleep(MOMENT)
    with raises(ECONNRESET):
        server.accept()[0].recv(1)


@case_with_no_splice
def closing_a_listener_resets_its_queue():
    server = listen()
    client = dial(server)
    ready(server)
    server.close()
    with raises(ECONNRESET):
        client.recv(1)


@case
def a_full_buffer_survives_close():
    a, b = connected()
    total = stuff(a)
    a.close()
    same(len(read_to_end(b)), total)


@case
def a_blocked_writer_sees_the_reader_leave():
    a, b = connected()
    stuff(a)
    writer = blocked(errno_of, a.sendall, bytes(16 << 20))
    b.close()
    same(writer.result(), ECONNRESET)


@case
def shutdown_wakes_a_blocked_reader_and_writer():
    a, _b = connected()
    stuff(a)
    reader, writer = blocked(a.recv, 1), blocked(errno_of, a.sendall, bytes(16 << 20))
    a.shutdown(SHUT_RDWR)
    same((reader.result(), writer.result()), (b"", EPIPE))


@case
def shutdown_wakes_a_blocked_accept():
    server = listen()
    connected(server)
    acceptor = blocked(errno_of, server.accept)
    server.shutdown(SHUT_RD)
    same(acceptor.result(), EINVAL)


@case
def a_listener_that_was_shut_down_can_listen_again():
    with listen() as first:
        address = first.getsockname()
    server = socket.create_server(address)
    server.shutdown(SHUT_RD)
    server.listen()
    a, b = connected(server)
    a.send(b"x")
    same(b.recv(1), b"x")


@case
def a_blocked_read_outlives_the_close_of_its_descriptor():
    a, b = connected()
    copy = os.dup(b.fileno())
    reader = blocked(os.read, copy, 1)
    b.close()
    a.send(b"x")
    same(reader.result(), b"x")


@case
def writing_to_a_closed_peer_works_once_then_raises_sigpipe():
    (a, b), caught = connected(), []
    signal.signal(signal.SIGPIPE, lambda *_: caught.append(True))
    b.close()
    same((a.recv(1), a.send(b"x")), (b"", 1))
    same(ready(a, 0), POLLERR | POLLHUP)
    with raises(EPIPE):
        a.send(b"x")
    with raises(ENOTCONN):
        a.getpeername()
    same(caught, [True])


@case
def a_half_closed_stream_polls_as_such():
    (a, b), everything = connected(), POLLIN | POLLOUT | POLLRDHUP
    a.shutdown(SHUT_WR)
    ready(b)
    same((ready(a, everything), ready(b, everything)), (POLLOUT, everything))
    b.shutdown(SHUT_WR)
    ready(a)
    same(ready(a, everything), everything | POLLHUP)


@case
def data_for_a_socket_shut_in_both_directions_resets_it():
    a, b = connected()
    a.shutdown(SHUT_WR)
    same(b.recv(1), b"")
    a.shutdown(SHUT_RD)
    time.sleep(MOMENT)
    b.send(b"x")
    same(ready(b, 0), POLLERR | POLLHUP)


@case
def the_output_queue_empties_as_the_peer_reads():
    a, b = connected()
    read_exactly(b, stuff(a))
    eventually(lambda: int_ioctl(a, termios.TIOCOUTQ) == 0)


@case
def many_writers_and_readers_lose_nothing():
    a, b = connected()
    writers = [Task(lambda mark: [a.sendall(bytes([mark]) * 999) for _ in range(500)], i) for i in range(4)]
    readers = [Task(read_to_end, b) for _ in range(4)]
    for writer in writers:
        writer.result()
    a.shutdown(SHUT_WR)
    data = b"".join(reader.result() for reader in readers)
    same([data.count(mark) for mark in range(4)], [999 * 500] * 4)


@case
def each_blocked_reader_gets_a_byte():
    a, b = connected()
    readers = [blocked(b.recv, 1) for _ in range(4)]
    a.send(b"abcd")
    same(sorted(reader.result() for reader in readers), [b"a", b"b", b"c", b"d"])


@case
def a_blocked_reader_does_not_block_one_that_will_not_wait():
    _a, b = connected()
    blocked(b.recv, 1)
    with raises(EAGAIN):
        b.recv(1, MSG_DONTWAIT)


@case
def sendfile_follows_its_offset_and_stops_at_the_end_of_the_file():
    (a, b), data = connected(), payload(6 << 20)
    file, reader = file_of(data), Task(read_to_end, b)
    same(os.sendfile(a.fileno(), file.fileno(), 5, 100), 100)
    same(file.tell(), 0)
    same(os.sendfile(a.fileno(), file.fileno(), None, 1 << 30), len(data))
    same((file.tell(), os.sendfile(a.fileno(), file.fileno(), None, 1)), (len(data), 0))
    a.close()
    same(reader.result(), data[5:105] + data)


@case
def sendfile_without_room_moves_the_offset_only_by_what_it_sent():
    (a, b), data = connected(), payload(16 << 20)
    file = file_of(data)
    a.setblocking(False)
    sent = os.sendfile(a.fileno(), file.fileno(), None, len(data))
    assert 0 < sent < len(data)
    same((file.tell(), read_exactly(b, sent)), (sent, data[:sent]))


@case
def splice_relays_between_sockets_through_a_pipe():
    (a, b), (c, d), (out, into), data = connected(), connected(), os.pipe(), payload(3 << 20)
    Task(lambda: (a.sendall(data), a.close()))
    reader = Task(read_to_end, d)
    while left := os.splice(b.fileno(), into, 1 << 20):
        while left:
            left -= os.splice(out, c.fileno(), left)
    c.close()
    same(reader.result(), data)


@case
def splice_leaves_what_does_not_fit():
    (a, b), (out, into) = connected(), os.pipe()
    os.set_blocking(into, False)
    while not errno_of(os.write, into, bytes(4096)):
        pass
    a.send(b"kept")
    ready(b)
    with raises(EAGAIN):
        os.splice(b.fileno(), into, 4, flags=os.SPLICE_F_NONBLOCK)
    same(b.recv(9), b"kept")
    held = int_ioctl(out, termios.FIONREAD)
    stuff(a)
    a.setblocking(False)
    while not errno_of(a.send, b"x"):
        pass
    try:
        held -= os.splice(out, a.fileno(), held)
    except BlockingIOError:
        pass
    same(int_ioctl(out, termios.FIONREAD), held)


@case
def splice_and_sendfile_refuse_what_linux_refuses():
    (a, b), (out, into) = connected(), os.pipe()
    with raises(EINVAL):
        os.splice(a.fileno(), b.fileno(), 1)
    with raises(ESPIPE):
        os.splice(out, a.fileno(), 1, offset_src=0)
    with raises(EAGAIN):
        os.splice(out, a.fileno(), 1, flags=os.SPLICE_F_NONBLOCK)
    os.close(into)
    same(os.splice(out, a.fileno(), 1), 0)


@case
def sendfile_reads_a_socket_into_a_pipe():
    (a, b), (out, into) = connected(), os.pipe()
    a.send(b"abc")
    same((os.sendfile(into, b.fileno(), None, 9), os.read(out, 9)), (3, b"abc"))


@case
def timeouts_end_reads_writes_and_accepts():
    server = listen()
    a, b = connected(server)
    for sock, option in ((a, socket.SO_SNDTIMEO), (b, socket.SO_RCVTIMEO), (server, socket.SO_RCVTIMEO)):
        sock.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", 0, 40000))
    for call in (lambda: b.recv(1), server.accept, lambda: a.sendall(bytes(64 << 20))):
        began = time.monotonic()
        with raises(EAGAIN):
            call()
        assert time.monotonic() - began > 0.03


@case
def a_timeout_gives_what_waitall_has_gathered():
    a, b = connected()
    b.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, 40000))
    a.send(b"abc")
    ready(b)
    same(b.recv(9, MSG_WAITALL), b"abc")


@case
def thousands_of_short_connections_follow_one_another():
    server = listen()
    for number in range(2000):
        a, b = connected(server)
        a.send(b"%d" % number)
        a.close()
        same(read_to_end(b), b"%d" % number)


main()
