"""docs/guide/operating.md, with Debian's own unit for Redis. The steps are read from the installed manual."""

import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from guest import LAB, PATIENCE, eventually
from server import SOCKET, address, peer

SECTION = ("operating.md", "A server with one NIC")


def await_takeover_from_redis(server):
    """Has the peer store values and read them back on a new connection, until the service carries it."""
    with socket.create_connection((address("eth0"), 6379), timeout=PATIENCE) as client, ThreadPoolExecutor() as pool:
        answers = client.makefile("rb")

        def is_carried():
            # A connection that fell silent while `stat` ran would go back to the kernel.
            stat = pool.submit(server.stat)
            while not stat.done():
                client.sendall(b"set key value\r\nget key\r\n")
                assert answers.read(16) == b"+OK\r\n$5\r\nvalue\r\n"
            return [row["path"] for row in stat.result()["open_connections"]] == ["device"]

        eventually("the service carries the connection to Redis", is_carried)


@pytest.fixture
def deployed(server):
    advice, start, enable, _ = server.manual(*SECTION, "sh")
    server.run(advice)
    server.write("/etc/tasio/tasio.toml", *server.manual(*SECTION, "toml"))
    server.run(start)
    server.run(enable)
    return server


def test_redis_is_served_through_the_device(deployed):
    await_takeover_from_redis(deployed)
    assert "attached to eth0 in the driver mode" in deployed.run("tasio doctor")
    summary = deployed.run("runuser -u nobody -- tasio run --summary -- redis-benchmark -c 1 -n 2000 -t get -q")
    assert "accelerated 1 of" in summary


def test_the_comparison_and_the_doctor_see_a_load_from_another_host(deployed):
    command = ["redis-benchmark", "-h", address("eth0"), "-t", "get", "-c", "4", "-n", "1000000000", "--csv"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as load:
        try:
            eventually("connections are taken over", deployed.takeovers)
            findings = deployed.run(deployed.manual(*SECTION, "sh")[-1])
            assert load.poll() is None
        finally:
            load.kill()
    assert "is accelerated: it is taken over through the device" in findings
    assert "messages/s" in findings.split("redis-server (user ")[1] and "moved none" not in findings
    assert not deployed.stat()["switched_off"] and deployed.takeovers() > 8


def test_a_reload_takes_a_good_file_and_refuses_a_bad_one(deployed):
    deployed.run("sed -i s/10.0.0.0/11.0.0.0/ /etc/tasio/tasio.toml; systemctl reload tasio")
    deployed.until("journalctl -u tasio | grep reloaded")
    assert "PONG" not in peer("sh", "-c", f"timeout 3 redis-cli -h {address('eth0')} ping 2>&1 || true")
    assert deployed.stat()["drops"]["denied"] > 0
    deployed.refusal("echo nonsense >>/etc/tasio/tasio.toml; systemctl reload tasio")
    deployed.run("systemctl is-active tasio")


def test_redis_outlives_a_killed_service_and_an_upgrade(deployed, tmp_path):
    redis = deployed.run("systemctl show -P MainPID redis-server")
    deployed.run("systemctl kill --signal KILL tasio")
    deployed.until(f"TASIO_SOCKET={SOCKET} tasio stat")
    await_takeover_from_redis(deployed)

    peer("dpkg-deb", "--raw-extract", LAB / "tasio.deb", tmp_path / "next")
    peer("sed", "-i", "s/^Version: .*/&+next/", tmp_path / "next/DEBIAN/control")
    peer("dpkg-deb", "-Znone", "--build", tmp_path / "next", tmp_path / "next.deb")
    service = deployed.stat()["pid"]
    deployed.run('cp "$1" next.deb; apt-get install -qq ./next.deb', str(tmp_path / "next.deb"))
    assert deployed.stat()["pid"] == service
    await_takeover_from_redis(deployed)
    deployed.run("systemctl restart tasio")
    await_takeover_from_redis(deployed)
    assert deployed.stat()["pid"] != service and deployed.run("systemctl show -P MainPID redis-server") == redis


def test_the_unit_lets_the_service_resend_for_an_idle_user(server):
    server.serve("")
    program = "tasio run -- python3 -BSu /opt/idle_peer.py"
    server.start("writer", f"--uid redis {program} write")
    server.until("ss -Hltn | grep :7000")
    server.run(f"runuser -u nobody -- {program} hand_on")


def test_the_unit_lets_the_service_pair_two_network_namespaces(server):
    server.serve("")
    server.start_echo()
    server.run("""ip netns add inner; trap 'ip netns delete inner' EXIT
        ip link add outer up type veth peer name inner netns inner; ip address add 10.1.0.1/24 dev outer
        ip -n inner address add 10.1.0.2/24 dev inner; ip -n inner link set inner up
        ip netns exec inner tasio run -- python3 -BS /opt/holder.py visit 10.1.0.1 7000 30000000""")
    assert server.stat()["connections"]["spliced"] > 0
