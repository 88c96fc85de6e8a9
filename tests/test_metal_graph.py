"""The shape of a Metal step: its launches, its laziness, and what it does to the cache."""

from collections import Counter
from dataclasses import replace
from itertools import pairwise

import mlx.core as mx
import numpy as np
import pytest

from bonsai_mlx.backends.step import Span, Step, page_bytes
from bonsai_mlx.formats.catalog import SHAPES
from bonsai_mlx.formats.matrix import Kind
from bonsai_mlx.formats.synthetic import random_checkpoint
from bonsai_mlx.loading import start_engine
from bonsai_mlx.metal.backend import MetalBackend
from bonsai_mlx.metal.gpu import Gpu
from bonsai_mlx.metal.ops import Variant
from bonsai_mlx.model.network import Network

SMALL = replace(SHAPES["1.7b"], layers=2, hidden=128, feed_forward=128, vocabulary=333)


def network(gpu, config=SMALL):
    return Network(
        random_checkpoint("small", config, Kind.TERNARY), MetalBackend(config, gpu, Variant())
    )


def decode_graph(layers):
    """Export a whole step. Exporting raises if anything waits for a value on the host."""
    net = network(Gpu(), replace(SMALL, layers=layers))
    step, events = Step.of([Span(70, 71, 1, (0, 1))], net.rope), []

    def forward(ids, *pools):
        return net.weights.forward(net.backend.ops(step, ids, list(pools)))

    pools = [mx.zeros(page_bytes(SMALL), mx.uint16) for _ in range(layers)]
    mx.export_function(events.append, forward, mx.zeros(8, mx.int32), *pools)
    return Counter(event["name"] for event in events if event["type"] == "primitive")


def test_a_decode_layer_is_nine_kernels_and_one_scatter_with_no_host_wait():
    assert decode_graph(3) - decode_graph(2) == {"CustomKernel": 9, "ScatterAxis": 1}


class Stub(Gpu):
    """Lazy stand-ins that depend on their inputs as the kernels do, and compute nothing."""

    def create(self, **definition):
        def call(inputs, output_shapes, output_dtypes, **_):
            outputs = [mx.zeros(*pair) for pair in zip(output_shapes, output_dtypes, strict=True)]
            return mx.depends(outputs, inputs)

        return call


@pytest.mark.parametrize("held", [False, True], ids=["as it is", "with a planted reference"])
def test_decode_does_not_copy_the_cache(held):
    net, pages = network(Stub()), (300,)
    spans = [[Span(n, n + 1, 1, pages)] for n in range(12)]
    net.run(spans[0], [0])
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    for now, following in pairwise(spans[1:]):
        stale = list(net.backend._pools[16]) if held else None
        net.run(now, [0], following)
        del stale
    one_pool = 300 * page_bytes(SMALL) // SMALL.layers
    assert (mx.get_peak_memory() - before > one_pool // 2) == held


@pytest.mark.parametrize("temperature", [0, 1])
def test_each_decode_step_is_built_before_the_one_ahead_of_it_is_awaited(monkeypatch, temperature):
    checkpoint = random_checkpoint("small", SMALL, Kind.TERNARY)
    engine = start_engine(checkpoint, backend="mlx")
    backend, events = engine.network.backend, []
    prepare = backend.prepare

    def spy(step, forward):
        at, launch = int(step.positions[-1]), prepare(step, forward)
        events.append(("build", at))

        def spied_launch(ids):
            wait = launch(ids)
            return lambda: events.append(("wait", at)) or wait()

        return spied_launch

    monkeypatch.setattr(backend, "prepare", spy)
    ids = np.arange(62).tolist()
    list(engine.stream(engine.generation(ids, {"max_tokens": 5, "temperature": temperature})))
    for at in range(62, 66):  # Across a page's edge too.
        assert events.count(("build", at)) == 1
        assert events.index(("build", at)) < events.index(("wait", at - 1))
