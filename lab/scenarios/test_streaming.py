"""docs/guide/streaming.md: the package's unit for `tasio stream`."""

import pytest

SETTINGS = """ROOT="/srv/my video"
OPTIONS="--listen 443 --user www-data --access-log /var/log/tasio/access.log --cert /root/cert.pem --key /root/key.pem"
"""
CERTIFY = """openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost \
    -out /root/cert.pem -keyout /root/key.pem"""
FETCH = """python3 -BSc 'import ssl, sys, urllib.request
context = ssl.create_default_context(cafile="/root/cert.pem")
sys.stdout.buffer.write(urllib.request.urlopen("https://localhost/film.ts", context=context).read())' |
    cmp - '/srv/my video/film.ts'"""


@pytest.mark.parametrize("service", ["start", "stop"])
def test_the_unit_serves_as_its_user_and_survives_reloads_and_rotation(server, service):
    server.run("mkdir -p '/srv/my video'; head -c 3000000 /dev/urandom >'/srv/my video/film.ts'")
    server.run(CERTIFY)
    server.write("/etc/tasio/stream.env", SETTINGS)
    server.run("rm -f /var/log/tasio/*; systemctl $1 tasio; systemctl start tasio-stream", service)
    try:
        server.run(FETCH)
        main = server.run("systemctl show -P MainPID tasio-stream").strip()
        assert server.run("ps -o user= $1", main).strip() == "www-data"

        server.run(f"{CERTIFY}; systemctl reload tasio-stream")
        server.until(FETCH)
        server.refusal("echo >/root/key.pem; systemctl reload tasio-stream")
        server.run("mv /var/log/tasio/access.log /var/log/tasio/access.log.1")
        server.run("sed -n '/postrotate/,/endscript/{//!p}' /etc/logrotate.d/tasio | sh -e")
        server.until(f"{FETCH} && grep film.ts /var/log/tasio/access.log")
        assert server.run("systemctl show -P MainPID tasio-stream").strip() == main
    finally:
        server.run("systemctl stop tasio-stream")
    assert server.run("systemctl show -P Result tasio-stream").strip() == "success"
    assert "WARN" not in server.run(f"journalctl _PID={main} | grep -v handshake")
