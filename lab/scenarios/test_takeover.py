"""Connections that the packaged service takes over from the kernel, and must give back whole."""

import pytest

from server import SOCKET, address, address_v6
from traffic import await_takeover_of_all, converse, load

BOTH_FAMILIES = [address("eth0"), address_v6("eth0")]
CONNECTIONS = 32


@pytest.mark.parametrize("how", ["restart", "kill --signal KILL --kill-whom main"], ids=["restart", "kill"])
def test_busy_connections_outlive_the_service_and_are_taken_over_by_the_next(server, how):
    server.serve('device = "xdp:eth0"')
    server.start_store(user="nobody")
    with load(BOTH_FAMILIES * (CONNECTIONS // 2)) as running:
        await_takeover_of_all(server, running)
        for _ in range(3):
            old = server.stat()["pid"]
            server.run(f"systemctl {how} tasio")
            server.until(f"! test -e /proc/{old} && TASIO_SOCKET={SOCKET} tasio stat >/dev/null")
            await_takeover_of_all(server, running)


@pytest.mark.parametrize(
    ("listener", "hosts"),
    [
        ({"host": "0.0.0.0", "port": 80, "worker": "nobody"}, BOTH_FAMILIES[:1]),
        ({"host": "::", "port": 80, "worker": "nobody"}, BOTH_FAMILIES),
        ({"host": "::", "port": 7000, "user": "nobody"}, BOTH_FAMILIES),
    ],
    ids=["low-port", "low-port-dual-stack", "dual-stack"],
)
def test_an_ordinary_user_s_connections_go_back_and_forth(server, listener, hosts):
    server.serve('device = "xdp:eth0"')
    server.start_store(**listener)
    for host in hosts:
        before = server.takeovers()
        converse(host, listener["port"])
        assert server.takeovers() > before
    assert server.stat()["given_back"]["bulk"] >= len(hosts)
