"""Load a server of our own on loopback with clients, a quarter of which hang up at random.

python -m scripts.load_test [--model MODEL] [--clients 64] [--rounds 8] [--kills 0]
python -m scripts.load_test --pool MODEL MODEL MODEL --max-memory MB [--kv-memory MB] [--tokens 48]

With kills, the servers share a prompt cache, and that many are killed under load before the last.
With --pool, the clients mix the models and the routes, and none hangs up.
"""

import argparse
import base64
import json
import random
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from http.client import HTTPException
from itertools import count, islice
from typing import Any

from tests.image_files import red_circle
from tests.serving import Server, eventually

PATH = "/v1/chat/completions"


def body(number: int) -> dict[str, Any]:
    system = {"role": "system", "content": "Be brief. " * (number % 4 * 20)}
    question = {"role": "user", "content": f"What is {number % 5 + 1} + {number // 5}?"}
    return {"messages": [system, question], "temperature": 0, "max_tokens": 48, "ignore_eos": True}


def words(parts: list[dict[str, Any]]) -> list[str]:
    return ["".join(p.get(key) or "" for p in parts) for key in ("reasoning_content", "content")]


def solo_replies(server: Server) -> list[list[str]]:
    return [words([server.ask(PATH, body(n))[1]["choices"][0]["message"]]) for n in range(20)]


def client(server: Server, solo: list[list[str]], seed: int) -> str:
    rng = random.Random(seed)
    number, streamed = rng.randrange(len(solo)), rng.random() < 0.5
    request = body(number) | {"stream": streamed}
    try:
        if seed % 4 == 0:
            connection = server.send(PATH, request)
            time.sleep(rng.random() / 5)
            connection.close()
            return "hung up"
        status, answer, _ = server.ask(PATH, request)
    except (OSError, HTTPException):
        return "cut off"
    if status != 200:
        return f"status {status}"
    if streamed:
        chunks = (json.loads(line[6:]) for line in answer.splitlines() if line[6:7] == "{")
        parts = [chunk["choices"][0]["delta"] for chunk in chunks]
    else:
        parts = [answer["choices"][0]["message"]]
    return "same as solo" if words(parts) == solo[number] else "DIFFERENT"


def load_with_kills(model: str, clients: int, rounds: int, kills: int) -> dict[str, Any]:
    with Server("--cache-memory", 0, model=model) as cold:
        solo = solo_replies(cold)
    outcomes, seeds = [], count()
    with tempfile.TemporaryDirectory() as folder:
        start = partial(Server, "--prompt-cache", folder, model=model)
        for n in range(kills):
            with start() as server, ThreadPoolExecutor(clients) as threads:
                ask = partial(client, server, solo)
                outcomes += threads.map(ask, islice(seeds, clients))  # The cache has work to lose.
                threading.Timer(random.Random(n).random(), server.process.kill).start()
                while server.process.poll() is None:
                    outcomes += threads.map(ask, islice(seeds, clients))
        with start() as server:
            return load(server, solo, clients, rounds) | {"with_kills": dict(Counter(outcomes))}


def load(server: Server, solo: list[list[str]], clients: int, rounds: int) -> dict[str, Any]:
    outcomes, megabytes, start = [], [], time.monotonic()
    with ThreadPoolExecutor(clients) as threads:
        for n in range(rounds):
            outcomes += threads.map(
                partial(client, server, solo), range(n * clients, (n + 1) * clients)
            )
            eventually(lambda: not server.metric("bonsai_active_requests"))
            eventually(lambda: not server.metric("bonsai_kv_used_bytes"))
            megabytes.append(round(server.resident() / 1e6))
    return {
        "outcomes": dict(Counter(outcomes)),
        "resident_mb": megabytes,
        "seconds": round(time.monotonic() - start),
    }


def mixed_requests(name: str, tokens: int, sees: bool) -> list[tuple[str, dict[str, Any]]]:
    """One model's requests, each with its route."""
    reply = {"model": name, "temperature": 0, "max_tokens": tokens, "ignore_eos": True}
    url = {"url": f"data:image/png;base64,{base64.b64encode(red_circle()).decode()}"}
    image = [{"type": "image_url", "image_url": url}] if sees else []
    question = [*image, {"type": "text", "text": "What is this?"}]
    return [
        (PATH, reply | {"messages": [{"role": "user", "content": question}]}),
        ("/v1/messages", reply | {"messages": [{"role": "user", "content": "Hello"}]}),
        ("/v1/completions", reply | {"prompt": "A bonsai is", "temperature": 1, "seed": 7}),
        ("/v1/embeddings", {"model": name, "input": "A small tree"}),
    ]


def result_of(server: Server, request: tuple[str, dict[str, Any]]) -> object:
    status, answer, _ = server.ask(*request)
    assert status == 200, answer
    return answer.get("choices") or answer.get("content") or answer["data"]


def load_pool(
    models: list[Any], flags: list[Any], clients: int, rounds: int, tokens: int
) -> dict[str, Any]:
    """Each client sends `rounds` requests, one after another, so that no model is ever idle."""
    requests, solo = [], []
    for model in models:
        with Server(model=model) as alone:
            (listed,) = alone.ask("/v1/models")[1]["data"]
            sees = "image" in listed.get("architecture", {}).get("input_modalities", [])
            own = mixed_requests(listed["id"], tokens, sees)
            requests += own
            solo += [result_of(alone, request) for request in own]

    with Server(*flags, model=models) as server, ThreadPoolExecutor(clients) as threads:

        def mixed_client(seed: int) -> list[str]:
            chosen = random.Random(seed).choices(range(len(requests)), k=rounds)
            same = (result_of(server, requests[n]) == solo[n] for n in chosen)
            return ["same as solo" if is_same else "DIFFERENT" for is_same in same]

        empty = resident = server.resident()
        reserved = loaded = 0.0
        running = [threads.submit(mixed_client, seed) for seed in range(clients)]
        while wait(running, timeout=0.05).not_done:
            resident = max(resident, server.resident())
            reserved = max(reserved, server.metric("bonsai_memory_reserved_bytes"))
            loaded = max(loaded, sum(server.by_model("bonsai_model_loaded").values()))
        for name in server.offered():
            server.ask("/models/unload", {"model": name})
        return {
            "outcomes": dict(Counter(each for done in running for each in done.result())),
            "loads": server.by_model("bonsai_model_loads_total"),
            "most_loaded": loaded,
            "budget_mb": server.metric("bonsai_memory_budget_bytes") / 1e6,
            "most_reserved_mb": reserved / 1e6,
            "most_above_empty_mb": (resident - empty) / 1e6,
            "unloaded_above_empty_mb": (server.resident() - empty) / 1e6,
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Load a server on loopback.")
    parser.add_argument("--model", default="demo")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--kills", type=int, default=0)
    parser.add_argument("--pool", nargs="+", metavar="MODEL")
    parser.add_argument("--max-memory", default="1000")
    parser.add_argument("--kv-memory", default="100")
    parser.add_argument("--tokens", type=int, default=48)
    given = parser.parse_args()
    if given.pool:
        limits = ["--max-memory", given.max_memory, "--kv-memory", given.kv_memory]
        print(load_pool(given.pool, limits, given.clients, given.rounds, given.tokens))
    elif given.kills:
        print(load_with_kills(given.model, given.clients, given.rounds, given.kills))
    else:
        with Server(model=given.model) as running:
            print(load(running, solo_replies(running), given.clients, given.rounds))
