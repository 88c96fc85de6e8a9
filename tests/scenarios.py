"""Models and steps on which every same-bits backend is held to the reference."""

from functools import cache

import numpy as np

from bonsai_mlx.backends.reference import ReferenceBackend
from bonsai_mlx.backends.state import Precision, pages_for
from bonsai_mlx.backends.step import Span
from bonsai_mlx.formats.matrix import QuantType
from bonsai_mlx.models.loading.opening import open_checkpoint
from bonsai_mlx.models.network import Network
from tests import checkpoints
from tests.helpers import token_ids
from tests.random_hybrid import random_hybrid

_LLAMA = {"model_type": "llama", "num_attention_heads": 6, "tie_word_embeddings": False}
_NARROW = {"hidden_size": 80, "intermediate_size": 272, "head_dim": 16}
LOW_BIT = {
    "1-bit": ("binary", "q1_0", {"head_dim": 128, "hidden_size": 384}),
    "ternary": ("ternary", "pq2_0", {"intermediate_size": 640}),
    "llama": ("ternary", None, _LLAMA),
}
MODELS = LOW_BIT | {
    "q8_0": ("dense", "q8_0", {"intermediate_size": 288}),
    "q4_0": ("dense", "q4_0", {"intermediate_size": 288}),
    "f16": ("dense", "f16", _NARROW),
    "bf16": ("dense", "bf16", _NARROW | {"head_dim": 48}),
    "f32": ("dense", "f32", _NARROW),
}
HYBRIDS = {
    "hybrid": {
        "qtype": QuantType.BINARY,
        "heads": 6,
        "key_heads": 1,
        "value_heads": 3,
        "tied": False,
    },
    "rotated hybrid": {"block": 256, "gates": QuantType.F32},
    "cyclic hybrid": {"block": 128, "gates": QuantType.BF16, "cyclic_heads": True, "hidden": 384},
}

# Each step is a list of (sequence, new tokens, logits wanted): chunked prefill over three pages,
# a step with no logits, several sequences at once, decode, and part of half a strip.
STEPS = [
    [(0, 37, 37)],
    [(0, 90, 0), (1, 3, 2)],
    [(0, 1, 1), (1, 63, 1), (2, 1, 1)],
    [(0, 1, 1)],
    [(2, 2, 2), (0, 5, 3)],
    [(2, 13, 13)],
]
# These add how many of the tokens are pending, and how many of those are then rejected. Pieces are
# shorter than the convolution, and a sequence's first tokens are all pending.
HYBRID_STEPS = [
    [(0, 37, 37, 0, 0)],
    [(0, 60, 0, 8, 0), (1, 2, 2, 2, 1)],
    [(0, 1, 1, 0, 0), (1, 1, 1, 0, 0), (2, 1, 1, 0, 0)],
    [(0, 8, 8, 7, 7)],
    [(2, 2, 2, 0, 0), (0, 4, 4, 3, 1), (1, 20, 1, 5, 3)],
    [(0, 3, 3, 3, 0)],
    [(0, 1, 1, 0, 0)],
    [(1, 13, 13, 0, 0), (2, 3, 1, 1, 0)],
]


@cache
def checkpoint(name, root):
    if name in HYBRIDS:
        return random_hybrid(**HYBRIDS[name])
    family, layout, changes = MODELS[name]
    if layout is None:
        return open_checkpoint(checkpoints.write_folder(root / name, family, **changes))
    weights = checkpoints.random_weights(family, checkpoints.CONFIG | changes)
    return open_checkpoint(
        checkpoints.write_gguf(root / f"{name}.gguf", weights, layout, **changes)
    )


def play(checkpoint, backend, steps=None, precision=Precision.F16):
    network, lengths, standing, rows = Network(checkpoint, backend), [0, 0, 0], [0, 0, 0], []
    for step in steps or (HYBRID_STEPS if checkpoint.config.state.recurrence else STEPS):
        spans, ids = [], []
        for sequence, count, outputs, *unsure in step:
            pending, rejected = unsure or (0, 0)
            start, stop = lengths[sequence], lengths[sequence] + count
            pages = tuple(3 * (2 - page) + sequence for page in range(pages_for(stop)))
            state = 2 - sequence, standing[sequence], pending
            spans.append(Span(start, stop, outputs, pages, precision, *state))
            ids += token_ids(192, seed=sequence)[start:stop]
            lengths[sequence], standing[sequence] = stop - rejected, pending - rejected
        rows.append(network.run(spans, ids))
    return np.concatenate(rows)


@cache
def expected(checkpoint_name, root, precision=Precision.F16):
    model = checkpoint(checkpoint_name, root)
    return play(model, ReferenceBackend(model.config.state), precision=precision)
