"""docs/guide/dpdk.md, from its third step on. The guest has an IOMMU, and ci/lab has built with DPDK."""

import shlex

import pytest

from guest import LAB, eventually
from server import SOCKET, address, address_v6, pci_address, visit

TASIO = shlex.quote(str(LAB / "dpdk/tasio"))


@pytest.mark.parametrize("nic", ["dpdk-e1000e", "dpdk-virtio"])
def test_a_nic_that_is_bound_to_vfio_carries_both_families(server, nic):
    serve = f"{TASIO} serve --device dpdk:{pci_address(nic)} --ip {address(nic)}/24 --ip {address_v6(nic)}/64"
    assert "dpdk-devbind.py --bind vfio-pci" in server.refusal(serve)
    _, reserve, bind, _ = server.manual("dpdk.md", "From a stock Debian server to a bound NIC", "sh")
    server.run(reserve + bind.replace("enp59s0f1", nic).replace("0000:3b:00.1", pci_address(nic)))
    assert pci_address(nic) in server.run(f"{TASIO} doctor")

    free_pages = "cat /sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages"
    before = int(server.run(free_pages))
    server.start("service", serve)
    server.until(f"TASIO_SOCKET={SOCKET} tasio stat")
    assert int(server.run(free_pages)) < before
    server.start_echo()
    eventually("the listener is accelerated", lambda: any(row["accelerated"] for row in server.stat()["listening"]))
    for host in [address(nic), address_v6(nic)]:
        visit(host)
    stat = server.stat()
    assert (stat["connections"]["accepted"], stat["frames"]["send_dropped"]) == (2, 0)
    server.run("systemctl stop lab-service; dpdk-hugepages.py --clear --unmount")
