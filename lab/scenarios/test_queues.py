"""Four workers on the four queues of virtio-net, in a guest with eight CPUs, while the queues move without pause."""

import pytest

from guest import eventually
from server import SOCKET, address
from traffic import await_takeover_of_all, load

pytestmark = pytest.mark.kernels("6.12-8cpus")

SERVE = "tasio serve --device xdp:virtio4 --cores 4-7 --shuffle-queues 4"
OWNED = address("virtio4", 77)
CONNECTIONS = 24
MIGRATIONS = 1000


def start(server, flags=""):
    server.start("service", f"{SERVE} {flags}")
    server.until(f"TASIO_SOCKET={SOCKET} tasio stat")
    cores = server.stat()["cores"]
    assert (server.run("nproc").strip(), cores["threads"], cores["queues"]) == ("8", 4, 4)


def redirects(server):
    return [int(count) for count in server.run("ethtool -S virtio4 | sed -n 's/.*[0-9]_xdp_redirects://p'").split()]


def test_no_frame_or_notification_passes_through_a_second_thread(server):
    start(server, f"--ip {OWNED}/24")
    server.start_store()
    eventually("the listener is accelerated", lambda: any(row["accelerated"] for row in server.stat()["listening"]))
    with load([OWNED] * CONNECTIONS) as running:
        running.await_progress(5)
        before, used_before = server.stat()["cores"], redirects(server)

        def have_moved():
            running.await_progress(20)
            return server.stat()["cores"]["migrations"] >= before["migrations"] + MIGRATIONS

        eventually("the queues have moved", have_moved, 300)
        stat, used = server.stat(), redirects(server)
    print(stat["cores"], stat["tcp"], stat["frames"], used)
    grown = {name: count - before[name] for name, count in stat["cores"].items() if isinstance(count, int)}
    assert (stat["cores"]["forwarded_frames"], grown["forwarded_notifications"]) == (0, 0)
    assert grown["notifications"] >= 20 * CONNECTIONS and grown["migrated_flows"] >= MIGRATIONS
    assert [now > then for now, then in zip(used, used_before, strict=True)][:4] == [True] * 4
    assert (stat["tcp"]["out_of_order"], stat["frames"]["receive_dropped"]) == (0, 0)


def test_nor_do_those_of_connections_that_have_been_taken_over(server):
    start(server)
    server.start_store()
    with load([address("virtio4")] * CONNECTIONS) as running:
        await_takeover_of_all(server, running)

        def is_direct_for_a_while():
            """A take-over may forward the frames that were on their way, and each connection has one every 30 s."""
            before = server.stat()["cores"]
            running.await_progress(20)
            grown = {name: count - before[name] for name, count in server.stat()["cores"].items() if name != "busy"}
            print(grown)
            forwarded = grown["forwarded_frames"] + grown["forwarded_notifications"]
            return forwarded == 0 and grown["migrated_flows"] > 0 and grown["notifications"] >= 20 * CONNECTIONS

        eventually("nothing is forwarded", is_direct_for_a_while)
