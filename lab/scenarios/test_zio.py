"""zIO among huge pages and swap, and under Redis's unit. It must work on 6.12, and turn itself off on the others."""

import json

import pytest

from guest import LAB
from server import address, peer


def check_report(server, path):
    report = json.loads(server.run(f"tail -1 {path}"))["zio"]
    if server.kernel == "6.12":
        assert report["elided_bytes"] > 0, report
    else:
        assert report["elided_bytes"] == 0 and "kernel" in report["off"], report


def kernel_count(server, name):
    return int(server.run(f"sed -n 's/^{name} //p' /proc/vmstat"))


def copy(server, how):
    server.run("grep -F '[always]' /sys/kernel/mm/transparent_hugepage/enabled")
    huge_pages = kernel_count(server, "thp_fault_alloc")
    server.run(f"tasio run --no-tcp --zio-policy always --report report -- {LAB}/copies {how}", seconds=60)
    assert kernel_count(server, "thp_fault_alloc") > huge_pages
    check_report(server, "report")


@pytest.mark.kernels("6.1", "6.12", "6.12.100")
def test_a_huge_page_that_is_partly_pinned_can_be_copied_into(server):
    copy(server, "pinned")


def test_pages_that_are_swapped_out_keep_their_bytes(server):
    server.run("fallocate -l 128M /swap; chmod 600 /swap; mkswap /swap; swapon /swap")
    copy(server, "swapped")
    assert kernel_count(server, "pswpout") > 0
    server.run("swapoff /swap; rm /swap")


@pytest.mark.parametrize("is_granted", [False, True])
def test_redis_keeps_large_values_under_its_own_unit(server, is_granted, tmp_path):
    drop_ins = server.manual("operating.md", "A server with one NIC", "ini")
    drop_ins.append("Environment=TASIO_ZIO_POLICY=always TASIO_REPORT=/var/lib/redis/report\n")
    server.run("setfacl -b /dev/userfaultfd")
    if is_granted:
        section = ("zio.md", "The privilege it needs")
        server.run("".join(server.manual(*section, "sh")))
        drop_ins += server.manual(*section, "ini")
    server.start_redis(*drop_ins)
    script = """head -c 4000000 /dev/urandom >sent; redis-cli -h $1 -x set key <sent
        for _ in 1 2 3 4 5 6; do redis-cli -h $1 --raw get key | head -c -1 | cmp - sent; done"""
    peer("env", "-C", tmp_path, "sh", "-ec", script, "sh", address("eth0"))
    server.run("test $(systemctl show -P NRestarts redis-server) = 0; systemctl stop redis-server")
    if is_granted:
        check_report(server, "/var/lib/redis/report")
