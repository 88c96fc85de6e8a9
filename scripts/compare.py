"""Run `bonsai-mlx benchmark` in turn with llama-bench binaries, on one file, and print the ratios.

python scripts/compare.py MODEL.gguf PATH/TO/llama-bench [ANOTHER ...]
"""

import argparse
import json
import statistics
import subprocess
import sys

from bonsai_mlx.base.machine import performance_cores
from bonsai_mlx.cli.terminal.console import write_table


def output(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{command[0]} failed with status {done.returncode}:\n{done.stderr[-1000:]}")
    return done.stdout


def ours(a: argparse.Namespace) -> list[float]:
    """Prefill, decode, and the decode speed that would use all of the memory's bandwidth."""
    flags = ["-p", a.prefill, "-n", a.decode, "-r", 1, "--threads", a.threads, "--json"]
    command = [sys.executable, "-m", "bonsai_mlx", "benchmark", "--backend", a.backend]
    (result,) = json.loads(output(*command, "-m", a.model, *flags))["results"]
    speeds = [result[name]["median"] for name in ("prefill_tps", "decode_tps")]
    return [*speeds, speeds[1] / result["bandwidth_share"]]


def peer(binary: str, a: argparse.Namespace) -> list[float]:
    flags = ["-p", a.prefill, "-n", a.decode, "-r", 1, "-t", a.threads, "-o", "json"]
    if a.backend.startswith("cpu"):
        flags += ["-ngl", 0]
    text = output(binary, "-m", a.model, *flags)
    return [test["avg_ts"] for test in json.loads(text[text.index("[") :])]


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare speeds with llama-bench binaries.")
    parser.add_argument("model")
    parser.add_argument("binaries", nargs="*")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--threads", type=int, default=performance_cores())
    parser.add_argument("--prefill", type=int, default=512)
    parser.add_argument("--decode", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    a = parser.parse_args()

    # Taking turns spreads a noisy machine's moods over every engine.
    rounds = [[ours(a), *(peer(binary, a) for binary in a.binaries)] for _ in range(a.rounds)]
    medians = [
        [statistics.median(samples) for samples in zip(*runs, strict=True)]
        for runs in zip(*rounds, strict=True)
    ]
    limit = medians[0].pop()
    rows = [["tokens/s", f"prefill {a.prefill}", f"decode {a.decode}"]]
    for name, speeds in zip(["bonsai-mlx", *a.binaries], medians, strict=True):
        pairs = zip(speeds, medians[0], strict=True)
        rows.append([name, *(f"{speed:.1f} ({own / speed:.2f}x)" for speed, own in pairs)])
    write_table([*rows, ["memory limit", "", f"{limit:.1f} ({medians[0][1] / limit:.0%})"]])


if __name__ == "__main__":
    main()
