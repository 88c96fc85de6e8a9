"""The tuner, `auto` and `doctor`, on stand-in kernels and a clock that the test sets."""

from dataclasses import replace
from itertools import count

import pytest

from bonsai_mlx import BackendError, registry
from bonsai_mlx.backends.gpu import geometry
from bonsai_mlx.backends.gpu.tuning import calibration, report, timing
from bonsai_mlx.backends.gpu.tuning.kernel_trace import KernelTrace, TracedAttention, TracedDeltaNet
from bonsai_mlx.backends.gpu.tuning.selfcheck import Fault, SelfCheck
from bonsai_mlx.backends.gpu.variant import Variant
from bonsai_mlx.backends.state import Precision
from bonsai_mlx.diagnostics import doctor
from bonsai_mlx.engine.loading.settings import LoadSettings
from bonsai_mlx.engine.loading.startup import start_engine
from bonsai_mlx.formats.matrix import QuantType
from bonsai_mlx.models.loading.synthetic import random_checkpoint
from bonsai_mlx.models.network import Network
from bonsai_mlx.models.published_shapes import SHAPES
from tests.gpus import StandIn, gpu_backend
from tests.random_hybrid import random_hybrid

SMALL = replace(SHAPES["1.7b"], layers=3, hidden=128, feed_forward=128, vocabulary=333, heads=8)


@pytest.fixture(autouse=True)
def trusted_stand_in(monkeypatch, tmp_path):
    monkeypatch.setenv("BONSAI_CACHE", str(tmp_path))
    monkeypatch.setitem(registry.BACKENDS, "metal", registry.GpuEntry("metal", StandIn))
    monkeypatch.setattr(SelfCheck, "first_fault", lambda *_: None)
    for module in (calibration, report):
        monkeypatch.setattr(module, "run_probes", lambda _: {})
    monkeypatch.setattr(timing, "MIN_BYTES", 100_000)
    monkeypatch.setattr(timing, "FULL_POOL_TOKENS", 8192)


def load(qtype=QuantType.TERNARY, config=SMALL, **options):
    checkpoint = random_checkpoint("small", config, qtype)
    return start_engine(checkpoint, LoadSettings.parse(**options)).network.backend


def test_the_default_is_left_only_for_a_choice_that_wins_clearly_and_is_right(monkeypatch):
    factors = {("popcount", False): 0.96, ("gemv_rows", 64): 0.9, ("gemm_tokens", 64): 0.5}
    factors |= {("gemv_rows", 16): 0.93, ("heads_together", 1): 0.9}

    def seconds(backend, forward, workload):
        assert KernelTrace(forward).bytes_read >= timing.MIN_BYTES
        if backend.variant.prefill_queries == 4:
            raise BackendError("Too many threads for its registers.")
        time = 1.0
        for pair in vars(backend.variant).items():
            time *= factors.get(pair, 1)
        return time

    monkeypatch.setattr(timing, "seconds", seconds)
    faults = {64: Fault("gemm", "Its wide tile is wrong.")}
    monkeypatch.setattr(SelfCheck, "first_fault", lambda _, v: faults.get(v.gemm_tokens))
    expected = Variant(gemv_rows=16, heads_together=1)
    assert replace(load().variant, drain=True) == expected
    monkeypatch.setattr(calibration, "tune", None)
    assert replace(load().variant, drain=True) == expected  # From the tuning cache.


def test_a_hybrid_is_timed_through_both_kinds_of_layer_and_left_with_no_slot(monkeypatch):
    def seconds(backend, forward, workload):
        assert {TracedAttention, TracedDeltaNet} <= set(map(type, KernelTrace(forward).ops))
        if (workload, backend.variant.gemm_tokens) == (timing.PREFILL, 64):
            assert really_timed(backend, forward, workload) > 0
            return 0.5
        return 1

    really_timed, model = timing.seconds, random_hybrid(block=256, gates=QuantType.F32)
    monkeypatch.setattr(timing, "seconds", seconds)
    backend = gpu_backend(model.config, StandIn())
    calibration.calibrate(backend, Network(model, backend).model, [Precision.F16])
    assert replace(backend.variant, drain=True) == Variant(gemm_tokens=64)
    assert not backend.read_slot(0).any()


def test_steps_are_timed_in_the_precision_that_the_model_will_use(monkeypatch):
    def seconds(backend, forward, workload):
        with timing.stepping(backend, forward, workload._replace(depth=0, full_pool=False)):
            timed.update(each for each in Precision if backend.pools.layers(each))
        return 1

    timed = set()
    monkeypatch.setattr(timing, "seconds", seconds)
    load(kv="q8")
    assert timed == {Precision.Q8}


class M5(StandIn):
    default = Variant(tensor=True)


@pytest.mark.parametrize(
    ("tensor_seconds", "changes"),
    [(0.99, {"tensor": True, "tensor_min_tokens": 9}), (1.01, {"paired": False})],
)
def test_the_tensor_unit_is_kept_only_for_the_steps_on_which_it_wins(
    monkeypatch, tensor_seconds, changes
):
    def seconds(backend, forward, workload):
        tiling = geometry.tiling(backend.variant, QuantType.TERNARY, workload.tokens)
        if tiling.kernel == "tensor_gemm":
            return tensor_seconds if workload.tokens > 8 else 2
        return 1 if tiling.paired or tiling.kernel == "gemv" else 0.9 if workload.tokens > 8 else 1

    monkeypatch.setitem(registry.BACKENDS, "metal", registry.GpuEntry("metal", M5))
    monkeypatch.setattr(timing, "seconds", seconds)
    assert replace(load().variant, drain=True) == Variant(**changes)


