"""The project's own tests of sockets and of zIO, cross-built, on arm64 kernels with 4 KiB and 16 KiB pages."""

import json

import pytest

from guest import LAB, Guest

QEMU = ["qemu-system-aarch64", "-machine", "virt", "-cpu", "neoverse-n1", "-m", "4G"]
KERNELS = {"6.1-4k": "linux-image-arm64", "6.12-4k": "linux-image-6.12-arm64", "6.12-16k": "linux-image-6.12-arm64-16k"}
# These are closest to the machine: its calls, signal frames and pages. All would take a quarter of an hour.
TOPICS = ["corners", "data::unspliced", "descriptors", "interruptions", "libc_calls", "sandboxes", "stopped"]
SCRATCH = LAB.parent / "aarch64-unknown-linux-gnu/tmp"


@pytest.fixture(scope="session")
def arm64(request, tmp_path_factory):
    guest = Guest(QEMU, LAB / "arm64", KERNELS[request.param], "console=ttyAMA0", tmp_path_factory.mktemp("arm64"))
    request.session.guest = guest
    request.addfinalizer(guest.stop)
    guest.await_boot()
    guest.run('ip link set lo up; mount -t tmpfs none "$1"', str(SCRATCH))
    assert int(guest.run("getconf PAGESIZE")) == (16384 if request.param.endswith("16k") else 4096)
    return guest


def run_tests(guest, name, *filters):
    built = map(json.loads, (LAB / "arm64.json").read_text().splitlines())
    (program,) = {line["executable"] for line in built if line.get("target", {}).get("name") == name}
    output = guest.run('ulimit -n 65536; CI=1 TASIO_PATIENCE=300 "$@"', program, *filters, seconds=1200)
    assert "test result: ok" in output and " 0 passed" not in output


@pytest.mark.parametrize("arm64", ["6.1-4k", "6.12-16k"], indirect=True)
def test_sockets_behave_as_linux_s_do(arm64):
    run_tests(arm64, "end_to_end", *(f"behaviour::{topic}" for topic in TOPICS), "--skip", "on_the_kernel")


@pytest.mark.parametrize("arm64", ["6.12-16k", "6.12-4k"], indirect=True)
def test_zio_keeps_every_byte(arm64):
    run_tests(arm64, "scenarios")
