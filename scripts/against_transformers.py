"""Measure how far our next-token distributions are from those of transformers in float32.

python scripts/against_transformers.py FOLDER [MODEL] [option=value ...]

MODEL, by default the folder itself, is what bonsai-mlx loads, with the options given.
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import bonsai_mlx

TOKENS = 256
TEXT = Path(__file__).parents[1] / "tests/prose.txt"


def main(folder: str, *rest: str) -> None:
    options = dict(argument.split("=") for argument in rest if "=" in argument)
    model = bonsai_mlx.load(next((a for a in rest if "=" not in a), folder), **options)
    ids = model.tokenizer.encode(TEXT.read_text())[:TOKENS]
    ours = torch.tensor(model.logits(ids)).double().log_softmax(-1)
    with torch.no_grad():
        oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        theirs = oracle(torch.tensor([ids])).logits[0].double().log_softmax(-1)
    kl = (theirs.exp() * (theirs - ours)).sum(-1).mean()
    agreement = (ours.argmax(-1) == theirs.argmax(-1)).double().mean()
    print(f"{len(ids)} tokens: mean KL {kl:.5f}, same top token {agreement:.1%}")


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    main(*sys.argv[1:])
