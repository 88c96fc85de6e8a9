"""Have real programs that were made for Ollama each work with our server. Linux only.

    npm install ollama cline @continuedev/cli opencode-ai
    python -m scripts.ollama_clients node_modules [--open-webui PROGRAM] [--only NAME]

Ollama's JavaScript client and Open WebUI talk to the trained toy models. The coding agents get
scripted replies, as in scripts/agents.py: each must run a tool, send back the result, and print the
answer. Everything runs in a network namespace that has only loopback, with an empty home and none
of the caller's variables. The tests run Ollama's Python client.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import httpx2

from scripts import agents
from tests.checkpoints import ROOT
from tests.image_files import red_circle
from tests.serving import Server, eventually, patched
from tests.towers import SEEING

NOTE = "The key is under the juniper."
ANSWER = "I have read the note, and it tells where the key is."
OLLAMA_PORT = 11434  # Cline's command line takes no other address.


class Plan(NamedTuple):
    """An agent's command, which takes the question last, and the tools that the model calls."""

    command: list[str]
    calls: list[dict[str, Any]]


def run(command: list[str], home: Path) -> str:
    variables = {"PATH": os.environ["PATH"], "HOME": str(home)}
    details: dict[str, Any] = {"cwd": home / "work", "env": variables, "input": "", "timeout": 60}
    done = subprocess.run(command, capture_output=True, text=True, **details)
    assert done.returncode == 0, done.stdout[-1000:] + done.stderr[-2000:]
    return done.stdout


def report(server: Server, expected_refusals: int = 0) -> None:
    """Print the routes that the client used. A client may hide a refusal, so look for those too."""
    requests = Counter(re.findall(r"route=(\S+) status=(\d+)", server.log))
    for (route, status), count in requests.items():
        print(f"  {route}: {count} with status {status}")
    refusals = sum(count for (_, status), count in requests.items() if status != "200")
    assert refusals == expected_refusals, server.log[-2000:]


def javascript(modules: Path, home: Path) -> None:
    (image := home / "circle.png").write_bytes(red_circle())
    with Server("demo", SEEING, model=None) as server:
        program = ROOT / "scripts/ollama_client.mjs"
        run(["node", *map(str, (program, server.url, image, modules))], home)
        report(server, expected_refusals=1)


def cline(programs: Path, url: str, home: Path) -> Plan:
    command = [str(programs / "cline"), "--provider", "ollama", "--model", "model"]
    calls = [
        {"name": "run_commands", "arguments": {"commands": ["cat note.txt"]}},
        {"name": "submit_and_exit", "arguments": {"summary": ANSWER, "verified": True}},
    ]
    return Plan(command, calls)


def continue_cli(programs: Path, url: str, home: Path) -> Plan:
    model = {"name": "bonsai", "provider": "ollama", "model": "model", "apiBase": url}
    config = {"name": "local", "version": "1.0.0", "schema": "v1", "models": [model]}
    (file := home / "config.yaml").write_text(json.dumps(config))
    command = [str(programs / "cn"), "--config", str(file), "--print"]
    return Plan(command, [{"name": "Read", "arguments": {"filepath": "note.txt"}}])


def opencode(programs: Path, url: str, home: Path) -> Plan:
    provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": f"{url}/v1"}}
    config = {"provider": {"bonsai": provider | {"models": {"model": {}}}}, "model": "bonsai/model"}
    (home / "work/opencode.json").write_text(json.dumps(config))
    call = {"name": "read", "arguments": {"filePath": str(home / "work/note.txt")}}
    return Plan([str(programs / "opencode"), "run"], [call])


def agent(set_up: Callable[[Path, str, Path], Plan], modules: Path, home: Path) -> None:
    if not (model := home.parent / "model").exists():
        agents.write_model(model, None, ROOT / "tests/template.jinja")
    (home / "work/note.txt").write_text(NOTE)
    player = patched(f"import scripts.agents as a; a.play(a.Path({str(home)!r}))")
    with Server("--port", OLLAMA_PORT, "--draft", "off", model=model, command=player) as server:
        command, calls = set_up(modules / ".bin", server.url, home)
        replies = [*(agents.spelled(call, in_xml=False) for call in calls), ANSWER]
        (home / "replies.json").write_text(json.dumps(replies))
        printed = run([*command, "What is in note.txt?"], home)
        report(server)
    assert NOTE in (home / "requests.jsonl").read_text(), "The tool's result did not come back."
    assert ANSWER in printed, printed[-1000:]


