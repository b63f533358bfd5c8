"""`tasio enable` and `tasio disable`, on Debian's own units."""

import pytest

from guest import PROJECT

pytestmark = pytest.mark.kernels("6.12")

# What each unit is known to systemd as, where its processes are.
UNITS = {
    "redis-server": "redis-server",
    "postgresql": "postgresql@15-main",
    "nginx": "nginx",
    "memcached": "memcached",
    "icecast2": "icecast2",
}


def processes_with_tasio(server, unit):
    script = """for pid in $(cat "/sys/fs/cgroup$(systemctl show -P ControlGroup "$1")/cgroup.procs"); do
        grep -c libtasio_sock /proc/$pid/maps || true; done"""
    return [count != "0" for count in server.run(script, UNITS[unit]).split()]


def check_accelerated(server, unit):
    assert UNITS[unit] in server.run("tasio run --no-zio -- python3 -BS /opt/converse.py $1", unit)


def upgrade_nginx(server):
    old = server.run("cat /run/nginx.pid").strip()
    server.run(f"kill -USR2 {old}")
    server.until(f"test -s /run/nginx.pid.oldbin && test $(cat /run/nginx.pid) != {old}")
    server.run(f"kill -QUIT {old}")
    server.until(f"! kill -0 {old}")


@pytest.mark.parametrize("unit", UNITS)
def test_a_unit_is_accelerated_from_enable_to_disable(server, unit):
    server.run('install -t /opt "$1"', str(PROJECT / "lab/converse.py"))
    server.run("sed -i '/^host/s/scram-sha-256/trust/' /etc/postgresql/15/main/pg_hba.conf")
    before = server.run("systemctl cat $1; find /etc/systemd/system", UNITS[unit])
    server.run("tasio enable --dry-run $1", unit)
    assert server.run("systemctl cat $1; find /etc/systemd/system", UNITS[unit]) == before
    try:
        server.run("tasio enable $1; systemctl restart $1 $2", unit, UNITS[unit])
        server.until("tasio stat && ss -Hltn | grep -E ':(6379|5432|80|11211|8000) '")
        check_accelerated(server, unit)
        if server.run("systemctl show -P CanReload $1", unit).strip() == "yes":
            server.run("systemctl reload $1", unit)
            server.until("! pgrep -f 'worker process is shuttin[g]'")
            check_accelerated(server, unit)
        if unit == "nginx":
            upgrade_nginx(server)
            check_accelerated(server, unit)
        assert all(processes_with_tasio(server, unit))
        assert "it has libtasio_sock.so, but not" in server.run("tasio doctor --pid $(pgrep -o ${1:0:8})", unit)

        server.run("tasio disable $1; systemctl restart $1 $2", unit, UNITS[unit])
        assert server.run("systemctl cat $1; find /etc/systemd/system", UNITS[unit]) == before
        assert set(processes_with_tasio(server, unit)) == {False}
    finally:
        server.run("systemctl stop $1 $2; tasio disable $1", unit, UNITS[unit])


def test_mistakes_get_one_line_and_only_tasio_s_own_file_is_removed(server):
    for command, cause in [("enable nothing", "no such unit"), ("enable dbus.socket", "not a service")]:
        assert server.refusal(f"tasio {command} 2>&1").count(cause) == 1
    folder = "/etc/systemd/system/redis-server.service.d"
    server.write(f"{folder}/override.conf", "[Service]\nEnvironment=LD_PRELOAD=libm.so.6\n")
    server.run("systemctl daemon-reload; tasio enable redis; tasio enable redis")
    assert "/libtasio_sock.so:libm.so.6 " in server.run("systemctl show -P Environment redis-server")
    assert server.run(f"tasio disable redis >&2; ls {folder}").split()[-1:] == ["override.conf"]
    server.write(f"{folder}/tasio.conf", "[Service]\n")
    assert "did not write it" in server.refusal("tasio disable redis-server 2>&1")
