"""The server under bad requests, unwelcome callers, load, and departures."""

import json
import random
import re
import signal
from contextlib import closing
from http.client import HTTPConnection
from itertools import islice

import pytest

from scripts.load_test import load, load_with_kills, solo_replies
from tests.checkpoints import ROOT
from tests.helpers import mutated, run
from tests.server.bodies import BODIES, CHAT, HI, TEXT, assert_refused
from tests.serving import Server, eventually, patched

ENDLESS = {"prompt": "Hi", "ignore_eos": True, "max_tokens": 4000}
SLOW = ("--backend", "reference")


@pytest.fixture(scope="module")
def server():
    with Server("-n", 3, "--cors-origin", "http://app.example", "--log-format", "json") as running:
        yield running


def test_screenshots_in_a_history_do_not_count_as_text_does(server):
    def status(*parts):
        history = [{"role": "user", "content": list(parts)}, {"role": "assistant", "content": "Ok"}]
        return server.ask("/v1/messages", {"messages": [*history, *HI]})[0]

    data = "AB+/" * 1_250_000
    image = {"type": "image", "source": {"type": "base64", "data": data}}
    assert status(*[image] * 6) == 200
    assert status(*[{"type": "text", "text": data}] * 2) == 413


SLOW_PATHS = ("/api/", "/completion")


@pytest.mark.parametrize(
    "path",
    [pytest.param(p, marks=[pytest.mark.slow] if p.startswith(SLOW_PATHS) else []) for p in BODIES],
)
def test_a_malformed_body_gets_a_4xx_in_the_protocol_s_shape(server, path):
    rng, statuses = random.Random(path), set()
    assert server.ask(path, BODIES[path])[0] == 200
    for data in (
        b"",
        b"{",
        b"\xff",
        b"[" * 100_000,
        b'{"x":' + b"[" * 99 + b"]" * 99 + b"}",
        b" " * 8_000_001,
    ):
        assert_refused(path, *server.ask(path, data)[:2])
    for _ in range(300):
        status, answer, _ = server.ask(path, json.dumps(mutated(BODIES[path], rng)).encode())
        statuses.add(status)
        if status != 200:
            assert_refused(path, status, answer)
    assert 400 in statuses


