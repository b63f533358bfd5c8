"""Bonds, bridges, VLANs and offloads. Each connection is either taken over, or left to the kernel with a reason."""

import subprocess
import sys

import pytest

from guest import PROJECT
from server import address, peer
from traffic import await_takeover_of_all, converse, load

# The guest's address on the bond, the bridge or the VLAN, and the peer's.
UPPER, UPPER_PEER = "10.2.0.1", "10.2.0.2"
SLAVES = ["lower0", "lower1"]
ACTIVE_SLAVE = "/sys/class/net/bond0/bonding/active_slave"
# Part of the advice for each reason in `not_taken_over`.
REMEDIES = {
    "lower_interface": "set `xdp-mode` to generic",
    "upper_interface": "name the interface that has the address",
    "unfinished_checksum": "unfinished checksums",
    "stray_frame": "gro off lro off",
}


@pytest.fixture
def bond(server):
    peer("ip", "link", "add", "switch", "up", "type", "bridge")
    peer("ip", "address", "add", f"{UPPER_PEER}/24", "dev", "switch")
    server.run("ip link add bond0 type bond mode active-backup miimon 100")
    for nic in SLAVES:
        peer("ip", "link", "set", nic, "master", "switch")
        server.run(f"ip link set {nic} down; ip link set {nic} master bond0")
    server.run(f"ip address add {UPPER}/24 dev bond0; ip link set bond0 up")
    yield
    server.run("systemctl stop tasio; ip link delete bond0; ip link set lower0 up; ip link set lower1 up")
    peer("ip", "link", "delete", "switch")


@pytest.fixture
def bridge(server):
    peer("ip", "address", "add", f"{UPPER_PEER}/24", "dev", "lower0")
    server.run(f"""ip link add br0 up type bridge; ip link set lower0 master br0
        ip address add {UPPER}/24 dev br0""")
    yield "br0", "lower0"
    server.run("systemctl stop tasio; ip link delete br0")
    peer("ip", "address", "delete", f"{UPPER_PEER}/24", "dev", "lower0")


@pytest.fixture
def vlan(server):
    """This is on e1000e, which strips the tags before XDP can see them."""
    with subprocess.Popen([sys.executable, PROJECT / "lab/vlan.py", "e1000e", "5"], stdout=subprocess.PIPE) as relay:
        try:
            assert relay.stdout.readline()
            peer("ip", "address", "add", f"{UPPER_PEER}/24", "dev", "e1000e.5")
            peer("ip", "link", "set", "e1000e.5", "up")
            server.run(f"""ethtool -k e1000e | grep 'rx-vlan-offload: on'
                ip link add link e1000e e1000e.5 up type vlan id 5; ip address add {UPPER}/24 dev e1000e.5""")
            yield "e1000e.5", "e1000e"
            server.run("systemctl stop tasio; ip link delete e1000e.5")
        finally:
            relay.kill()


def start(server, device, mode="auto"):
    server.serve(f'device = "xdp:{device}"\nxdp-mode = "{mode}"')
    server.start_store()


def assert_advises(server, reason):
    stat = server.stat()
    assert stat["not_taken_over"][reason] > 0
    assert REMEDIES[reason] in str(stat["advice"])
    assert REMEDIES[reason] in server.run("tasio doctor")


def assert_is_left_to_the_kernel(server, reason):
    assert server.takeovers() == 0
    assert_advises(server, reason)


def fail_over_and_back(server, await_recovery):
    for failing, other in [SLAVES, reversed(SLAVES)]:
        await_recovery()
        server.run(f"grep {failing} {ACTIVE_SLAVE}; ip link set {failing} down")
        server.until(f"grep {other} {ACTIVE_SLAVE}")
        await_recovery()
        server.run(f"ip link set {failing} up")


@pytest.mark.parametrize(
    ("device", "mode", "reason"),
    [
        ("bond0", "auto", "lower_interface"),
        ("bond0", "generic", "unfinished_checksum"),
        ("lower0", "auto", "upper_interface"),
    ],
)
def test_a_bond_s_connections_that_stay_with_the_kernel_outlive_a_failover(server, bond, device, mode, reason):
    start(server, device, mode)
    converse(UPPER)
    with load([UPPER] * 4) as running:
        fail_over_and_back(server, running.await_progress)
    assert_is_left_to_the_kernel(server, reason)


def test_a_bond_s_connections_are_carried_in_the_generic_mode_through_a_failover(server, bond, finish_frames):
    start(server, "bond0", "generic")
    finish_frames(*SLAVES)
    converse(UPPER)
    assert server.takeovers() > 0
    with load([UPPER] * 4) as running:
        fail_over_and_back(server, lambda: await_takeover_of_all(server, running))


def test_naming_the_nic_leaves_a_vlan_s_connections_to_the_kernel(server, vlan):
    start(server, "e1000e")
    converse(UPPER)
    assert_is_left_to_the_kernel(server, "upper_interface")
    converse(address("e1000e"))
    assert server.takeovers() > 0


@pytest.mark.parametrize("kind", ["bridge", "vlan"])
def test_frames_that_a_lower_nic_has_merged_send_a_connection_back(server, kind, finish_frames, request):
    upper, lower = request.getfixturevalue(kind)
    start(server, upper)
    finish_frames(lower)
    converse(UPPER)
    assert server.takeovers() > 0
    converse(UPPER)
    # The advice follows two merged frames in a row, and whether those come before bulk goes back is a matter of timing.
    if server.stat()["not_taken_over"].get("stray_frame"):
        assert_advises(server, "stray_frame")

    server.run(f"ethtool -K {lower} gro off lro off; systemctl restart tasio")
    request.addfinalizer(lambda: server.run(f"ethtool -K {lower} gro on"))
    finish_frames(lower)
    with load([UPPER]) as running:
        await_takeover_of_all(server, running)
    converse(UPPER)
    assert server.takeovers() > 1 and server.stat()["advice"] == []


@pytest.mark.parametrize(("nic", "mode"), [("fixed-offloads", "auto"), ("eth0", "generic")])
def test_unfinished_checksums_leave_connections_to_the_kernel(server, nic, mode):
    start(server, nic, mode)
    converse(address(nic))
    assert_is_left_to_the_kernel(server, "unfinished_checksum")


def test_unfinished_checksums_under_a_bridge_leave_connections_to_the_kernel(server, bridge):
    start(server, "br0")
    converse(UPPER)
    assert_is_left_to_the_kernel(server, "unfinished_checksum")
