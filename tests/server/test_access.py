"""Who may reach a server: its address, its key, and the hosts and origins that it answers."""

import os
import socket
from contextlib import closing
from http.client import HTTPConnection

import pytest

from tests.cli.inline import call
from tests.image.packs import write_pack
from tests.isolation import only_loopback
from tests.serving import Server

ROUTE = "/v1/models"


@pytest.fixture
def alone(tmp_path):
    """A network with only loopback, where any address is safe. Yields a clean environment."""
    with only_loopback() as isolated:
        if not isolated:
            pytest.skip("needs a network namespace")
        yield {"PATH": os.environ["PATH"], "HOME": str(tmp_path)}


@pytest.fixture(params=["language", "image"])
def model(request, tmp_path):
    if request.param == "language":
        return "demo"
    write_pack(tmp_path, 2)
    return tmp_path


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "0"])
def test_a_server_beyond_loopback_does_not_start_with_no_key(alone, host):
    done = call("serve", "missing.gguf", "--port", 0, "--host", host)
    assert done.returncode and "Listening" not in done.stderr
    assert "--api-key" in done.stderr and "--allow-no-key" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["--allow-no-key"], ["--api-key", "k"]], ids=["open", "locked"])
def test_beyond_loopback_a_foreign_page_is_still_refused(alone, model, flags):
    with Server("--host", "0.0.0.0", *flags, model=model, env=alone) as server:

        def status(host, origin):
            return server.ask(ROUTE, host=host, origin=origin, x_api_key="k")[0]

        for own in ("192.0.2.7:80", "[2001:db8::7]:80", f"{socket.gethostname()}:80"):
            assert status(own, f"http://{own}") == status(own, f"https://{own}") == 200
            assert status(own, "http://evil.example") == status(own, "null") == 403
        # A page that has pointed its own name at us lacks the key, so a key makes any name safe.
        assert status("any.example", "http://any.example") == (200 if "k" in flags else 403)


@pytest.mark.slow
def test_origins_and_hosts_match_as_people_write_them():
    origins = ["vscode-webview://*", "https://*.a.example, http://[::1]:*", "HTTP://B.example:80/"]
    flags = [word for origin in origins for word in ("--cors-origin", origin)]
    with Server(*flags, "--allow-host", "*.lan,http://box:8080/") as server:
        for origin in (
            "vscode-webview://1a",
            "https://x.a.example",
            "http://[::1]:3",
            "http://b.example",
        ):
            status, _, headers = server.ask(ROUTE, origin=origin)
            assert (status, headers["access-control-allow-origin"]) == (200, origin)
            with closing(HTTPConnection("127.0.0.1", server.port)) as browser:
                asking = {"Origin": origin, "Access-Control-Request-Method": "POST"}
                browser.request("OPTIONS", ROUTE, headers=asking)
                assert browser.getresponse().status == 200
        for origin in ("https://xa.example", "https://x.a.example.org", "http://x.a.example", ""):
            assert server.ask(ROUTE, origin=origin)[0] == 403
        hosts = ("mac.lan:80", "box", "mac.lan.example", "192.0.2.7")
        assert [server.ask(ROUTE, host=host)[0] for host in hosts] == [200, 200, 403, 403]


@pytest.mark.parametrize("origin", ["localhost:3000", "http://a.example/app", "http://"])
def test_an_origin_that_could_never_match_is_refused(origin):
    done = call("serve", "missing.gguf", "--port", 0, "--cors-origin", origin)
    assert done.returncode and origin in done.stderr and "Listening" not in done.stderr
