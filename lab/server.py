"""A stock Debian server with the package installed, and the Linux peer that its NICs lead to."""

import json
import re
import subprocess
import textwrap
from pathlib import Path
from typing import Any

from guest import LAB, PATIENCE, PROJECT, Guest, option

# The NIC at index N has the address 10.0.N.1, and its peer 10.0.N.2. The first has the name that the manual uses.
NICS = {
    "eth0": "virtio-net-pci",
    "virtio4": "virtio-net-pci,mq=on,vectors=10",
    "e1000e": "e1000e",
    "dpdk-e1000e": "e1000e",
    "dpdk-virtio": "virtio-net-pci,disable-legacy=on,iommu_platform=on",
    "fixed-offloads": "virtio-net-pci,ctrl_guest_offloads=off",
    "lower0": "virtio-net-pci",
    "lower1": "virtio-net-pci",
}
# The guest has copies of these, and of what ci/lab has built, in /opt.
PROGRAMS = PROJECT / "crates/cli/tests/programs"
SOCKET = "/run/tasio/tasio.sock"


def address(nic: str, host: int = 1) -> str:
    return f"10.0.{list(NICS).index(nic)}.{host}"


def address_v6(nic: str, host: int = 1) -> str:
    return f"fd00:{list(NICS).index(nic)}::{host}"


def pci_address(nic: str) -> str:
    return f"0000:00:1{list(NICS).index(nic)}.0"


def peer(*command: object) -> str:
    """Runs a command in the lab's own network namespace."""
    words = list(map(str, command))
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True, timeout=PATIENCE).stdout


def visit(host: str, port: int = 7000) -> None:
    """Has the peer check that a megabyte of random bytes is echoed."""
    peer("python3", "-BS", PROGRAMS / "holder.py", "visit", host, port, 1_000_000)


def sparse_file(path: Path, size: int) -> Path:
    with path.open("wb") as file:
        file.truncate(size)
    return path


def hardware(work: Path) -> list[str]:
    words = ["qemu-system-x86_64", "-machine", "q35,nvdimm=on", "-cpu", "max,la57=off"]
    words += ["-m", "2G,slots=1,maxmem=4G", "-device", "intel-iommu,intremap=on"]
    for number, (nic, model) in enumerate(NICS.items()):
        queues = ",queues=4" if "mq=on" in model else ""
        words += ["-netdev", f"tap,id={nic},ifname={nic},script=no,downscript=no{queues}"]
        words += ["-device", f"{model},netdev={nic},addr=1{number}.0,romfile="]
    nvdimm = sparse_file(work / "nvdimm", 1 << 30)
    words += ["-object", option("memory-backend-file", id="pmem", size="1G", share="on", **{"mem-path": nvdimm})]
    words += ["-device", "nvdimm,memdev=pmem"]
    words += ["-drive", option("if=none", id="nvme", file=sparse_file(work / "nvme", 1 << 30), format="raw")]
    return [*words, "-device", "nvme,drive=nvme,serial=1,logical_block_size=4096,physical_block_size=4096"]


class Server(Guest):
    def __init__(self, image: Path, kernel: str, work: Path, cpus: int):
        super().__init__(hardware(work), image, kernel, "console=ttyS0 intel_iommu=on iommu=pt", work, cpus)

    def set_up(self) -> None:
        self.await_boot()
        self.attempt("uname -r; udevadm settle; systemctl is-system-running --wait")
        for nic in NICS:
            peer("ip", "address", "add", f"{address(nic, 2)}/24", "dev", nic)
            peer("ip", "address", "add", f"{address_v6(nic, 2)}/64", "dev", nic, "nodad")
            peer("ip", "link", "set", nic, "up")
            self.run(f"""old=$(find /sys/bus/pci/devices/{pci_address(nic)}/ -path '*/net/*' -prune -printf %f)
                ip link set $old name {nic} up""")
            if not nic.startswith(("dpdk", "lower")):
                self.run(f"""ip address add {address(nic)}/24 dev {nic}
                    ip address add {address_v6(nic)}/64 dev {nic} nodad""")
        self.run("""ethtool -L virtio4 combined 4
            sed -i 's/^bind .*/bind * -::*/; s/^protected-mode .*/protected-mode no/' /etc/redis/redis.conf
            systemctl stop redis-server""")
        self.run('install -t /opt "$1"/{holder,idle_peer}.py "$2"/{copies,tasio.deb}', str(PROGRAMS), str(LAB))
        self.run('install -t /opt "$1"', str(PROJECT / "lab/store_and_return.py"))
        self.run("apt-get install -qq /opt/tasio.deb; cp /etc/tasio/tasio.toml /root")

    def reset(self) -> None:
        """Undoes what a scenario may have changed, so that the next can share the boot."""
        self.run("""systemctl stop redis-server tasio 'lab-*'; systemctl reset-failed
            cp /root/tasio.toml /etc/tasio; rm -rf /run/tasio/* /var/lib/redis/* /tmp/report*
            rm -rf /etc/systemd/system/redis-server.service.d""")

    def manual(self, page: str, heading: str, language: str) -> list[str]:
        """The blocks of code in one section of the installed manual."""
        text = self.run(f"find /usr/share/doc/tasio -name {page} -exec sed -n '/^## {heading}$/,/^## /p' {{}} +")
        blocks = re.findall(rf"```{language}\n(.*?) *```", text, re.DOTALL)
        assert blocks, f"{page} gives no steps in {language} under {heading}"
        return [textwrap.dedent(block) for block in blocks]

    def edit_redis(self, *settings: str) -> None:
        """Does what `systemctl edit` does, with these settings for Debian's unit."""
        self.write("/etc/systemd/system/redis-server.service.d/override.conf", "\n".join(["[Service]", *settings, ""]))
        self.run("systemctl daemon-reload")

    def start(self, name: str, command: str) -> None:
        """Starts a command in the background, as the unit lab-NAME."""
        self.run(f"systemd-run --quiet --unit lab-{name} --same-dir --setenv TASIO_SOCKET={SOCKET} {command}")

    def start_echo(self, port: int = 7000, launcher: str = "tasio run --") -> None:
        self.start(f"echo{port}", f"env BOTH_FAMILIES=1 {launcher} python3 -BSu /opt/holder.py serve {port}")
        self.until(f"ss -Hltn | grep :{port}")

    def start_store(self, host: str = "::", port: int = 7000, user: str = "", worker: str = "") -> None:
        """Starts the server that `traffic` talks to, under tasio. It binds as `user`, and serves as `worker`."""
        program = f"tasio run -- python3 -BS /opt/store_and_return.py {host} {port} {worker}"
        self.start(f"store{port}", f"--uid {user or 'root'} {program}")
        self.until(f"ss -Hltn | grep :{port}")

    def serve(self, settings: str) -> None:
        """Starts the packaged service."""
        self.write("/etc/tasio/tasio.toml", settings)
        self.run("systemctl restart tasio")

    def stat(self) -> Any:
        return json.loads(self.run(f"TASIO_SOCKET={SOCKET} tasio stat --json"))

    def takeovers(self) -> int:
        """How many times this service has taken a connection over. It must have lost none in giving them back."""
        stat = self.stat()
        print({name: stat.get(name) for name in ["given_back", "not_taken_over", "advice"]})
        assert stat["connections"]["lost_in_giving_back"] == 0
        return int(stat["connections"]["taken_over"])
