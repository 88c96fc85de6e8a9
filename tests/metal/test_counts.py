"""What the kernels cost, as the emulator counts it. docs/gpu.md has the method."""

from collections import Counter
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from bonsai_mlx.backends.gpu import geometry
from bonsai_mlx.backends.gpu.activations import ActivationFormat
from bonsai_mlx.backends.state import Precision, pages_for
from bonsai_mlx.backends.step import Span, Step
from bonsai_mlx.formats.matrix import QuantType
from bonsai_mlx.models.loading.synthetic import random_checkpoint
from bonsai_mlx.models.network import Network
from bonsai_mlx.models.published_shapes import SHAPES
from tests.emulator.compiler import COUNTING
from tests.gpus import DEFAULT, VARIANTS, gpu_backend, make_device, needs_emulator
from tests.random_hybrid import random_hybrid

pytestmark = needs_emulator

CONFIG = replace(
    SHAPES["1.7b"], layers=1, hidden=256, feed_forward=256, vocabulary=64, heads=2, kv_heads=1
)
PRODUCT_WEIGHTS = 256 * (512 + 256 + 512 + 256 + 64)


def launches(spans, qtype=QuantType.BINARY, variant=DEFAULT, config=CONFIG, **settings):
    device = make_device(thorough=False, flags=COUNTING, **settings)
    network = Network(random_checkpoint("", config, qtype), gpu_backend(config, device, variant))
    network.run(spans, [0] * sum(span.stop - span.start for span in spans))
    return list(device.counts)


def prompt(tokens):
    return [Span(0, tokens, tokens, tuple(range(pages_for(tokens))))]


def page_waits(precision, **settings):
    config = replace(CONFIG, heads=4)
    counts = launches([Span(63, 64, 1, (0,), precision)], config=config, **settings)
    return next(launch.waits for launch in counts if "_pages" in launch.kernel)


@pytest.mark.parametrize("precision", Precision)
def test_decode_attention_waits_on_memory_at_most_32_times_for_a_page(precision):
    assert page_waits(precision) <= 32


def test_loads_that_go_one_by_one_are_counted_as_waits():
    load = "load(page, start + n, lane, values + n);"
    assert (
        page_waits(
            Precision.F16, edit=lambda text: text.replace(load, f"{{ {load} fma(0, 0, 0); }}")
        )
        > 64
    )


@pytest.mark.parametrize(
    "qtype", [QuantType.BINARY, QuantType.TERNARY], ids=lambda qtype: qtype.label
)
def test_pairs_halve_the_matrix_multiplies(qtype):
    paired, plain = (
        sum(launch.multiplies for launch in launches(prompt(32), qtype, variant))
        for variant in (DEFAULT, replace(DEFAULT, paired=False))
    )
    assert (plain, paired) == (32 * PRODUCT_WEIGHTS // 8**3, plain // 2)


@pytest.mark.parametrize("qtype", QuantType, ids=lambda qtype: qtype.label)
@pytest.mark.slow
def test_seven_tokens_read_the_weights_once(qtype):
    products = [launch for launch in launches(prompt(7), qtype) if launch.kernel == "gemv"]
    assert sum(p.bytes_read["words"] for p in products) == PRODUCT_WEIGHTS * qtype.bits // 8


@pytest.mark.slow
def test_64_tokens_read_dense_weights_once_unless_the_matrix_is_flat():
    read = Counter()
    for launch in launches(prompt(64), QuantType.BF16):
        read[launch.kernel] += launch.bytes_read.get("words", 0)
    head = CONFIG.vocabulary * CONFIG.hidden
    assert (read["dense_gemm"], read["gemv"]) == (2 * (PRODUCT_WEIGHTS - head), 8 * 2 * head)


@pytest.mark.parametrize("default", [DEFAULT, replace(DEFAULT, int8=True, gemm_tokens=64)])
def test_up_to_32_tokens_are_one_patch_of_packed_weights(default):
    for qtype in (qtype for qtype in QuantType if not qtype.dense):
        assert all(geometry.tiling(default, qtype, n).tokens >= n for n in range(1, 33))


def test_a_draft_of_any_length_counts_bits_only_for_its_own_tokens():
    def fmas(tokens):
        return sum(each.fmas for each in launches(prompt(tokens)) if each.kernel == "gemv")

    assert fmas(5) / fmas(7) == pytest.approx(5 / 7, abs=0.01)


def delta_net(tokens):
    model = random_hybrid(
        layers=1, recurrent=(True,), key_heads=1, value_heads=3, qtype=QuantType.BINARY
    )
    device = make_device(thorough=False, flags=COUNTING)
    backend, layout = gpu_backend(model.config, device), model.config.state.recurrence
    mixer = Network(model, backend).model.layers[0][0]

    def forward(ops):
        qkvz, gates = (mx.ones((tokens, n)) for n in (layout.channels + 3 * 128, 6))
        return ops.delta_net(qkvz, gates, mixer.spec, mixer.weights).make(ActivationFormat.FLOATS)

    step = Step.of([Span(1, 1 + tokens, 1, (0,))], lambda at: np.zeros((len(at), 0), np.float32))
    backend.prepare(step, forward)(np.zeros(tokens, np.int32))()
    return device.counts[-1], layout


@pytest.mark.parametrize("tokens", [1, 40])
def test_a_span_reads_its_recurrent_state_once_and_spends_little_around_the_recurrence(tokens):
    counts, layout = delta_net(tokens)
    assert 1 <= counts.bytes_read["part"] / (4 * layout.state_floats) < 1.25
    assert 3 <= counts.fmas / (tokens * layout.state_floats) < 3.5


@pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)
def test_no_tiling_computes_more_than_twice_its_tokens(variant):
    for qtype in QuantType:
        for tokens in range(1, 257):
            width = geometry.tiling(variant, qtype, tokens).tokens
            assert tokens + -tokens % width <= 2 * tokens


@pytest.mark.parametrize("tokens", [9, 17, 33])
def test_a_step_just_past_a_tile_multiplies_less_than_twice_its_share(tokens):
    done = sum(launch.multiplies for launch in launches(prompt(tokens)))
    assert 0 < done <= 2 * tokens * PRODUCT_WEIGHTS // 8**3 // 2


@pytest.mark.parametrize("decoding", [0, 1, 30])
def test_attention_does_less_than_twice_the_arithmetic_of_its_tokens(decoding):
    spans = [Span(63, 64, 1, (n,)) for n in range(decoding)] + [Span(55, 64, 1, (decoding,))]
    done = sum(launch.fmas for launch in launches(spans) if launch.kernel.startswith("attend"))
    needed = (decoding + 9) * CONFIG.heads * 64 * 2 * CONFIG.head_dim
    assert needed <= done <= 2 * needed


@pytest.mark.parametrize("precision", [Precision.Q8, Precision.Q4], ids=lambda each: each.label)
@pytest.mark.slow
def test_a_tile_of_32_queries_reads_each_key_once_and_multiplies_on_the_matrix_unit(precision):
    counts = launches([Span(48, 64, 1, (0,), precision)])
    (attention,) = (launch for launch in counts if launch.kernel == "integer_prefill_matrix")
    codes, scales = 64 * CONFIG.head_dim, 64 * 8
    assert attention.multiplies == 2 * 32 * codes // 8**3
    # Two lanes load each block of values, and all four SIMD groups the scales.
    assert attention.bytes_read["pool"] <= codes + 2 * codes + 4 * scales
