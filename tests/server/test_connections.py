"""Clients that hold a connection and do not use it."""

import json
import signal
import socket
import sys
import time
from contextlib import ExitStack, closing

import pytest

from tests.cli.inline import call
from tests.serving import SHORT_STALL, Server, eventually, patched

TEXT = "/v1/completions"
HEAD = f"POST {TEXT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n".encode()
STEP = "import time\nfrom bonsai_mlx.engine.core import EngineCore\nstep = EngineCore.step\n"


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), timeout=60)


def is_closed(client):
    try:
        return client.recv(1) == b""
    except ConnectionResetError:
        return True


def test_more_idle_connections_than_files_do_not_block_the_server_or_flood_its_log():
    few_files = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))"
    with Server(command=patched(few_files)) as server, ExitStack() as stack:
        idle = [stack.enter_context(connect(server)) for _ in range(68)]
        assert server.ask("/health")[0] == 200
        assert is_closed(idle[0])
        assert server.log.count("ulimit") == 1 and len(server.log.splitlines()) < 10


def test_a_uvicorn_without_the_class_that_we_extend_is_refused_clearly(monkeypatch):
    monkeypatch.delitem(sys.modules, "bonsai_mlx.server.guards.connection", raising=False)
    monkeypatch.setitem(sys.modules, "uvicorn.protocols.http.h11_impl", None)
    done = call("serve", "demo", "--port", 0)
    assert done.returncode == 1 and "cannot run on uvicorn" in done.stderr


def test_only_a_client_that_has_gone_quiet_in_its_own_turn_is_dropped():
    slow = (
        "import bonsai_mlx.server.guards.connection as c; c.IDLE_SECONDS = 2\n"
        "from bonsai_mlx.engine.core import EngineCore; EngineCore.step = lambda _: False"
    )
    with Server("--timeout", 3, command=patched(slow)) as server, ExitStack() as stack:
        waiting = stack.enter_context(closing(server.send(TEXT, {"prompt": "Hi"})))
        *quiet, dripping = (stack.enter_context(connect(server)) for _ in range(4))
        for client, sent in zip(quiet, (b"", HEAD[:20], HEAD % 9 + b"{"), strict=True):
            client.sendall(sent)
        for part in (HEAD % 8, *[b" "] * 8):
            dripping.sendall(part)
            time.sleep(0.27)
        assert dripping.recv(12) == b"HTTP/1.1 400"
        assert all(map(is_closed, quiet))
        assert waiting.getresponse().status == 504


@pytest.mark.parametrize(
    "ending", ["timeout", "sigterm", pytest.param("stall", marks=pytest.mark.slow)]
)
def test_a_stream_that_is_never_read_is_closed_at_the_timeout(ending):
    # Large events fill the sockets' buffers at once, however slow the model is.
    wordy = (
        "from bonsai_mlx.protocols.openai import TextCompletion as T\n"
        "T.piece_events = lambda *_: [':' * 500_000 + '\\n\\n']"
    )
    body = json.dumps({"prompt": "Hi", "ignore_eos": True, "stream": True}).encode()
    flags = () if ending == "stall" else ("--timeout", 1)
    # The model steps on, as it would for other clients, so only the connection has stalled.
    busy = f"{SHORT_STALL}\n{STEP}EngineCore.step = lambda self: step(self) or not time.sleep(0.01)"
    with Server(*flags, command=patched(f"{wordy}\n{busy}")) as server, connect(server) as client:
        client.sendall(HEAD % len(body) + body)
        assert client.recv(12) == b"HTTP/1.1 200"
        if ending == "sigterm":
            server.process.send_signal(signal.SIGTERM)
            assert server.process.wait(60) == 0
        eventually(lambda: f"route={TEXT}" in server.log, 20)
        assert "Exception" not in server.log and "Cancel" not in server.log


@pytest.mark.slow
def test_by_default_a_request_may_take_any_time_running_or_queued():
    one_at_a_time = "import bonsai_mlx.engine.scheduler as p; p.MAX_RUNNING = 1"
    slow = f"{STEP}EngineCore.step = lambda self: time.sleep(0.1) or step(self)"
    long = {"prompt": "Hi", "ignore_eos": True, "max_tokens": 40}
    code = "\n".join([SHORT_STALL, one_at_a_time, slow])
    with (
        Server("--draft", "off", command=patched(code)) as server,
        closing(server.send(TEXT, long | {"stream": True})) as streamed,
    ):
        eventually(lambda: server.metric("bonsai_generated_tokens_total"))
        assert server.ask("/v1/embeddings", {"input": "oak"})[0] == 200
        assert server.ask(TEXT, long)[1]["usage"]["completion_tokens"] == 40
        assert b'"length"' in streamed.getresponse().read()


@pytest.mark.slow
def test_by_default_a_request_that_makes_no_progress_is_ended():
    stuck = f"{SHORT_STALL}\n{STEP}EngineCore.step = lambda _: False"
    with Server(command=patched(stuck)) as server:
        for route, body in ((TEXT, {"prompt": "Hi"}), ("/v1/embeddings", {"input": "oak"})):
            status, answer, _ = server.ask(route, body)
            assert status == 504 and "no progress for 2 seconds" in answer["error"]["message"]


@pytest.mark.slow
def test_a_connection_serves_one_request_after_another():
    with Server() as server, closing(server.send("/health")) as connection:
        first = connection.sock
        connection.getresponse().read()
        connection.request("POST", TEXT, json.dumps({"prompt": "Hi", "max_tokens": 1}))
        assert connection.sock is first and connection.getresponse().status == 200
