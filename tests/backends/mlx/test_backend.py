"""The `mlx` backend reads and copies what mlx-lm does. MLX's CPU build stands in for a GPU."""

import gc
import random
import sys
from dataclasses import replace
from itertools import pairwise

import mlx.core as mx
import numpy as np
import pytest

from bonsai_mlx import registry
from bonsai_mlx.backends.mlx import backend as mlx_backend
from bonsai_mlx.backends.mlx import mirrors
from bonsai_mlx.backends.mlx.mirrors import MirroredPools
from bonsai_mlx.backends.state import Precision, pages_for
from bonsai_mlx.backends.step import Span
from bonsai_mlx.formats.matrix import QuantType
from bonsai_mlx.models.loading.synthetic import random_checkpoint
from bonsai_mlx.models.network import Network
from bonsai_mlx.models.published_shapes import SHAPES
from tests import scenarios
from tests.helpers import (
    assert_same_bits,
    in_memory,
    load_engine,
    mean_kl,
    relative_errors,
    token_ids,
)
from tests.random_hybrid import random_hybrid

SMALL = replace(SHAPES["1.7b"], layers=2, hidden=128, feed_forward=128, vocabulary=333)
TINY = replace(SMALL, heads=2, kv_heads=1, head_dim=64)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(mlx_backend, "on_gpu", lambda: True)


def network(model, limit=sys.maxsize):
    return Network(model, mlx_backend.MlxBackend(model.config.state, limit))


def active_bytes():
    mx.synchronize()
    gc.collect()
    return mx.get_active_memory()


@pytest.mark.parametrize("name", ["1-bit", "llama", "q8_0", "f16", "bf16", "cyclic hybrid"])
@pytest.mark.slow
def test_16_bits_cost_only_their_rounding(monkeypatch, name, root):
    """Other tests hold float32 to the reference, whose int8 activations round far more."""

    def logits(gpu):
        monkeypatch.setattr(mlx_backend, "on_gpu", lambda: gpu)
        return scenarios.play(model, mlx_backend.MlxBackend(model.config.state, sys.maxsize))

    model = scenarios.checkpoint(name, root)
    found, expected = logits(gpu=True), logits(gpu=False)
    errors = relative_errors(found, expected)
    assert found.dtype == np.float32 and 0 < errors.max() < (0.04 if name == "bf16" else 0.015)


@pytest.mark.parametrize("gpu", [True, False], ids=["GPU", "CPU"])
@pytest.mark.parametrize("model", ["dense", "hybrid"])
def test_scales_and_activations_are_float16_only_on_a_gpu(monkeypatch, gpu, model):
    def spy(x, codes, scales, biases, *rest):
        types.update({x.dtype, scales.dtype, biases.dtype})
        return multiply(x, codes, scales, biases, *rest)

    monkeypatch.setattr(mlx_backend, "on_gpu", lambda: gpu)
    dense = random_checkpoint("", SMALL, QuantType.TERNARY)
    net = network(dense if model == "dense" else random_hybrid(block=256, gates=QuantType.F32))
    types, multiply, norm = set(), mx.quantized_matmul, mx.fast.rms_norm
    monkeypatch.setattr(mx, "quantized_matmul", spy)
    if model == "dense":  # A DeltaNet's own norms are float32 everywhere.
        monkeypatch.setattr(
            mx.fast, "rms_norm", lambda x, w, e: types.update({x.dtype, w.dtype}) or norm(x, w, e)
        )
    net.run([Span(0, 3, 1, (0,))], [1, 2, 3])
    assert types == {mx.float16 if gpu else mx.float32}


@pytest.mark.parametrize(
    "qtype", [QuantType.TERNARY, QuantType.BF16], ids=lambda qtype: qtype.label
)
def test_an_embedding_that_is_given_as_a_row_changes_no_bit(as_on_a_gpu, qtype):
    net, spans = network(random_checkpoint("", TINY, qtype)), [Span(0, 3, 3, (0,))]
    rows = {1: net.embed([2, 0], {1: np.zeros(TINY.hidden)})[0]}
    assert_same_bits(net.start(spans, [1, 0, 3], (), rows)(), net.run(spans, [1, 2, 3]))


@pytest.mark.parametrize(
    ("qtype", "bits"), [(QuantType.TERNARY, 2.25), (QuantType.INT4, 5), (QuantType.INT8, 9)]
)
def test_a_weight_takes_what_it_does_in_an_mlx_pack_and_is_budgeted_so(as_on_a_gpu, qtype, bits):
    matrix = random_checkpoint("", SHAPES["1.7b"], qtype).matrix("blk.0.attn_q")
    before = active_bytes()
    weights = mlx_backend.MlxBackend(SMALL.state, 0).matrix([matrix])
    assert weights and 8 * (active_bytes() - before) / 2048**2 == pytest.approx(bits, abs=0.01)
    assert registry.usable("mlx").size_of(qtype, 2048**2) == bits * 2048**2 / 8


