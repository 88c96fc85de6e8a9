"""What the benchmark reports, and that its parts fit together. No speed is asserted."""

import json
from dataclasses import replace
from itertools import chain, repeat

import pytest

from bonsai_mlx.backends.state import Precision
from bonsai_mlx.cli.commands import benchmark as cli
from bonsai_mlx.diagnostics import benchmark
from bonsai_mlx.diagnostics.benchmark import Benchmark, bytes_per_token
from bonsai_mlx.engine.loading.settings import LoadSettings
from bonsai_mlx.engine.loading.startup import start_engine
from bonsai_mlx.formats.matrix import Matrix, Tensor
from bonsai_mlx.hub.sources import DEMO
from bonsai_mlx.models.published_shapes import HYBRID_SHAPES, SHAPES
from tests.helpers import run
from tests.random_hybrid import random_hybrid


def test_several_backends_are_measured_in_one_command():
    flags = ["-p", 8, "-n", 4, "-d", 70, "-r", 2, "--batch", 2, "--turn", 70, "-m", "demo"]
    flags += ["--steps", 3]
    results = json.loads(
        run("benchmark", *flags, "--backend", "cpu:scalar,reference", "--json").stdout
    )["results"]
    assert [result["backend"] for result in results] == ["cpu:scalar", "reference"]
    for result in results:
        for name in (
            "prefill_tps",
            "decode_tps",
            "prefill_tps_at_depth",
            "decode_tps_at_depth",
            "batch_tps",
        ):
            assert 0 < result[name]["low"] <= result[name]["median"] <= result[name]["high"]
        assert len(result["step_ms"]) == 3 and min(result["step_ms"]) > 0
        per_token = 1e9 * result["decode_gb_per_s"] / result["decode_tps"]["median"]
        assert per_token == pytest.approx(DEMO.stat().st_size, rel=0.2)
    table = run("benchmark", *flags).stdout
    assert "share of bandwidth" in table and "step of 3, ms" in table


def test_every_published_shape_is_offered():
    assert set(cli.SHAPES) == {*SHAPES, *HYBRID_SHAPES}


def test_a_hybrid_s_steps_and_decode_are_timed():
    bench = Benchmark(start_engine(random_hybrid(), LoadSettings(backend="cpu")), repeats=1)
    assert len(bench.steps(2, Precision.F16)) == 2 and bench.decode(2).median > 0


def test_a_hybrid_s_recurrent_state_counts_once_for_each_token():
    checkpoint = random_hybrid()  # Two DeltaNets of four heads.
    assert bytes_per_token(checkpoint) - checkpoint.loaded_size() == 2 * 4 * 128 * 128 * 4


@pytest.mark.parametrize("unread", [{"draft_layer": True}, {"tied": False}])
def test_weights_that_decode_does_not_read_do_not_count(unread):
    assert bytes_per_token(random_hybrid(**unread)) == bytes_per_token(random_hybrid())


def test_a_ternary_head_that_is_stored_as_floats_counts_as_packed():
    packed = random_hybrid()
    floats = Matrix.dense(packed.read("token_embd").floats())
    table = Tensor((floats.rows, floats.columns), floats.qtype, "F32", lambda: floats)
    unpacked = replace(packed, tensors=packed.tensors | {"token_embd": table})
    assert bytes_per_token(unpacked) == bytes_per_token(packed)


@pytest.mark.parametrize(("size", "read"), [(100_000, 131_072), (10**10, 262_144)])
def test_the_bandwidth_is_the_fastest_read_of_about_the_model_s_size(monkeypatch, size, read):
    def seconds(action):
        assert action() == read // 64  # Each cache line holds ones.
        return next(times)

    times = chain([5, 4, 3, 2, 7], repeat(6))
    monkeypatch.setattr(benchmark, "_BANDWIDTH_BYTES", 262_144)
    monkeypatch.setattr(benchmark, "_seconds", seconds)
    assert benchmark.bandwidth("cpu", 2, size) == read / 2
