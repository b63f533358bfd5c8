"""A guest under QEMU's software emulation, controlled through its agent on a virtio serial port."""

import base64
import json
import os
import socket
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

PROJECT = Path(__file__).resolve().parents[1]
# ci/lab builds the images and the programs there, in Cargo's target directory.
LAB = Path(os.environ["LAB_DIRECTORY"])
SHARES = [PROJECT, LAB.parent]
BOOT_SECONDS = 300
PATIENCE = 90


def eventually(what: str, holds: Callable[[], object], seconds: float = PATIENCE) -> None:
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.2)


def option(kind: str, **values: object) -> str:
    """The value of one of QEMU's options. A comma in a path is doubled."""
    return ",".join([kind, *(f"{key}={str(value).replace(',', ',,')}" for key, value in values.items())])


class Guest:
    """One boot of an image, whose disk stays as it was. The `SHARES` appear read-only, at their own paths."""

    def __init__(self, qemu: list[str], image: Path, kernel: str, words: str, work: Path, cpus: int = 2):
        self.console = work / "console"
        self.agent, far_end = socket.socketpair()
        self.answers = self.agent.makefile("rb")
        command = [*qemu, "-accel", "tcg", "-smp", str(cpus), "-nodefaults", "-no-reboot", "-display", "none"]
        command += ["-kernel", str(image / kernel / "vmlinuz"), "-initrd", str(image / kernel / "initrd")]
        command += ["-append", f"panic=-1 loglevel=5 {words}", "-serial", f"file:{self.console}"]
        command += ["-drive", option("if=none", id="root", file=image / "disk.raw", format="raw", snapshot="on")]
        command += ["-device", "virtio-blk-pci,drive=root", "-device", "virtio-rng-pci"]
        command += ["-chardev", f"socket,id=agent,fd={far_end.fileno()}", "-device", "virtio-serial-pci"]
        command += ["-device", "virtserialport,chardev=agent,name=org.qemu.guest_agent.0"]
        for number, folder in enumerate(SHARES):
            share = option("local", path=folder, mount_tag=f"share{number}", security_model="none", readonly="on")
            command += ["-virtfs", share + ",multidevs=remap"]
        with far_end:
            self.qemu = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[far_end.fileno()])

    def await_boot(self) -> None:
        self.agent.settimeout(BOOT_SECONDS)
        self.ask("guest-ping")
        self.agent.settimeout(PATIENCE)
        for number, folder in enumerate(SHARES):
            options = "trans=virtio,ro,cache=loose,msize=512000"
            self.run(f'mkdir -p "$1"; mount -t 9p -o {options} share{number} "$1"', str(folder))

    def stop(self) -> None:
        self.qemu.kill()
        self.qemu.wait()
        self.answers.close()
        self.agent.close()

    def ask(self, command: str, **arguments: object) -> Any:
        self.agent.sendall(json.dumps({"execute": command, "arguments": arguments}).encode() + b"\n")
        answer = json.loads(self.answers.readline() or '{"error": "the guest has stopped"}')
        assert "return" in answer, answer
        return answer["return"]

    def attempt(
        self, script: str, *arguments: str, text: str = "", seconds: float = PATIENCE, is_quiet: bool = False
    ) -> tuple[int, str]:
        """Runs a script as root, with `text` as its input. Gives its status, and both of its outputs as one."""
        words = ["-eo", "pipefail", "-c", f"exec 2>&1; cd /tmp; {script}", "bash", *arguments]
        streams = {"capture-output": True, "input-data": base64.b64encode(text.encode() or b"\n").decode()}
        pid = self.ask("guest-exec", path="/bin/bash", arg=words, **streams)["pid"]
        began = time.monotonic()
        while not (state := self.ask("guest-exec-status", pid=pid))["exited"]:
            waited = time.monotonic() - began
            assert waited < seconds, f"this hangs: {script}"
            time.sleep(min(0.05 + waited / 10, 2))
        output = base64.b64decode(state.get("out-data", "")).decode(errors="replace")
        if not is_quiet:
            print(f"guest$ {script}\n{output}", end="")
        return state.get("exitcode", 128 + state.get("signal", 0)), output

    def run(self, script: str, *arguments: str, text: str = "", seconds: float = PATIENCE) -> str:
        status, output = self.attempt(script, *arguments, text=text, seconds=seconds)
        assert status == 0, f"`{script}` ended with {status}:\n{output}"
        return output

    def refusal(self, script: str) -> str:
        """The output of a script that must fail."""
        status, output = self.attempt(script)
        assert status != 0, f"`{script}` succeeded:\n{output}"
        return output

    def until(self, script: str) -> None:
        eventually(f"`{script}` succeeds", lambda: self.attempt(script)[0] == 0)

    def write(self, path: str, text: str) -> None:
        self.run('install -D -m 644 /dev/stdin "$1"', path, text=text)