def decode(position, pages):
    return Span(position, position + 1, 1, tuple(pages[: pages_for(position + 1)]))


@pytest.mark.parametrize(
    ("sequences", "room", "copies"),
    [
        ([range(60)], 1000, False),
        ([range(0, 120, 2), range(1, 120, 2)], 1000, False),
        ([[*range(50), *range(n, n + 10)] for n in (50, 60, 70)], 1000, False),
        ([[*range(0, 118, 2), 120]], 124, False),
        ([range(0, 120, 2), range(1, 120, 2)], 124, True),
    ],
    ids=["alone", "interleaved", "a shared prefix", "alone, with no room", "no room"],
)
def test_decode_copies_no_sequence_s_cache(monkeypatch, sequences, room, copies):
    def attention(q, k, v, **_):
        """MLX's own makes copies on a CPU, and none on a GPU."""
        return q + (k[:, :1, -1:] + v[:, :1, -1:])

    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", attention)
    net = network(random_checkpoint("", SMALL, QuantType.TERNARY), room * SMALL.state.page_bytes())
    with net.backend.memory.session():
        net.backend.pools.page_numbers(Precision.F16, range(120))
    steps = [[decode(n, pages) for pages in sequences] for n in range(59 * 64 - 5, 59 * 64 + 5)]
    net.run(steps[0], [0] * len(sequences))
    before = active_bytes()
    mx.reset_peak_memory()
    for now, then in pairwise(steps[1:]):  # Into a new page too.
        net.run(now, [0] * len(sequences), then)
    one_layer = 59 * SMALL.state.page_bytes() // SMALL.layers
    assert (mx.get_peak_memory() - before > one_layer // 4) == copies


@pytest.mark.parametrize("cyclic", [False, True])
def test_decode_hands_a_delta_net_its_recurrent_state_with_no_copy(monkeypatch, cyclic):
    def spy(*arguments):
        readout, state = update(*arguments)
        states.append((arguments[-1], state))
        return readout, state

    states, update = [], mx.fast.gated_delta_update
    monkeypatch.setattr(mx.fast, "gated_delta_update", spy)
    net = network(random_hybrid(layers=2, recurrent=(True, False), cyclic_heads=cyclic))
    for position in range(2):
        net.run([decode(position, [0])], [0])
    (_, left), (taken, _) = states
    assert np.asarray(taken).flags.c_contiguous
    assert np.asarray(taken).ctypes.data == np.asarray(left).ctypes.data


def random_life(net, seed, room):
    """Yield the logits of sequences that start, fork, grow, go back, are restored and end."""
    rng, free, sequences = random.Random(seed), list(range(room)), []

    def release(pages):
        for page in pages:
            if not any(page in other for other, _ in sequences):
                net.acquire_store().free_page(Precision.F16, page)
                free.append(page)

    for _ in range(70):
        action = rng.random()
        if len(free) < 9 or (action < 0.05 and sequences):
            release(sequences.pop(rng.randrange(len(sequences)))[0])
        elif not sequences or (action < 0.1 and len(sequences) < 3):
            sequences.append([[], 0])
        elif action < 0.3:  # A fork, which shares whole pages and has a copy of the next.
            pages, length = rng.choice(sequences)
            if length % 64 and len(sequences) < 3:
                own, source = free.pop(rng.randrange(len(free))), pages[length // 64]
                if action < 0.2:
                    net.acquire_store().copy_page(Precision.F16, source, own)
                else:
                    rows = net.acquire_store().read_page(Precision.F16, source)
                    net.acquire_store().write_page(Precision.F16, own, rows)
                sequences.append([[*pages[: length // 64], own], length])
        else:
            spans = []
            for sequence in rng.sample(sequences, rng.randint(1, len(sequences))):
                # Going back may reach into a page that others share, which they must then see.
                start = max(0, sequence[1] - rng.choice([0, 0, 0, 3, 70] if not spans else [0]))
                pages, stop = sequence[0], start + rng.choice([1, 1, 5, 60, 100])
                while len(pages) < pages_for(stop):
                    pages.append(free.pop(rng.choice([0, 0, 0, -1])))
                spans.append(Span(start, stop, 1, tuple(pages[: pages_for(stop)])))
                went_back, sequence[1] = start < sequence[1], max(stop, sequence[1])
                if went_back:
                    break
            count = sum(span.stop - span.start for span in spans)
            guess = [span._replace(start=span.stop - 1) for span in spans[: rng.randrange(2)]]
            yield net.run(spans, [rng.randrange(333) for _ in range(count)], guess)


@pytest.mark.parametrize("seed", range(8))
def test_mirrors_change_no_bit_and_stay_within_the_limit(monkeypatch, seed):
    model, pages = random_checkpoint("", TINY, QuantType.F32), 24
    limit = (pages + seed * 6) * TINY.state.page_bytes()
    monkeypatch.setattr(mirrors, "_DEFRAGMENT_STEPS", 3)
    net, found = network(model, limit), []
    before = active_bytes()
    for logits in random_life(net, seed, pages):
        found.append(logits)
        assert mx.get_active_memory() - before <= limit + TINY.state.page_bytes()
    monkeypatch.setattr(MirroredPools, "defragment", lambda *_: False)
    monkeypatch.setattr(MirroredPools, "mirrors_for", lambda _, spans: [None] * len(spans))
    expected = list(random_life(network(model), seed, pages))
    assert_same_bits(np.concatenate(found), np.concatenate(expected))


@pytest.mark.parametrize("change", ["overwritten", "freed"])
def test_a_mirror_does_not_outlive_a_change_to_its_page(change):
    pools = network(random_checkpoint("", TINY, QuantType.F32)).backend.pools
    pools.page_numbers(Precision.F16, range(4))
    span = decode(70, [0, 2])
    (first,) = pools.mirrors_for([span])
    assert pools.mirrors_for([span]) == [first]
    if change == "freed":
        pools.free(Precision.F16, 0)
    else:
        pools.copy(Precision.F16, 1, 0)
    assert pools.mirrors_for([span]) not in ([first], [None])


def test_two_sequences_that_part_at_the_end_of_a_mirror_get_one_each():
    pools = network(random_checkpoint("", TINY, QuantType.F32)).backend.pools
    pools.page_numbers(Precision.F16, range(6))
    (first,) = pools.mirrors_for([decode(127, [0, 2])])
    one, other = pools.mirrors_for([decode(128, [0, 2, n]) for n in (4, 5)])
    assert one is first and (one.numbers, other.numbers) == ((0, 2, 4), (0, 2, 5))


def test_a_page_that_defragmenting_has_moved_is_not_taken_for_an_empty_one():
    pools = network(
        random_checkpoint("", TINY, QuantType.F32), 21 * TINY.state.page_bytes()
    ).backend.pools
    pools.page_numbers(Precision.F16, range(12))
    pools.mirrors_for([decode(0, [3])])  # Only this page is written.
    pools.defragment((0, 2, 4, 6, 8, 10))
    numbers = pools.page_numbers(Precision.F16, [1, 5, 3])
    (before,) = pools.mirrors_for([decode(127, numbers)])
    (after,) = pools.mirrors_for([decode(128, numbers)])
    assert numbers == [0, 2, 1] and after.numbers == (0, 2, 1) and after is not before


def test_a_mirror_goes_when_its_sequence_has_been_idle():
    net = network(random_checkpoint("", SMALL, QuantType.TERNARY))
    net.run([decode(200, range(4))], [0])
    before = active_bytes()
    net.run([decode(130, [0, 2, 3])], [0])
    assert active_bytes() - before >= 3 * SMALL.state.page_bytes()
    for position in range(17):
        net.run([decode(position, [1])], [0])
    assert active_bytes() - before < SMALL.state.page_bytes()


@pytest.mark.parametrize("hybrid", [False, True])
def test_entries_that_were_computed_in_float32_still_serve(monkeypatch, tmp_path, hybrid):
    def logits_after_the_prompt(**options):
        rows = []
        model = in_memory(checkpoint, backend="mlx", **options)
        keep = [lambda tokens, row: rows.append(np.array(row)) or row]
        reply = model.generate(token_ids(150), max_tokens=1, logits_processors=keep)
        return reply.cached_tokens, rows[0]

    checkpoint = random_hybrid() if hybrid else load_engine("demo").checkpoint
    monkeypatch.setattr(mlx_backend, "on_gpu", lambda: False)
    _, expected = logits_after_the_prompt(prompt_cache=tmp_path)
    monkeypatch.setattr(mlx_backend, "on_gpu", lambda: True)
    cached, found = logits_after_the_prompt(prompt_cache=tmp_path)
    assert cached == 149 and mean_kl(expected, found) < 1e-3
