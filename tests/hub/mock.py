"""A stand-in for the Hub, on loopback."""

import hashlib
import json
import re
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from bonsai_mlx.hub.sources import DEMO
from tests.cli.inline import call
from tests.helpers import run

REPO = "prism-ml/Ternary-Bonsai-1.7B-gguf"
DEFAULT = f"{REPO}/Ternary-Bonsai-1.7B-PQ2_0.gguf"
BAD_TOKEN = "Invalid credentials in Authorization header"


def git_id(data):
    command = ["git", "hash-object", "--stdin"]
    return subprocess.check_output(command, input=data).decode().strip()


class Handler(BaseHTTPRequestHandler):
    """Like the Hub, it serves small files itself, and redirects for weights."""

    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", headers=(), send=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:send])

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path).strip("/")
        hub.requests += 1
        revision = re.search("(?:resolve|revision|storage)/([^/]+)", path)
        commit, self.files = hub.at(revision and revision[1])
        if path.startswith("storage/"):
            return self.send_file(path.split("/", 2)[2], {})
        repo = "/".join(path.removeprefix("api/models/").split("/")[:2])
        listing = [n.removeprefix(f"{repo}/") for n in self.files if n.startswith(f"{repo}/")]
        if "Authorization" in self.headers:
            return self.reply(401, headers={"X-Error-Message": BAD_TOKEN})
        if "gated" in repo:
            return self.reply(401, headers={"X-Error-Code": "GatedRepo"})
        if not listing:
            return self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        if path.startswith("api/"):
            info = {"id": repo, "siblings": [{"rfilename": name} for name in listing]}
            return self.reply(200, json.dumps(info).encode())
        if (name := re.sub("resolve/[^/]+/", "", path)) not in self.files:
            return self.reply(404, headers={"X-Error-Code": "EntryNotFound"})

        data, headers = self.files[name], {"X-Repo-Commit": commit}
        if name.endswith((".json", ".jinja")):
            return self.send_file(name, headers | {"ETag": f'"{git_id(data)}"'})
        headers |= {
            "Location": f"http://127.0.0.1:{hub.server_port}/storage/{commit}/{quote(name)}",
            "X-Linked-ETag": f'"{hashlib.sha256(data).hexdigest()}"',
            "X-Linked-Size": len(data),
        }
        return self.reply(302, headers=headers)

    do_HEAD = do_GET  # noqa: N815

    def send_file(self, name, headers):
        data, fault = self.files[name], self.server.fault
        start = int(self.headers.get("Range", "bytes=0-")[6:].split("-")[0])
        if fault == "no length":
            headers["Content-Length"] = None
        if self.command == "HEAD":
            return self.reply(200, data, headers)
        self.server.sent.append((name, start))
        bodies = {"html": b"<!DOCTYPE html>Sign in", "text": b"Blocked", "wrong": data[::-1]}
        if fault in bodies:
            return self.reply(200, bodies[fault], headers)
        if fault == "drop":  # The client tries again at once, and must not succeed.
            return self.reply(403) if start else self.reply(200, data, headers, len(data) // 2)
        if fault == "ends early":
            return self.reply(200, data[:-1], headers | {"Content-Length": None})
        if fault == "no ranges":
            start = 0
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        most = len(data) // 8 if fault == "flaky" else None
        return self.reply(206 if start else 200, data[start:], headers, most)


class Hub(ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.commit, self.fault = {DEFAULT: DEMO.read_bytes()}, "c" * 40, None
        self.branches = {}  # Each one's commit and files, apart from the main branch.
        self.cache = home / "hub"
        self.requests, self.sent = 0, []  # Each file that was sent, and from which byte.
        self.variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(self.cache),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "",
        }
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def at(self, revision):
        """The commit and the files of a branch or a commit. Any unknown one is the main branch."""
        found = (state for name, state in self.branches.items() if revision in (name, state[0]))
        return next(found, (self.commit, self.files))

    def publish(self, repo, folder):
        paths = [path for path in folder.rglob("*") if path.is_file()]
        files = {f"{repo}/{path.relative_to(folder)}": path.read_bytes() for path in paths}
        self.files |= files
        return set(files)

    def run(self, *arguments, **variables):
        return run(*arguments, variables=self.variables | variables)

    def pulled(self, *arguments):
        """In this process, which the fixture `command` has pointed here."""
        done = call("pull", *arguments)
        assert done.returncode == 0, done.stderr
        return Path(done.stdout.strip())

    def held(self):
        """Each file in the cache but its bookkeeping, with its bytes."""
        paths = (p for part in ("blobs", "snapshots") for p in self.cache.glob(f"*/{part}/**/*"))
        return {path: path.read_bytes() for path in paths if not path.is_dir()}

    def stop(self):
        self.shutdown()
        self.server_close()
