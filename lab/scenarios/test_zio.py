"""zIO among huge pages and swap, and under Redis's unit. It must work on 6.12, and turn itself off on the others."""

import json

import pytest

from server import address, peer


def check_report(server, path):
    # A unit's other commands write a line each too.
    reports = [json.loads(line)["zio"] for line in server.run(f"cat {path}").splitlines()]
    report = max(reports, key=lambda report: (report["elided_bytes"], "off" in report))
    if server.kernel == "6.12":
        assert report["elided_bytes"] > 0, report
    else:
        assert report["elided_bytes"] == 0 and "kernel" in report["off"], report


def kernel_count(server, name):
    return int(server.run(f"sed -n 's/^{name} //p' /proc/vmstat"))


def copy(server, how):
    server.run("grep -F '[always]' /sys/kernel/mm/transparent_hugepage/enabled")
    huge_pages = kernel_count(server, "thp_fault_alloc")
    server.run("rm -f report")
    server.run(f"tasio run --no-tcp --zio-policy always --report report -- /opt/copies {how}", seconds=60)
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


def serve_large_values(server, folder, enable, *settings):
    # A command of the unit's that runs as root would otherwise make the file its own.
    server.run("install -o redis /dev/null /var/lib/redis/report")
    server.edit_redis("Environment=TASIO_ZIO_POLICY=always TASIO_REPORT=/var/lib/redis/report", *settings)
    server.run(f"{enable}\nsystemctl restart redis-server")
    script = """head -c 4000000 /dev/urandom >sent; redis-cli -h $1 -x set key <sent
        for _ in 1 2 3 4 5 6; do redis-cli -h $1 --raw get key | head -c -1 | cmp - sent; done"""
    peer("env", "-C", folder, "sh", "-ec", script, "sh", address("eth0"))
    server.run("test $(systemctl show -P NRestarts redis-server) = 0; systemctl stop redis-server")


def test_the_manual_s_grant_works_under_redis_s_unit(server, tmp_path):
    section = ("zio.md", "The privilege it needs")
    server.run("setfacl -b /dev/userfaultfd")
    serve_large_values(server, tmp_path, *server.manual(*section, "sh"))
    server.refusal("runuser -u redis -- test -w /dev/userfaultfd -o -w /dev/tasio/userfaultfd")
    check_report(server, "/var/lib/redis/report")


@pytest.mark.kernels("6.12")
def test_a_filter_that_allows_only_some_of_zio_s_calls_does_not_kill_redis(server, tmp_path):
    server.run("setfacl -m u:redis:rw /dev/userfaultfd")
    device = "BindPaths=/dev/userfaultfd\nDeviceAllow=/dev/userfaultfd rw\n"
    calls = "SystemCallFilter=userfaultfd pidfd_getfd\nEnvironment=TASIO_ZIO_SECCOMP=allow\n"
    redis = "redis-server /etc/redis/redis.conf --supervised systemd --daemonize no"
    command = f"ExecStart=\nExecStart=/usr/bin/tasio run -- {redis}\nExecPaths=/usr/bin/tasio"
    serve_large_values(server, tmp_path, "", command, device, calls)
    server.run("journalctl -u redis-server | grep 'tasio: .*mincore'")