@pytest.mark.parametrize(
    ("path", "field"),
    [
        (CHAT, {"mirostat": 2}),
        (CHAT, {"n": 17}),
        (CHAT, {"functions": []}),
        (CHAT, {"tool_choice": {"type": "custom", "custom": {"name": "get_weather"}}}),
        (TEXT, {"suffix": "x"}),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused(server, path, field):
    status, answer, _ = server.ask(path, BODIES[path] | field)
    assert status == 400 and next(iter(field)) in answer["error"]["message"]


def test_an_overlong_prompt_gets_400_before_any_stream(server):
    status, answer, _ = server.ask(TEXT, {"prompt": [1] * 5000, "stream": True})
    assert (status, answer["error"]["code"]) == (400, "context_length_exceeded")
    assert "5,000" in answer["error"]["message"] and "4,096" in answer["error"]["message"]


def test_foreign_hosts_and_origins_are_refused_and_named_ones_get_cors(server):
    assert server.ask("/v1/models", host="evil.example")[0] == 403
    assert server.ask("/v1/models", origin="http://evil.example")[0] == 403
    status, _, headers = server.ask("/v1/models", origin="http://app.example")
    assert (status, headers["access-control-allow-origin"]) == (200, "http://app.example")


def test_a_named_host_is_let_in_and_a_page_can_read_its_401(server):
    docker, page = "host.docker.internal:8080", "http://app.example"
    status, answer, _ = server.ask("/v1/models", host=docker)
    assert status == 403 and "--allow-host" in answer["error"]["message"]
    flags = ("--allow-host", "Host.Docker.Internal", "--cors-origin", page, "--api-key", "sesame")
    with Server(*flags) as running:
        assert running.ask("/v1/models", host=docker, x_api_key="sesame")[0] == 200
        assert running.ask("/v1/models", host="evil.example", x_api_key="sesame")[0] == 403
        status, _, headers = running.ask("/v1/models", origin=page, x_api_key="wrong")
        assert (status, headers["access-control-allow-origin"]) == (401, page)
        with closing(HTTPConnection("127.0.0.1", running.port)) as browser:
            asking = {"Origin": page, "Access-Control-Request-Method": "POST"}
            browser.request("OPTIONS", CHAT, headers=asking)
            assert browser.getresponse().status == 200
        eventually(lambda: re.search('status=401 .* reason="The API key is', running.log))


def test_a_wrong_route_is_told_the_right_ones(server):
    status, body, _ = server.ask("/api/create", {})
    assert status == 404 and CHAT in str(body)


def test_logs_carry_the_request_id_and_no_prompt_or_key(server):
    headers = server.ask(
        TEXT + "?key=secret", {"prompt": "secret"}, x_request_id="mine-1", authorization="secret"
    )[2]
    assert headers["x-request-id"] == "mine-1" and server.ask("/nowhere?secret")[0] == 404
    eventually(lambda: "mine-1" in server.log)
    assert "secret" not in server.log and all(
        json.loads(line)["time"] for line in server.log.splitlines()
    )
    assert server.metric("bonsai_time_to_first_token_seconds_count") > 0


def logged(server, request_id):
    def lines():
        found = [json.loads(line) for line in server.log.splitlines() if request_id in line]
        return found if found and found[-1]["message"] == "request" else None

    return eventually(lines)


@pytest.mark.parametrize(
    ("path", "body", "headers"),
    [
        (TEXT, {"prompt": "Hi", "colour": 1}, {}),
        (TEXT, {"prompt": [1] * 5000}, {}),
        (TEXT, {}, {"host": "evil.example"}),
        ("/nowhere", {}, {}),
    ],
)
def test_the_log_gives_the_reason_for_a_refusal(server, path, body, headers):
    status, answer, given = server.ask(path, body, **headers)
    (line,) = logged(server, given["x-request-id"])
    assert (line["status"], line["reason"]) == (status, answer["error"]["message"])


def test_the_log_gives_the_path_that_was_not_found(server):
    (line,) = logged(server, server.ask("/api/blobs?key=secret")[2]["x-request-id"])
    assert (line["status"], line["method"], line["path"]) == (404, "GET", "/api/blobs")
    assert "/api/blobs" not in server.ask("/metrics")[1]


@pytest.mark.slow
def test_a_path_can_forge_no_line_of_the_log():
    with Server() as running:
        running.ask("/a%0Aforged%20status=200%1B[2J%E2%80%A8" + "b" * 999)
        line = eventually(lambda: re.search("(?m)^.*status=404.*$", running.log))[0]
    assert r'path="/a\nforged status=200\u001b[2J\u2028bbb' in line and len(line) < 800


def test_the_log_gives_each_reply_s_tokens_and_speeds(server):
    for _ in range(2):
        _, answer, headers = server.ask(TEXT, {"prompt": [5] * 70, "ignore_eos": True})
    line, _ = logged(server, headers["x-request-id"])
    counts = [line[f"{name}_tokens"] for name in ("prompt", "cached", "generated")]
    assert counts == [70, answer["usage"]["prompt_tokens_details"]["cached_tokens"], 3]
    assert min(line["cached_tokens"], line["prompt_tps"], line["generation_tps"]) > 0


def test_the_log_follows_a_long_prefill():
    often = "import bonsai_mlx.server.streaming as a; a.KEEP_ALIVE_SECONDS = 0.01"

    def midway():
        found = re.findall(r"prefill id=\S+ computed=([1-9]\d*) prompt_tokens=4000", running.log)
        return list(map(int, found)) if len(set(found)) > 1 else None

    with (
        Server(*SLOW, command=patched(often)) as running,
        closing(running.send(TEXT, {"prompt": [7] * 4000})),
    ):
        computed = eventually(midway)
    assert computed == sorted(computed) and computed[0] < 4000


@pytest.mark.slow
def test_under_load_every_reply_equals_its_solo_run_and_all_is_freed():
    with Server("--backend", "cpu") as running:
        result = load(running, solo_replies(running), clients=64, rounds=3)
    assert result["outcomes"] == {"hung up": 48, "same as solo": 144}
    assert result["resident_mb"][-1] - result["resident_mb"][0] < 30


@pytest.mark.slow
def test_a_hybrid_under_load_survives_kills_with_its_prompt_cache():
    result = load_with_kills(str(ROOT / "tests/toy_hybrid.gguf"), clients=32, rounds=3, kills=2)
    assert result["outcomes"] == {"hung up": 24, "same as solo": 72}
    assert set(result["with_kills"]) == {"cut off", "hung up", "same as solo"}
    assert result["resident_mb"][-1] - result["resident_mb"][0] < 30


def test_a_client_that_leaves_frees_its_work_in_every_state():
    with Server(*SLOW, "--kv-memory", 8.4, "--max-requests", 2) as running:
        for stream in (False, True):
            prefilling = running.send(TEXT, ENDLESS | {"prompt": [7] * 4000, "stream": stream})
            eventually(lambda: running.metric("bonsai_kv_used_bytes"))
            queued = running.send(TEXT, ENDLESS | {"prompt": [8] * 4000, "stream": stream})
            eventually(lambda: running.metric("bonsai_active_requests") == 2)
            status, _, headers = running.ask(TEXT, ENDLESS)
            assert (status, headers["retry-after"], running.ask("/health")[0]) == (429, "1", 200)
            queued.close()
            eventually(lambda: running.metric("bonsai_active_requests") == 1)
            prefilling.close()
            eventually(lambda: not running.metric("bonsai_kv_used_bytes"))
        assert running.metric("bonsai_generated_tokens_total") == 0

        decoding = running.send(TEXT, ENDLESS)
        eventually(lambda: running.metric("bonsai_generated_tokens_total"))
        decoding.close()
        eventually(lambda: not running.metric("bonsai_kv_used_bytes"))
        assert running.metric("bonsai_generated_tokens_total") < 1000


def test_a_request_times_out_and_sigterm_drains():
    with Server(*SLOW, "--timeout", 2) as running:
        endless = {"messages": HI, "ignore_eos": True, "max_tokens": 4000}
        with closing(running.send("/v1/messages", endless)) as whole:
            events = running.events("/v1/responses", {"input": "Hi", "ignore_eos": True})
            late = whole.getresponse()
            assert (late.status, json.load(late)["error"]["type"]) == (504, "timeout_error")
        failed = events[-1]["response"]
        assert (events[-1]["type"], failed["error"]["code"]) == ("response.failed", "server_error")
        assert [each["sequence_number"] for each in events] == list(range(len(events)))
        if failed["output"]:  # On a slow machine the time may be up before the first token.
            assert running.ask(f"/v1/responses/{failed['id']}")[1] == failed
        response = running.send(TEXT, ENDLESS | {"stream": True}).getresponse()
        running.process.send_signal(signal.SIGTERM)
        assert "--timeout" in response.read().decode().splitlines()[-2]
        assert running.process.wait(30) == 0


def test_a_silent_stream_is_kept_alive_in_each_protocol_s_way():
    stalled = (
        "import bonsai_mlx.server.streaming as a; a.KEEP_ALIVE_SECONDS = 0.01\n"
        "from bonsai_mlx.engine.core import EngineCore; EngineCore.step = lambda _: False"
    )
    signs = {
        CHAT: b": keep-alive\n",
        "/v1/responses": b"event: response.in_progress\n",
        "/v1/messages": b"event: ping\n",
    }
    with Server("--timeout", 20, command=patched(stalled)) as running:
        for path, sign in signs.items():
            with closing(running.send(path, BODIES[path] | {"stream": True})) as connection:
                lines = (line for line in connection.getresponse() if line == sign)
                assert len(list(islice(lines, 3))) == 3


def test_health_is_not_ready_while_the_model_loads():
    stuck = "import time, bonsai_mlx.engine.loading.startup as startup\n"
    stuck += "startup.start_engine = lambda *_: time.sleep(99)"
    with Server(command=patched(stuck), ready=False) as running:
        assert (running.ask("/health")[0], running.ask(TEXT, ENDLESS)[0]) == (503, 503)


def test_a_taken_port_and_a_missing_model_each_get_one_message(server):
    assert "already in use" in run("serve", "-m", "demo", "--port", server.port).stderr
    done = run("serve", "-m", "missing.gguf", "--port", 0)
    assert done.returncode == 1 and "--model demo" in done.stderr
