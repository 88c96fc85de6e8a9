"""Measure what each KV precision costs a Llama model: in KL divergence, and in recall.

python -m scripts.kv_accuracy [REPO_OR_FOLDER] [--outliers 1 20 50] [--pair 28] [--recall 1500]

Real Qwen3 has large outliers in its keys. To mimic them, one RoPE pair of every key head is
multiplied by a factor (by 100 in the first layer), and the same pair of the queries is divided by
it. That changes no score, so the oracle is always the unchanged model, in transformers and float32.
A Llama has no norms on q and k, so no balancing of their gains can undo the outliers.
"""

import argparse
import random
import tempfile
import textwrap
from copy import deepcopy
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import bonsai_mlx
from bonsai_mlx.backends.state import Precision
from bonsai_mlx.cli.terminal.console import write_table

PROSE = (Path(__file__).parents[1] / "tests/prose.txt").read_text()
PYTHON = Path(textwrap.__file__).read_text()
TOKENS = 1024
FIRST_LAYER_FACTOR = 100
PLACES = ["garden", "library", "harbour", "kitchen", "tower", "cellar", "stable", "museum"]


def with_outliers(original: PreTrainedModel, factor: float, pair: int) -> PreTrainedModel:
    model, size = deepcopy(original), original.config.head_dim
    for n, layer in enumerate(model.model.layers if factor != 1 else []):
        for matrix, power in ((layer.self_attn.k_proj, 1), (layer.self_attn.q_proj, -1)):
            pairs = matrix.weight.view(-1, 2, size // 2, matrix.in_features)
            pairs[:, :, pair] *= (factor if n else FIRST_LAYER_FACTOR) ** power
    return model


def recalled(model: bonsai_mlx.Model, distance: int) -> int:
    """State a code for each place, go on for `distance` tokens, and count the codes recalled."""
    rng = random.Random(0)
    codes = {place: f"{rng.randrange(10_000):04}" for place in PLACES}
    facts = "".join(f"\n{place}: {code}" for place, code in codes.items())
    filler = model.tokenizer.encode(PROSE + PYTHON)[:distance]
    context = model.tokenizer.encode(facts + "\n\n") + filler

    def answer(place: str) -> str:
        question = model.tokenizer.encode(f"\n\n{place}: ")
        return model.generate(context + question, max_tokens=4, temperature=0).text

    return sum(code in answer(place) for place, code in codes.items())


@torch.no_grad()
def main(given: argparse.Namespace) -> None:
    original = AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(given.model)
    ids = (tokenizer.encode(PROSE)[: TOKENS // 2] + tokenizer.encode(PYTHON))[:TOKENS]
    expected = original(torch.tensor([ids])).logits[0].log_softmax(-1)

    rows = [["outliers", "kv", "mean KL", "same top token", "recalled"]]
    for factor in given.outliers:
        with tempfile.TemporaryDirectory() as folder:
            with_outliers(original, factor, given.pair).save_pretrained(folder)
            tokenizer.save_pretrained(folder)
            for precision in Precision:
                model = bonsai_mlx.load(folder, kv=precision.label, draft="off")
                found = torch.tensor(model.logits(ids)).log_softmax(-1)
                kl = (expected.exp() * (expected - found)).sum(-1).double().mean()
                same = (found.argmax(-1) == expected.argmax(-1)).double().mean()
                recall = f"{recalled(model, given.recall)} of {len(PLACES)}" if given.recall else ""
                rows.append([f"x{factor:g}", precision.label, f"{kl:.5f}", f"{same:.1%}", recall])
    write_table(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--outliers", type=float, nargs="+", default=[1, 20, 50])
    parser.add_argument("--pair", type=int, default=28)
    parser.add_argument("--recall", type=int, default=1500, help="how far back; 0 skips it")
    main(parser.parse_args())
