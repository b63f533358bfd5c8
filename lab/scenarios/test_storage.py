"""`--persist` on an NVDIMM with DAX, and `tasio stream` on NVMe with 4 KiB sectors."""

import random

import pytest

from server import address, peer


def test_appends_to_persistent_memory_survive_a_kill(server, tmp_path):
    server.run("""ndctl create-namespace --force --reconfig namespace0.0 --mode fsdax; udevadm settle
        mkfs.ext4 -qF -b 4096 /dev/pmem0; mount --mkdir -o dax=always /dev/pmem0 /pmem""")
    redis = "redis-server --dir /pmem --appendonly yes --appendfsync always --protected-mode no --save ''"
    server.start("redis", f"tasio run --no-tcp --zio-policy always --persist /pmem -- {redis}")
    server.until("redis-cli ping")
    script = "for key in $(seq 12); do head -c 1000000 /dev/urandom | tee $key | redis-cli -h $1 -x set $key; done"
    peer("env", "-C", tmp_path, "sh", "-ec", script, "sh", address("eth0"))
    mappings = server.run("grep -A26 /pmem/ /proc/$(systemctl show -P MainPID lab-redis)/smaps || true")
    server.run("systemctl kill --signal KILL lab-redis")
    # zIO, which the log is part of, is off on 6.1. The flag `sf` is that of a mapping with MAP_SYNC.
    assert (" sf " in mappings) == (server.kernel == "6.12")

    server.until("umount /pmem")
    server.run("mount -o dax=always /dev/pmem0 /pmem; tasio recover /pmem")
    server.start("plain", redis)
    server.until("redis-cli ping | grep PONG")
    script = "for key in $(seq 12); do redis-cli -h $1 --raw get $key | head -c -1 | cmp - $key; done"
    peer("env", "-C", tmp_path, "sh", "-ec", script, "sh", address("eth0"))
    server.run("systemctl stop lab-plain; umount /pmem")


@pytest.mark.parametrize(("mkfs", "scheme"), [("mkfs.ext4 -qF", "http"), ("mkfs.xfs -qf", "https")])
def test_any_range_is_streamed_from_4_kib_sectors(server, mkfs, scheme, tmp_path):
    film = random.Random(1).randbytes(3_000_001)
    (tmp_path / "film.mp4").write_bytes(film)
    subject = ["-subj", "/CN=lab", "-addext", f"subjectAltName=IP:{address('eth0')}"]
    peer("env", "-C", tmp_path, *"openssl req -x509 -newkey ed25519 -nodes -keyout key -out cert".split(), *subject)
    server.run(f"""test $(blockdev --getss /dev/nvme0n1) = 4096; {mkfs} /dev/nvme0n1
        mount --mkdir /dev/nvme0n1 /video; cp "$1"/* /video; sync; echo 1 >/proc/sys/vm/drop_caches""", str(tmp_path))
    server.serve('device = "xdp:eth0"')
    keys = "--cert /video/cert --key /video/key" if scheme == "https" else ""
    server.start("stream", f"tasio stream /video --listen 0.0.0.0:8080 {keys}")
    server.until("tasio stat | grep ':8080 *yes'")

    curl = ["curl", "-sSf", "--noproxy", "*", "--cacert", tmp_path / "cert", "-o", tmp_path / "got"]
    for first, last in [(0, 3_000_000), (1, 1), (511, 513), (4095, 4097), (513, 2_000_000), (2_999_000, 3_000_000)]:
        peer(*curl, "--range", f"{first}-{last}", f"{scheme}://{address('eth0')}:8080/film.mp4")
        assert (tmp_path / "got").read_bytes() == film[first : last + 1]
    assert server.stat()["connections"]["accepted"] == 6
    assert int(server.run("fincore --raw --noheadings --output PAGES /video/film.mp4")) == 0, "it was not read directly"
    server.run("systemctl stop lab-stream; umount /video")
