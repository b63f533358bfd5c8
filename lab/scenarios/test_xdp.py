"""AF_XDP on real drivers, under the packaged unit."""

import pytest

from server import address, address_v6, visit
from traffic import connected


@pytest.mark.parametrize(
    ("nic", "chosen", "mode"),
    [
        ("eth0", None, "driver"),
        ("eth0", "generic", "generic"),
        ("virtio4", None, "driver"),
        ("e1000e", None, "generic"),
    ],
)
def test_the_service_carries_busy_connections_and_never_holds_up_the_host_s(server, nic, chosen, mode, finish_frames):
    server.serve(f'device = "xdp:{nic}"\n' + (f'xdp-mode = "{chosen}"' if chosen else ""))
    if chosen == "generic":
        # Only in the driver's mode does virtio make its host finish each frame.
        finish_frames(nic)
    server.start_store()
    server.start_echo(7001, launcher="")
    for host in [address(nic), address_v6(nic)] * 4:
        with connected([host], 7000) as [client]:
            client.chat()
            client.exchange(1_000_000)
    assert server.takeovers() >= 8
    stat = server.stat()
    assert (stat["xdp"]["mode"], stat["warnings"]) == (mode, [])
    assert f"in the {mode} mode, as {stat['xdp']['reason']}" in server.run("tasio doctor")

    if nic == "virtio4":
        assert int(server.run(f"ethtool -S {nic} | grep -cE '[0-9]_xdp_redirects: [1-9]'")) > 1

    server.run("systemctl kill --signal STOP tasio")
    try:
        visit(address(nic), 7001)
    finally:
        server.run("systemctl kill --signal CONT tasio")


def test_a_driver_s_refusal_is_passed_on(server):
    server.run("ip link set eth0 mtu 9000")
    try:
        assert "MTU too large" in server.refusal("tasio serve --device xdp:eth0 --xdp-mode driver")
    finally:
        server.run("ip link set eth0 mtu 1500")
    server.write("/etc/tasio/tasio.toml", 'device = "xdp:e1000e"\nxdp-mode = "driver"')
    for command in ["tasio serve --config /etc/tasio/tasio.toml", "tasio doctor --attach"]:
        assert "does not support XDP" in server.refusal(command)


@pytest.mark.parametrize("capability", ["bpf", "net_admin", "net_raw"])
def test_serve_and_doctor_name_the_same_missing_capability(server, capability):
    without = f"setpriv --bounding-set -sys_admin,-{capability}"
    cause = f"this process lacks CAP_{capability.upper()}"
    assert cause in server.refusal(f"{without} tasio serve --device xdp:eth0")
    assert cause in server.run(f"{without} tasio doctor")
