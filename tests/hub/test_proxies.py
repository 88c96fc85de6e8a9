"""Downloads through a SOCKS proxy on loopback."""

import os
import select
import socket
import socketserver
import threading

import huggingface_hub
import pytest

from tests.cli.inline import call
from tests.hub.mock import DEFAULT


class Socks(socketserver.BaseRequestHandler):
    """SOCKS 5 without a password. It connects to the stand-in for the Hub, and nowhere else."""

    def handle(self):
        client = self.request
        client.recv(64)
        client.sendall(b"\5\0")
        self.server.ports.append(int.from_bytes(client.recv(300)[-2:]))
        with socket.create_connection(self.server.hub.server_address) as hub:
            client.sendall(b"\5\0\0\1" + bytes(6))
            other = {client: hub, hub: client}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                other[ready].sendall(data)


@pytest.fixture
def socks(hub, command, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Socks) as server:
        server.hub, server.ports, server.daemon_threads = hub, [], True
        server.place = f"127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        huggingface_hub.close_session()  # A client reads the variables when it is made.
        yield server
        huggingface_hub.close_session()
        server.shutdown()


@pytest.mark.parametrize("scheme", ["socks", "socks5", "socks5h"])
@pytest.mark.parametrize("variable", ["all_proxy", "ALL_PROXY", "http_proxy"])
def test_a_download_goes_through_a_socks_proxy(hub, socks, monkeypatch, variable, scheme):
    monkeypatch.setenv(variable, address := f"{scheme}://{socks.place}/")
    assert hub.pulled("ternary-1.7b").read_bytes() == hub.files[DEFAULT]
    assert socks.ports == [hub.server_port] * hub.requests and os.environ[variable] == address


@pytest.mark.parametrize("scheme", ["socks", "socks5"])
def test_an_http_proxy_comes_before_the_socks_proxy_beside_it(hub, socks, monkeypatch, scheme):
    monkeypatch.setenv("all_proxy", f"{scheme}://{socks.place}")
    monkeypatch.setenv(
        "http_proxy", hub.variables["HF_ENDPOINT"]
    )  # The mock answers as a proxy too.
    assert hub.pulled("ternary-1.7b").read_bytes() == hub.files[DEFAULT] and not socks.ports


def test_a_proxy_of_another_kind_is_named_without_its_password_and_not_bypassed(hub, socks):
    done = call("pull", "ternary-1.7b", variables={"all_proxy": f"socks4://me:pass@{socks.place}"})
    assert done.returncode == 1 and "all_proxy" in done.stderr and "socks5" in done.stderr
    assert "pass" not in done.stderr and hub.requests == 0