def open_webui(program: Path, home: Path) -> None:
    """Use Open WebUI's own API, as its page does: list, chat, embed a text, and unload."""
    with Server("demo", SEEING, model=None) as server, (home / "log").open("w") as log:
        variables = {
            "PATH": os.environ["PATH"],
            "HOME": str(home),
            "DATA_DIR": str(home / "work"),
            "OFFLINE_MODE": "true",
            "WEBUI_AUTH": "false",
            "ENABLE_OPENAI_API": "false",
            "OLLAMA_BASE_URL": server.url,
            "RAG_EMBEDDING_ENGINE": "ollama",
            "RAG_EMBEDDING_MODEL": "demo",
        }
        command = [str(program), "serve", "--host", "127.0.0.1", "--port", "3000"]
        process = subprocess.Popen(command, cwd=home, env=variables, stdout=log, stderr=log)
        web = httpx2.Client(base_url="http://127.0.0.1:3000", timeout=120)

        def is_up() -> bool:
            assert process.poll() is None, (home / "log").read_text()[-2000:]
            with suppress(httpx2.ConnectError):
                return web.get("/health").is_success
            return False

        def post(path: str, **body: object) -> httpx2.Response:
            response = web.post(path, json=body)
            assert response.is_success, f"{path}: {response.text}"
            return response

        def loaded() -> list[str]:
            return [model["name"] for model in server.ask("/api/ps")[1]["models"]]

        try:
            eventually(is_up, seconds=300)
            token = post("/api/v1/auths/signin", email="", password="").json()["token"]
            web.headers["Authorization"] = f"Bearer {token}"
            listed = {model["id"] for model in web.get("/api/models").json()["data"]}
            assert listed >= {"demo:latest", "toy_vision:latest"}, listed
            assert web.get("/ollama/api/version").json()["version"]
            question = [{"role": "user", "content": "What is 2 + 3?"}]
            chat = {"model": "demo:latest", "messages": question, "params": {"temperature": 0}}
            events = post("/api/chat/completions", **chat, stream=True).text
            chunks = [json.loads(data) for data in re.findall(r"(?m)^data: (\{.*)", events)]
            assert "5" in "".join(c["choices"][0]["delta"].get("content") or "" for c in chunks)
            assert chunks[-1]["usage"]["response_token/s"] > 0
            post("/api/v1/retrieval/process/text", name="note", content=NOTE)
            assert loaded() == ["demo:latest"]
            post("/ollama/api/unload", model="demo:latest")
            assert loaded() == []
        finally:
            process.kill()
        report(server)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("modules", type=Path, help="the node_modules that has the clients")
    parser.add_argument("--open-webui", type=Path, help="the installed program")
    parser.add_argument("--only", action="append", metavar="NAME", help="a client to run")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    modules = given.modules.absolute()
    clients: dict[str, Callable[[Path], None]] = {
        "javascript": partial(javascript, modules),
        "cline": partial(agent, cline, modules),
        "continue": partial(agent, continue_cli, modules),
        "opencode": partial(agent, opencode, modules),
    }
    if given.open_webui:
        clients["open-webui"] = partial(open_webui, given.open_webui.absolute())
    if not set(names := given.only or clients) <= set(clients):
        parser.error(f"--only takes {', '.join(clients)}.")
    if not given.inside:
        with tempfile.TemporaryDirectory() as folder:
            return agents.isolate(folder, "scripts.ollama_clients")

    agents.start_loopback()
    os.chdir(given.inside)  # Away from any .env.
    failed = False
    for name in names:
        print(name, flush=True)
        (given.inside / name / "work").mkdir(parents=True)
        try:
            clients[name](given.inside / name)
        except (AssertionError, OSError, subprocess.TimeoutExpired) as fault:
            print(f"  FAILED. {fault}")
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
