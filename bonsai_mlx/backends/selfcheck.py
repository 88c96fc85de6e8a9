"""Compares a backend with the reference, one operation at a time, on a tiny random layer."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from typing import Any

import numpy as np

from bonsai_mlx.backends.encoder import Activation, EncoderOps
from bonsai_mlx.backends.protocol import AttentionSpec, Backend, Ops
from bonsai_mlx.backends.reference import ReferenceBackend
from bonsai_mlx.backends.state import StateLayout
from bonsai_mlx.backends.step import Span, Step
from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.base.errors import BackendError
from bonsai_mlx.formats.matrix import QuantType
from bonsai_mlx.formats.synthetic import random_matrix

WIDTH, ATTENTION = 640, AttentionSpec(heads=2, kv_heads=1, size=128, cache=0, epsilon=1e-6)
_VOCABULARY, _EPSILON = 77, ATTENTION.epsilon
_STAGES = ("the embedding", "the norm or the matrix product", "attention", "SwiGLU", "the logits")
_STEPS = {"prefill": Span(0, 67, 67, (1, 0)), "decode": Span(67, 68, 1, (1, 0))}

MakeBackend = Callable[[StateLayout], Backend[Any, Any, Any]]


@dataclass(frozen=True)
class Check:
    """A line of `doctor`'s report."""

    name: str
    ok: bool | None  # None for a measurement, or a failure that the engine works around.
    detail: str = ""


def first_difference(make: MakeBackend, qtype: QuantType) -> str | None:
    """Name the first result that is not the reference's, or the reason that there is no result."""
    try:
        for (name, found), expected in zip(_results(make, qtype), _expected(qtype), strict=True):
            if not np.array_equal(found, expected):
                return f"{name} differs from the reference"
    except BackendError as error:
        return str(error)
    return None


@cache
def _expected(qtype: QuantType) -> list[Floats]:
    return [result for _, result in _results(ReferenceBackend, qtype)]


def _results(make: MakeBackend, qtype: QuantType) -> Iterator[tuple[str, Floats]]:
    """Run the layer up to each of its stages, in prefill and in decode. Yield named results."""
    backend, rng = make(StateLayout(1, 1, 128)), np.random.default_rng(0)
    shapes = [(_VOCABULARY, WIDTH), (512, WIDTH), (WIDTH, 256), (256, WIDTH), (WIDTH, 128)]
    table, qkv, out, gate_up, down = (
        backend.matrix([random_matrix(qtype, *s, rng)]) for s in shapes
    )
    gain, head_gain = (backend.vector(rng.random(n, np.float32) * 2) for n in (WIDTH, 128))

    def stages(ops: Ops[Any, Any, Any]) -> Iterator[Any]:
        x = ops.embed(table)
        yield x
        joined = ops.linear(ops.rms_norm(x, gain, _EPSILON), qkv)
        yield joined
        x = ops.linear(ops.attend(joined, ATTENTION, (head_gain, head_gain)), out, add=x)
        yield x
        x = ops.linear(ops.swiglu(ops.rms_norm(x, gain, _EPSILON), gate_up), down, add=x)
        yield x
        yield ops.linear(ops.rms_norm(ops.select_outputs(x), gain, _EPSILON), table)

    def forward(stage: int, ops: Ops[Any, Any, Any]) -> Any:
        return next(islice(stages(ops), stage, None))

    for phase, span in _STEPS.items():
        step = Step.of([span], lambda positions: rng.random((len(positions), 128), np.float32))
        ids = rng.integers(_VOCABULARY, size=span.outputs, dtype=np.int32)
        for stage, name in enumerate(_STAGES):
            yield f"{name} in {phase}", backend.prepare(step, partial(forward, stage))(ids)()
    yield from _encoder_results(backend.encoder_ops(), qtype)


def _encoder_results(ops: EncoderOps, qtype: QuantType) -> Iterator[tuple[str, Floats]]:
    """Run an encoder's attention, with four heads of 8, and each of its activations."""
    rng = np.random.default_rng(0)
    x, gain, bias, rope_table = (
        ops.upload(rng.random(shape, np.float32)) for shape in [(67, 128), (128,), (128,), (67, 8)]
    )
    weight = ops.weight(random_matrix(qtype, 96, 128, rng), rng.random(96, np.float32))
    x = ops.layer_norm(x, gain, bias, _EPSILON)
    yield "an encoder's norm", ops.download(x)
    for activation in Activation:
        qkv = ops.linear(x, weight, activation)
        yield "an encoder's matrix product", ops.download(qkv)
    heads = ops.split_heads(qkv, 4, rope_table)
    yield "an encoder's attention", ops.download(ops.attend(heads, ops.join_keys([heads])))
