"""What the benchmark reports, and that its parts fit together. No speed is asserted."""

import json

import pytest

from bonsai_mlx.backends.state import Precision
from bonsai_mlx.cli.commands import benchmark as cli
from bonsai_mlx.diagnostics.benchmark import Benchmark
from bonsai_mlx.engine.loading.settings import LoadSettings
from bonsai_mlx.engine.loading.startup import start_engine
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


def test_a_hybrid_s_recurrent_state_is_read_and_written_for_each_token():
    checkpoint = random_hybrid()  # Two DeltaNets of four heads.
    bench = Benchmark(start_engine(checkpoint, LoadSettings(backend="cpu")), repeats=1)
    assert bench.bytes_per_token() - checkpoint.loaded_size() == 2 * (2 * 4 * 128 * 128 * 4)
    assert len(bench.steps(2, Precision.F16)) == 2 and bench.decode(2).median > 0
