"""Decode with and without drafts. The two replies take turns, so that drift affects both alike.

python -m scripts.draft_speed MODEL DRAFT [--prompt TEXT] [--tokens 256] [--right SHARE]

A file of random weights has a draft layer that is always wrong. With --right, the reply is steered
to take that share of its guesses, which times a layer as good as that.
"""

import argparse
import random
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.engine.loading.settings import LoadSettings
from bonsai_mlx.engine.loading.startup import load_engine
from bonsai_mlx.engine.options import Options
from bonsai_mlx.engine.reply import Piece
from bonsai_mlx.models.draft_network import FIRST_TOKENS

TURN = 16  # Tokens.


def reply(given: argparse.Namespace, draft: str) -> Iterator[Piece]:
    engine, rng = load_engine(LoadSettings.parse(given.model, draft=draft)), random.Random(0)
    options = Options.parse({"max_tokens": given.tokens + 1, "temperature": 0, "ignore_eos": True})

    def steer(tokens: list[int], logits: Floats) -> Floats:
        drafter = generation.drafter
        guess = drafter._proposal[len(tokens) - drafter._proposed_at :] if drafter else []
        if guess and rng.random() < given.right:
            logits[guess[0]] += 1000
        else:  # As English mostly does, the reply keeps to common tokens.
            logits[FIRST_TOKENS:] = -np.inf
        return logits

    if given.right:
        options = replace(options, logits_processors=[steer])
    list(engine.stream(engine.generation("Hello", Options(max_tokens=TURN))))  # To learn the costs.
    generation = engine.generation(given.prompt, options)
    next(pieces := engine.stream(generation))
    return pieces


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("draft")
    parser.add_argument("--prompt", default="Write a long story about a gardener.")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--right", type=float, default=0)
    given = parser.parse_args()
    replies = {draft: reply(given, draft) for draft in ("off", given.draft)}
    seconds = dict.fromkeys(replies, 0.0)
    for _ in range(0, given.tokens, TURN):
        for draft, pieces in replies.items():
            start = time.perf_counter()
            list(islice(pieces, TURN))
            seconds[draft] += time.perf_counter() - start
    plain, drafted = (given.tokens / each for each in seconds.values())
    print(f"{drafted:.1f} tokens/s against {plain:.1f} without drafts: {drafted / plain:.3f}")
