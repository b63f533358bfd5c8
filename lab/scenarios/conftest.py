"""The guests that scenarios share, and what is kept of one when a scenario fails."""

import contextlib
import shutil

import pytest

from guest import LAB
from server import Server, peer

KERNELS = {
    "6.1": "linux-image-amd64",
    "6.12": "linux-image-6.12-amd64",
    "6.12-8cpus": "linux-image-6.12-amd64",
    "6.12.100": "linux-image-6.12.100+deb12-amd64",
}


def pytest_configure(config):
    config.addinivalue_line("markers", "kernels(*names): the kernels to run on, if not 6.1 and 6.12")


def pytest_generate_tests(metafunc):
    if "booted" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("kernels")
        # A boot is shared only by scenarios whose parameter is the very same object.
        kernels = [name for name in KERNELS if name in (marker.args if marker else ["6.1", "6.12"])]
        metafunc.parametrize("booted", kernels, indirect=True, scope="session")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Puts the scenarios of one boot together."""
    items.sort(key=lambda item: item.callspec.params.get("booted") or item.callspec.params["arm64"])


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item):
    report = (yield).get_result()
    guest = getattr(item.session, "guest", None)
    if report.failed and guest:
        kept = LAB / "failures" / item.name
        kept.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(OSError, AssertionError):
            (kept / "journal").write_text(guest.attempt("journalctl --boot --no-pager || dmesg", is_quiet=True)[1])
        shutil.copy(guest.console, kept)
        report.sections.append(("the console and the journal", str(kept)))


@pytest.fixture(scope="session")
def booted(request, tmp_path_factory):
    if request.param == "6.12.100" and not (LAB / "amd64" / KERNELS[request.param]).exists():
        pytest.skip("Debian no longer has this kernel")
    cpus = 8 if request.param.endswith("8cpus") else 2
    guest = Server(LAB / "amd64", KERNELS[request.param], tmp_path_factory.mktemp("server"), cpus)
    guest.kernel, request.session.guest = request.param, guest
    request.addfinalizer(guest.stop)
    guest.set_up()
    return guest


@pytest.fixture
def server(booted):
    yield booted
    booted.reset()


@pytest.fixture
def finish_frames():
    """Has the peer cut its frames and finish their checksums, as on a wire. Attaching can undo that."""
    taps = []

    def finish(*nics):
        taps.extend(nics)
        for nic in nics:
            peer("ethtool", "-K", nic, "tx", "off")

    yield finish
    for nic in taps:
        peer("ethtool", "-K", nic, "tx", "on")
