"""The tuner, `auto` and `doctor`, on stand-in kernels and a clock that the test sets."""

from dataclasses import replace
from itertools import count

import pytest

from bonsai_mlx import BackendError, registry
from bonsai_mlx.api.loading import start_engine
from bonsai_mlx.api.settings import LoadSettings
from bonsai_mlx.backends.gpu import calibration, report, tuner
from bonsai_mlx.backends.gpu.selfcheck import Fault, SelfCheck
from bonsai_mlx.backends.gpu.survey import Attention, DeltaNet, Survey
from bonsai_mlx.backends.gpu.variant import Variant
from bonsai_mlx.backends.state import Precision
from bonsai_mlx.diagnostics import doctor
from bonsai_mlx.formats.matrix import Kind
from bonsai_mlx.models.network import Network
from bonsai_mlx.models.published import SHAPES
from bonsai_mlx.models.synthetic import random_checkpoint
from tests.gpus import StandIn, gpu_backend
from tests.random_hybrid import random_hybrid

SMALL = replace(SHAPES["1.7b"], layers=3, hidden=128, feed_forward=128, vocabulary=333, heads=8)


@pytest.fixture(autouse=True)
def trusted_stand_in(monkeypatch, tmp_path):
    monkeypatch.setenv("BONSAI_CACHE", str(tmp_path))
    monkeypatch.setitem(registry.BACKENDS, "metal", registry.Gpu("metal", StandIn))
    monkeypatch.setattr(SelfCheck, "first_fault", lambda *_: None)
    for module in (calibration, report):
        monkeypatch.setattr(module, "run_probes", lambda _: {})
    monkeypatch.setattr(tuner, "MIN_BYTES", 100_000)


def load(kind=Kind.TERNARY, config=SMALL, **options):
    checkpoint = random_checkpoint("small", config, kind)
    return start_engine(checkpoint, LoadSettings.parse(**options)).network.backend


def test_the_default_is_left_only_for_a_choice_that_wins_clearly_and_is_right(monkeypatch):
    factors = {("popcount", False): 0.96, ("gemv_rows", 64): 0.9, ("gemm_tokens", 64): 0.5}
    factors |= {("gemv_rows", 16): 0.93, ("heads_together", 1): 0.9}

    def seconds(backend, forward, workload):
        assert Survey(forward).bytes_read >= tuner.MIN_BYTES
        if backend.variant.prefill_queries == 4:
            raise BackendError("Too many threads for its registers.")
        time = 1.0
        for pair in vars(backend.variant).items():
            time *= factors.get(pair, 1)
        return time

    monkeypatch.setattr(tuner, "seconds", seconds)
    monkeypatch.setattr(SelfCheck, "first_fault", lambda _, v: Fault("", "") * (v.gemm_tokens > 32))
    expected = Variant(gemv_rows=16, heads_together=1)
    assert replace(load().variant, drain=True) == expected
    monkeypatch.setattr(tuner, "tune", None)
    assert replace(load().variant, drain=True) == expected  # Remembered.


def test_a_hybrid_is_timed_through_both_kinds_of_layer_and_left_with_no_slot(monkeypatch):
    def seconds(backend, forward, workload):
        assert {Attention, DeltaNet} <= set(map(type, Survey(forward).uses))
        if (workload, backend.variant.gemm_tokens) == (tuner.PREFILL, 64):
            assert really_timed(backend, forward, workload) > 0
            return 0.5
        return 1

    really_timed, model = tuner.seconds, random_hybrid(block=256, gates=Kind.F32)
    monkeypatch.setattr(tuner, "seconds", seconds)
    backend = gpu_backend(model.config, StandIn())
    calibration.calibrate(backend, Network(model, backend).model, [Precision.F16])
    assert replace(backend.variant, drain=True) == Variant(gemm_tokens=64)
    assert not backend.read_slot(0).any()


def test_a_model_that_fits_in_cache_is_not_timed(monkeypatch):
    monkeypatch.setattr(tuner, "MIN_BYTES", 10**8)
    monkeypatch.setattr(tuner, "seconds", None)
    assert replace(load().variant, drain=True) == Variant()


