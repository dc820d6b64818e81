"""The nginx configuration in docs/deploy.md, with only its addresses and paths replaced."""

import re
import shutil
import socket
import ssl
import subprocess
from pathlib import Path

import httpx
import pytest

pytestmark = pytest.mark.slow
MAIN_CONFIGURATION = """
daemon off;
master_process off;
pid nginx.pid;
events {}
http {
    access_log access.log;
    %s
    include site.conf;
}
"""


@pytest.fixture
def proxy(server, tmp_path, wait_until):
    """Yields a client that verifies the certificate of kuji.example."""
    if not (nginx := shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")):
        pytest.skip("nginx is not installed")
    options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem"
    subject = "-subj /CN=kuji.example -addext subjectAltName=DNS:kuji.example,IP:127.0.0.1"
    subprocess.run(
        ["openssl", *options.split(), *subject.split()], cwd=tmp_path, check=True, capture_output=True
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    page = (Path(__file__).parents[2] / "docs/deploy.md").read_text("utf-8")
    site = re.search(r"^```nginx\n(.*?)^```", page, re.M | re.S)[1]
    replacements = {
        ":8000": f":{server.port}",
        "listen 443": f"listen 127.0.0.1:{port}",
        "/etc/kuji": str(tmp_path),
    }
    for old, new in replacements.items():
        assert old in site
        site = site.replace(old, new)
    (tmp_path / "site.conf").write_text(site, "utf-8")
    temporary_paths = (
        f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (tmp_path / "nginx.conf").write_text(MAIN_CONFIGURATION % " ".join(temporary_paths), "utf-8")
    context = ssl.create_default_context(cafile=tmp_path / "cert.pem")
    with (
        subprocess.Popen([nginx, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]) as process,
        httpx.Client(
            base_url=f"https://127.0.0.1:{port}", verify=context, timeout=300, trust_env=False
        ) as client,
    ):
        try:
            wait_until(lambda: (tmp_path / "nginx.pid").exists() or process.poll() is not None)
            yield client
        finally:
            process.terminate()


def test_the_documented_proxy_serves_clients_and_the_dashboard(server, proxy, tmp_path):
    path = server.create_experiment(policy="thompson")
    client_headers = {"Authorization": f"Bearer {server.client_key}", "Origin": "https://shop.example"}
    assert (proxy.head("/healthz").status_code, proxy.get("/kuji.js").status_code) == (200, 200)
    assert proxy.post(f"{path}/decisions").status_code == 401

    first, retry = (
        proxy.post(f"{path}/decisions", headers=client_headers | {"Idempotency-Key": "k"}) for _ in range(2)
    )
    assert first.json() == retry.json()
    assert first.headers["access-control-allow-origin"] == "https://shop.example"
    reward = proxy.post(f"{path}/rewards", json={"id": first.json()["id"]}, headers=client_headers)
    assert reward.json() == {"status": "counted"}
    for size, status in ((4 * 2**20, 200), (4 * 2**20 + 1, 413)):
        assert (
            proxy.post(f"{path}/decisions", content=b"{}".ljust(size), headers=client_headers).status_code
            == status
        )

    # The dashboard's requests come from the proxy's origin, which must count as the server's own.
    admin_headers = {"Authorization": f"Bearer {server.admin_key}", "Origin": str(proxy.base_url)}
    assert proxy.put(f"{path}/state", json={"state": "paused"}, headers=admin_headers).status_code == 200
    assert proxy.get(f"{path}/export", headers=admin_headers).text.count("\n") == 3
    assert "kuji_" not in (tmp_path / "access.log").read_text("utf-8")