def test_a_choice_that_wins_only_with_an_empty_pool_is_left(monkeypatch):
    def seconds(backend, forward, workload):
        if backend.variant.heads_together == 1:
            return 1.3 if workload.full_pool else 0.9
        return 0.8 if workload.full_pool and not backend.variant.early_start else 1

    monkeypatch.setattr(timing, "seconds", seconds)
    assert replace(load().variant, drain=True) == Variant(early_start=False)


@pytest.mark.parametrize(("room", "held"), [(1000, 128), (200, 100)])
def test_a_full_pool_is_large_but_leaves_half_of_the_room_and_is_freed(room, held):
    backend = gpu_backend(SMALL, StandIn(), kv_limit=room * SMALL.state.page_bytes())
    net = Network(random_checkpoint("", SMALL, QuantType.BINARY), backend)
    with timing.stepping(backend, net.model.forward, timing.SERVING) as steps:
        next(steps)
        words = backend.pools.layers(Precision.F16)[0].size
    assert held <= words / SMALL.state.cache_words(Precision.F16) <= held + 4
    assert not backend.pools.layers(Precision.F16)


def test_a_model_that_fits_in_cache_is_not_timed(monkeypatch):
    monkeypatch.setattr(timing, "MIN_BYTES", 10**8)
    monkeypatch.setattr(timing, "seconds", None)
    assert replace(load().variant, drain=True) == Variant()


def test_a_sample_is_whole_steps_for_20_ms_or_more(monkeypatch):
    net = Network(random_checkpoint("", SMALL, QuantType.BINARY), gpu_backend(SMALL, StandIn()))
    ticks = count()
    monkeypatch.setattr(timing.time, "perf_counter", lambda: 0.003 * next(ticks))
    assert timing.seconds(net.backend, net.model.forward, timing.DECODE) == pytest.approx(0.003)
    assert next(ticks) == 1 + 7 and not net.backend.pools.layers(Precision.F16)


class Slow(StandIn):
    """A device whose finished work holds on to the pools until `drain`."""

    held = ()

    def start(self, buffer, *others):
        self.held = (*self.held[-1:], buffer) if buffer.dtype.size == 2 else self.held
        super().start(buffer, *others)

    def drain(self):
        self.held = ()
        super().drain()


def test_the_wait_after_each_step_is_kept_where_dropping_it_copies_the_cache(monkeypatch):
    monkeypatch.setattr(timing, "MIN_BYTES", 10**8)
    monkeypatch.setitem(registry.BACKENDS, "metal", registry.GpuEntry("metal", Slow))
    assert load().variant == Variant(replay=True, drain=True)

    class Prompt(StandIn):
        name = "Another chip"

        def read(self, buffer):
            return (super().read(buffer), self.drain())[0]

    monkeypatch.setitem(registry.BACKENDS, "metal", registry.GpuEntry("metal", Prompt))
    assert load().variant == Variant(replay=True, drain=False)


@pytest.mark.parametrize(
    ("times", "chosen"),
    [
        ((0.9, 1, 1), "metal"),
        ((0.97, 0.5, 0.5), "mlx"),
        ((0.5, 1.1, 1), "mlx"),
        ((0.5, 1, 1.1), "mlx"),
    ],
)
@pytest.mark.parametrize("qtype", [QuantType.INT4, QuantType.BF16], ids=lambda qtype: qtype.label)
def test_auto_leaves_mlx_only_where_our_kernels_win(monkeypatch, qtype, times, chosen):
    def seconds(backend, forward, workload):
        ours = dict(zip((timing.DECODE, timing.SERVING, timing.PREFILL), times, strict=True))
        return 1 if backend.name == "mlx" else ours.get(workload, 1)

    monkeypatch.setattr(timing, "seconds", seconds)
    assert load(qtype).name == chosen
    monkeypatch.setattr(timing, "seconds", None)
    assert load(qtype).name == chosen  # From the tuning cache.


@pytest.mark.parametrize(("broken", "chosen"), [("metal", "mlx"), ("mlx", "metal")])
def test_a_racer_that_fails_is_named_and_loses(monkeypatch, caplog, broken, chosen):
    def seconds(backend, forward, workload):
        if backend.name == broken:
            raise BackendError("It broke.")
        return 1

    monkeypatch.setattr(timing, "seconds", seconds)
    assert load(QuantType.INT8).name == chosen and f"Not using {broken}. It broke." in caplog.text


def test_auto_needs_no_race_where_only_one_can_run(monkeypatch, caplog):
    monkeypatch.setattr(timing, "MIN_BYTES", 10**8)
    monkeypatch.setattr(timing, "seconds", None)
    assert load(QuantType.INT8, kv="q8").name == "metal"
    assert load(QuantType.F16, replace(SMALL, head_dim=80)).name == "mlx"
    assert "instead" not in caplog.text


@pytest.mark.slow
def test_doctor_times_the_backends_side_by_side(monkeypatch):
    monkeypatch.setitem(SHAPES, "1.7b", replace(SMALL, layers=1, heads=2, kv_heads=1))
    monkeypatch.setattr(doctor, "bandwidth", lambda *_: 1e11)
    lines = {check.name: check for check in doctor.checks()}
    assert all(check.ok is not False for check in lines.values())
    for qtype in ("1-bit", "ternary"):
        assert "gemv_rows=32" in lines[f"metal chose, {qtype}"].detail
        for name in ("metal", "mlx"):
            assert "with 8,192 tokens in the pool" in lines[f"{name} full pool, {qtype}"].detail
        for name in ("metal", "mlx", "cpu"):
            assert "tokens/s" in (detail := lines[f"{name}, {qtype} 1.7B"].detail)
            assert detail.endswith("% of 100 GB/s")
