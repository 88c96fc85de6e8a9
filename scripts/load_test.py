"""Load a server of our own on loopback with clients, a quarter of which hang up at random.

python -m scripts.load_test [--model MODEL] [--clients 64] [--rounds 8] [--kills 0]

With kills, the servers share a prompt cache, and that many are killed under load before the last.
"""

import argparse
import json
import random
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.client import HTTPException
from itertools import count, islice
from typing import Any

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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Load a server on loopback.")
    parser.add_argument("--model", default="demo")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--kills", type=int, default=0)
    given = parser.parse_args()
    if given.kills:
        print(load_with_kills(given.model, given.clients, given.rounds, given.kills))
    else:
        with Server(model=given.model) as running:
            print(load(running, solo_replies(running), given.clients, given.rounds))