def test_a_sample_is_whole_steps_for_20_ms_or_more(monkeypatch):
    net = Network(random_checkpoint("", SMALL, Kind.BINARY), gpu_backend(SMALL, StandIn()))
    ticks = count()
    monkeypatch.setattr(tuner.time, "perf_counter", lambda: 0.003 * next(ticks))
    assert tuner.seconds(net.backend, net.model.forward, tuner.DECODE) == pytest.approx(0.003)
    assert next(ticks) == 1 + 7 and not net.backend.pools.layers(Precision.F16)


class Slow(StandIn):
    """Its finished work holds on to the pools until it is drained."""

    held = ()

    def start(self, buffer):
        self.held = (*self.held[-1:], buffer) if buffer.dtype.size == 2 else self.held
        super().start(buffer)

    def drain(self):
        self.held = ()
        super().drain()


def test_the_wait_after_each_step_is_kept_where_dropping_it_copies_the_cache(monkeypatch):
    monkeypatch.setattr(tuner, "MIN_BYTES", 10**8)
    monkeypatch.setitem(registry.BACKENDS, "metal", registry.Gpu("metal", Slow))
    assert load().variant == Variant(replay=True, drain=True)

    class Prompt(StandIn):
        name = "Another chip"

        def read(self, buffer):
            return (super().read(buffer), self.drain())[0]

    monkeypatch.setitem(registry.BACKENDS, "metal", registry.Gpu("metal", Prompt))
    assert load().variant == Variant(replay=True, drain=False)


@pytest.mark.parametrize(
    ("decode", "prefill", "chosen"), [(0.9, 1, "metal"), (0.97, 0.5, "mlx"), (0.5, 1.1, "mlx")]
)
@pytest.mark.parametrize("kind", [Kind.INT4, Kind.BF16], ids=lambda kind: kind.label)
def test_auto_leaves_mlx_only_where_our_kernels_win(monkeypatch, kind, decode, prefill, chosen):
    def seconds(backend, forward, workload):
        return 1 if backend.name == "mlx" else decode if workload.tokens == 1 else prefill

    monkeypatch.setattr(tuner, "seconds", seconds)
    assert load(kind).name == chosen
    monkeypatch.setattr(tuner, "seconds", None)
    assert load(kind).name == chosen  # Remembered.


@pytest.mark.parametrize(("broken", "chosen"), [("metal", "mlx"), ("mlx", "metal")])
def test_a_racer_that_fails_is_named_and_loses(monkeypatch, caplog, broken, chosen):
    def seconds(backend, forward, workload):
        if backend.name == broken:
            raise BackendError("It broke.")
        return 1

    monkeypatch.setattr(tuner, "seconds", seconds)
    assert load(Kind.INT8).name == chosen and f"Not using {broken}. It broke." in caplog.text


def test_auto_needs_no_race_where_only_one_can_run(monkeypatch, caplog):
    monkeypatch.setattr(tuner, "MIN_BYTES", 10**8)
    monkeypatch.setattr(tuner, "seconds", None)
    assert load(Kind.INT8, kv="q8").name == "metal"
    assert load(Kind.F16, replace(SMALL, head_dim=80)).name == "mlx"
    assert "instead" not in caplog.text


def test_doctor_times_the_backends_side_by_side(monkeypatch):
    monkeypatch.setitem(SHAPES, "1.7b", replace(SMALL, layers=1, heads=2, kv_heads=1))
    monkeypatch.setattr(doctor, "bandwidth", lambda *_: 1e11)
    lines = {check.name: check for check in doctor.checks()}
    assert all(check.ok is not False for check in lines.values())
    for kind in ("1-bit", "ternary"):
        assert "gemv_rows=32" in lines[f"metal chose, {kind}"].detail
        for name in ("metal", "mlx", "cpu"):
            assert "tokens/s" in (detail := lines[f"{name}, {kind} 1.7B"].detail)
            assert detail.endswith("% of 100 GB/s")
