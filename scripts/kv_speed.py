"""Read a long prompt and then decode, in each KV precision. The precisions take turns at each step.

python -m scripts.kv_speed MODEL [--prompt 12000] [--decode 64] [--backend cpu]
"""

import argparse
import time
from collections.abc import Iterable
from itertools import pairwise

import numpy as np

from bonsai_mlx.backends.state import Precision, pages_for
from bonsai_mlx.backends.step import Span
from bonsai_mlx.cli.terminal.console import write_table
from bonsai_mlx.engine.loading.settings import LoadSettings
from bonsai_mlx.engine.loading.startup import load_engine
from bonsai_mlx.models.network import Network


def speeds(network: Network, cuts: Iterable[int]) -> list[float]:
    """Run the steps between these positions. Return each precision's tokens per second."""
    rng, seconds, tokens = np.random.default_rng(0), np.zeros(len(Precision)), 0
    for start, stop in pairwise(cuts):
        ids = rng.integers(network.config.vocabulary, size=stop - start).tolist()
        tokens += len(ids)
        for slot, precision in enumerate(Precision):
            span = Span(start, stop, 1, tuple(range(pages_for(stop))), precision, slot)
            began = time.perf_counter()
            network.run([span], ids)
            seconds[slot] += time.perf_counter() - began
    return list(tokens / seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--prompt", type=int, default=12_000)
    parser.add_argument("--decode", type=int, default=64)
    parser.add_argument("--backend", default="cpu")
    given = parser.parse_args()
    network = load_engine(LoadSettings.parse(given.model, backend=given.backend)).network
    prefill = [*range(0, given.prompt, network.backend.step_limits.tokens), given.prompt]
    decode = range(given.prompt, given.prompt + given.decode + 1)
    rows = [["tokens/s", *(precision.label for precision in Precision)]]
    for phase, cuts in (("prefill", prefill), ("decode", decode)):
        found = speeds(network, cuts)
        rows.append([phase, *(f"{speed:.1f} ({speed / found[0]:.2f}x)" for speed in found)])
    write_table(rows)
