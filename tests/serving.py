"""A real server process on loopback."""

import http.client
import json
import re
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from tests.helpers import COMMAND

SHORT_STALL = "import bonsai_mlx.server.settings as s; s.STALL_SECONDS = 2"  # For `patched`.


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result


def patched(code):
    """A command that runs `code`, and then the program."""
    return [COMMAND[0], "-c", f"{code}\nfrom bonsai_mlx.cli.main import main\nmain()"]


class Server:
    def __init__(self, *flags, model="demo", command=COMMAND, ready=True, **process):
        """`model` may be a list. `process` holds keywords of `Popen`, such as `cwd` and `env`."""
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        models = model if isinstance(model, list) else ["-m", model] if model else []
        arguments = ["serve", *models, "--port", 0, *flags]
        self.process = subprocess.Popen(
            [*command, *map(str, arguments)], stderr=self._log, **process
        )
        self.port = int(eventually(self._listening)[1])
        self.url = f"http://127.0.0.1:{self.port}"
        eventually(lambda: self.ask("/health")[0] == 200 or not ready)

    def _listening(self):
        assert self.process.poll() is None, self.log
        return re.search(r"Listening on http://\S+:(\d+)", self.log)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        assert "Traceback" not in self.log and "Internal error" not in self.log, self.log

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def send(self, path, body=None, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def ask(self, path, body=None, **headers):
        connection = self.send(path, body, **headers)
        response = connection.getresponse()
        text = response.read().decode()
        connection.close()
        is_json = response.headers["content-type"] == "application/json"
        return response.status, json.loads(text) if is_json else text, response.headers

    def events(self, path, body, **headers):
        """Stream a request, and return the JSON of each event."""
        status, text, _ = self.ask(path, body | {"stream": True}, **headers)
        assert status == 200, text
        return [json.loads(data) for data in re.findall(r"(?m)^data: (\{.*)", text)]

    def metric(self, name):
        return float(re.search(rf"(?m)^{name} (.*)", self.ask("/metrics")[1])[1])

    def by_model(self, name):
        """A metric of a server with several models."""
        lines = re.findall(rf'(?m)^{name}{{model="(.*)"}} (.*)', self.ask("/metrics")[1])
        return {model: float(value) for model, value in lines}

    def loaded(self):
        return {model["id"] for model in self._listed() if model["status"]["value"] == "loaded"}

    def offered(self):
        return [model["id"] for model in self._listed()]

    def _listed(self):
        return self.ask("/v1/models")[1]["data"]

    def resident(self):
        return psutil.Process(self.process.pid).memory_info().rss
