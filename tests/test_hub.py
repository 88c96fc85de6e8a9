"""Downloads, against a stand-in for the Hub on loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from bonsai_mlx import ModelError
from bonsai_mlx.formats import download
from bonsai_mlx.formats.sources import DEMO
from tests.helpers import run

DEFAULT = "prism-ml/Ternary-Bonsai-1.7B-gguf/Ternary-Bonsai-1.7B-PQ2_0.gguf"


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", headers=(), send=None):
        self.send_response(status)
        for pair in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(*pair)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:send])

    def do_GET(self):
        hub, path = self.server, self.path.split("?")[0].strip("/")
        hub.seen.append((self.command, path, self.headers.get("Range")))
        repo = "/".join(path.removeprefix("api/models/").split("/")[:2])
        files = {
            n.removeprefix(f"{repo}/"): d for n, d in hub.files.items() if n.startswith(f"{repo}/")
        }
        name = path.split("/", 4)[-1]
        if "gated" in repo:
            return self.reply(403, headers={"X-Error-Code": "GatedRepo"})
        if not files:
            return self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        if path.startswith("api/"):
            return self.reply(
                200,
                json.dumps({"id": repo, "siblings": [{"rfilename": n} for n in files]}).encode(),
            )
        if name not in files:
            return self.reply(404, headers={"X-Error-Code": "EntryNotFound"})
        data, start = files[name], int(self.headers.get("Range", "bytes=0-")[6:].split("-")[0])
        headers = {"X-Repo-Commit": "c" * 40, "ETag": hashlib.sha256(data).hexdigest()}
        if self.command == "GET" and hub.fault in ("html", "wrong"):
            return self.reply(
                200, b"<!DOCTYPE html>Sign in" if hub.fault == "html" else data[::-1], headers
            )
        if hub.fault == "drop" and start:
            return self.reply(403)
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        return self.reply(
            206 if start else 200,
            data[start:],
            headers,
            len(data) // 2 if hub.fault == "drop" else None,
        )

    do_HEAD = do_GET  # noqa: N815


@pytest.fixture
def hub(tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files, server.seen, server.fault = {DEFAULT: DEMO.read_bytes()}, [], None
    variables = {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HUB_CACHE": str(tmp_path / "hub"),
    }
    variables |= {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
    server.run = lambda *arguments, **more: run(*arguments, variables=variables | more)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_the_default_model_is_fetched_once_and_then_needs_no_network(hub):
    info = json.loads(hub.run("info", "--json").stdout)
    assert (info["path"], info["size"], info["config"]["layers"], hub.seen) == (
        None,
        463_290_464,
        28,
        [],
    )

    done = hub.run("generate", "What is 2 + 2?")
    assert done.stdout == "2 + 2 = 4.\n" and "Downloading" in done.stderr and " kB)" in done.stderr
    hub.seen.clear()
    for offline in "01":
        assert (
            hub.run("generate", "What is 2 + 2?", HF_HUB_OFFLINE=offline).stdout == "2 + 2 = 4.\n"
        )
    assert hub.seen == []


def test_bad_downloads_are_not_kept_and_a_broken_one_resumes(hub):
    for hub.fault in ("html", "wrong"):
        assert "web page or is damaged" in hub.run("pull", "ternary-1.7b").stderr
    hub.files[DEFAULT] += bytes(30_000_000)  # The library writes what it gets in pieces of 10 MB.
    hub.fault = "drop"
    assert hub.run("pull", "ternary-1.7b").returncode == 1
    hub.fault, hub.seen = None, []
    with open(hub.run("pull", "ternary-1.7b").stdout.strip(), "rb") as file:
        assert file.read() == hub.files[DEFAULT]
    assert [
        bool(ranged) for method, path, ranged in hub.seen if method == "GET" and "resolve" in path
    ] == [True]


def test_only_the_files_that_are_needed_are_fetched(hub, folder):
    wanted = {f"a/folder/{path.name}": path.read_bytes() for path in folder(shards=2).iterdir()}
    wanted["a/ggufs/M-PQ2_0.gguf"] = DEMO.read_bytes()
    spare = [
        "folder/README.md",
        "folder/onnx/model_q2.onnx",
        "ggufs/M-F16.gguf",
        "ggufs/M-Q2_0.gguf",
    ]
    hub.files |= wanted | {f"a/{name}": b"spare" for name in spare}
    for name in ("a/folder", "a/ggufs"):
        assert hub.run("pull", name).returncode == 0
        assert hub.run("generate", "-m", name, "Hi", "-n", 1, HF_HUB_OFFLINE="1").returncode == 0
    fetched = {
        path.replace("resolve/main/", "")
        for method, path, _ in hub.seen
        if method == "GET" and "resolve" in path
    }
    assert fetched == set(wanted)


@pytest.mark.parametrize(
    ("name", "variables", "message"),
    [
        ("a/gated", {}, "gated"),
        ("my--org/model", {}, "no such public repo"),
        ("a/missing", {}, "no such public repo"),
        ("prism-ml/Ternary-Bonsai-1.7B-gguf/other.gguf", {}, "no such file"),
        ("bonsai-8b", {"HF_HUB_OFFLINE": "1"}, "HF_HUB_OFFLINE"),
        ("bonsai-8", {}, "Did you mean bonsai-8b"),
    ],
)
def test_each_failure_has_its_own_message(hub, name, variables, message):
    done = hub.run("generate", "-m", name, "Hi", **variables)
    assert done.returncode == 1 and message in done.stderr and "--model demo" in done.stderr


def test_a_hub_that_is_down_is_called_unreachable(hub):
    hub.shutdown()
    hub.server_close()
    assert "unreachable" in hub.run("pull", "bonsai-8b").stderr


def test_free_disk_is_checked_first(tmp_path, monkeypatch):
    monkeypatch.setattr(download.constants, "HF_HUB_CACHE", str(tmp_path))
    too_big = download.Remote("a/b", "m.gguf", shutil.disk_usage(tmp_path).total + 1, "etag")
    with pytest.raises(ModelError, match=r"needs .* free"):
        download.fetch([too_big])
