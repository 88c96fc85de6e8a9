"""Load a server of our own on loopback with clients, a quarter of which hang up at random.

python -m scripts.load_test [--model MODEL] [--clients 64] [--rounds 8]
"""

import argparse
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tests.serving import Server, eventually

PATH = "/v1/chat/completions"


def body(number: int) -> dict[str, Any]:
    system = {"role": "system", "content": "Be brief. " * (number % 4 * 20)}
    question = {"role": "user", "content": f"What is {number % 5 + 1} + {number // 5}?"}
    return {"messages": [system, question], "temperature": 0, "max_tokens": 48, "ignore_eos": True}


def load(server: Server, clients: int, rounds: int) -> dict[str, Any]:
    solo = [server.ask(PATH, body(n))[1]["choices"][0]["message"]["content"] for n in range(20)]

    def client(seed: int) -> str:
        rng = random.Random(seed)
        number, streamed = rng.randrange(len(solo)), rng.random() < 0.5
        request = body(number) | {"stream": streamed}
        if seed % 4 == 0:
            connection = server.send(PATH, request)
            time.sleep(rng.random() / 5)
            connection.close()
            return "hung up"
        status, answer, _ = server.ask(PATH, request)
        if status != 200:
            return f"status {status}"
        if streamed:
            chunks = (json.loads(line[6:]) for line in answer.splitlines() if line[6:7] == "{")
            text = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
        else:
            text = answer["choices"][0]["message"]["content"]
        return "same as solo" if text == solo[number] else "DIFFERENT"

    outcomes, megabytes, start = [], [], time.monotonic()
    with ThreadPoolExecutor(clients) as threads:
        for n in range(rounds):
            outcomes += threads.map(client, range(n * clients, (n + 1) * clients))
            eventually(lambda: not server.metric("bonsai_active_requests"))
            eventually(lambda: not server.metric("bonsai_kv_used_bytes"))
            megabytes.append(round(server.resident() / 1e6))
    counts = {outcome: outcomes.count(outcome) for outcome in sorted(set(outcomes))}
    return {
        "outcomes": counts,
        "resident_mb": megabytes,
        "seconds": round(time.monotonic() - start),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Load a server on loopback.")
    parser.add_argument("--model", default="demo")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=8)
    arguments = parser.parse_args()
    with Server(model=arguments.model) as running:
        print(load(running, arguments.clients, arguments.rounds))
