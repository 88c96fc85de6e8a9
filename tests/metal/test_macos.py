"""How we treat macOS: its memory, command buffers and watchdog. MLX's CPU build stands in."""

import gc
import os
import sys
from functools import cache

import mlx.core as mx
import pytest

import bonsai_mlx
from bonsai_mlx import BackendError, registry
from bonsai_mlx.backends import lazy
from bonsai_mlx.backends.cpu.backend import CpuBackend
from bonsai_mlx.backends.protocol import StepLimits
from bonsai_mlx.backends.state import Precision, pages_for
from bonsai_mlx.backends.step import Span
from bonsai_mlx.base import machine
from bonsai_mlx.diagnostics.description import describe
from bonsai_mlx.engine.loading import startup
from bonsai_mlx.engine.loading.settings import LoadSettings
from bonsai_mlx.engine.scheduler import TokenBudget
from bonsai_mlx.formats.matrix import QuantType
from bonsai_mlx.models.loading.synthetic import published_checkpoint
from bonsai_mlx.models.network import Network
from bonsai_mlx.models.published_shapes import HYBRID_SHAPES, SHAPES
from tests.gpus import StandIn, gpu_backend, make_device, needs_gpu
from tests.helpers import backend_of, engine_of, token_ids
from tests.metal.command_buffers import command_buffers
from tests.random_hybrid import random_hybrid

GIB = 2**30
WORKING_SET = 11_453_251_584  # What a Mac with 16 GB reports.
VARIABLES = ("MLX_MAX_MB_PER_BUFFER", "AGX_RELAX_CDM_CTXSTORE_TIMEOUT")


@pytest.fixture
def small_mac(monkeypatch):
    """Return the limits that have been set in MLX, by name."""
    limits = {}
    for name in ("wired", "cache", "memory"):
        monkeypatch.setattr(mx, f"set_{name}_limit", lambda n, name=name: limits.update({name: n}))
    monkeypatch.setattr(mx, "get_memory_limit", lambda: int(0.95 * 16 * GIB))
    monkeypatch.setattr(
        mx, "device_info", lambda: {"max_recommended_working_set_size": WORKING_SET}
    )
    monkeypatch.setattr(machine, "memory", lambda: 16 * GIB)
    monkeypatch.setattr(lazy, "has_metal", lambda: True)
    monkeypatch.setattr(lazy, "_stream", cache(lazy._stream.__wrapped__))
    gc.collect()
    return limits


@pytest.mark.parametrize("backend", ["metal", "mlx"])
@pytest.mark.parametrize(
    "qtype", [QuantType.BINARY, QuantType.TERNARY], ids=lambda qtype: qtype.label
)
def test_the_27b_s_default_context_fits_the_working_set(
    small_mac, install, monkeypatch, qtype, backend
):
    def without_weights(checkpoint, name, resources, identity):
        network = Network.__new__(Network)
        network.config, network._backend = (
            checkpoint.config,
            gpu_backend(checkpoint.config, StandIn()),
        )
        return network

    install(StandIn())
    monkeypatch.setattr(startup, "load_network", without_weights)
    model = published_checkpoint("27b", "2-27b", qtype)
    engine = startup.start_engine(model, LoadSettings(backend=backend))
    state = model.config.state
    weights = model.loaded_size(registry.usable(backend).size_of)
    needed = weights + state.slot_bytes + pages_for(engine.context) * state.page_bytes()
    assert WORKING_SET - 1.1 * GIB < needed <= WORKING_SET - GIB
    assert weights + engine.core.pool.capacity <= WORKING_SET - GIB


def test_info_promises_no_more_than_the_gpu_has(small_mac, install, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    install(StandIn())
    longest = describe(LoadSettings("bonsai2-27b")).longest_context
    needed = describe(LoadSettings("bonsai2-27b", context=longest)).memory
    assert WORKING_SET - 1.1 * GIB < needed <= WORKING_SET - GIB


def test_a_working_set_above_the_host_s_share_adds_nothing(small_mac, monkeypatch):
    monkeypatch.setattr(machine, "memory", lambda: 12 * GIB)
    budget = startup.budget_for(published_checkpoint("", "8b", QuantType.TERNARY), LoadSettings())
    assert budget.on_device(lazy.MlxMemory().available_memory()).usable == 9 * GIB


def test_what_the_gpu_cannot_hold_runs_on_the_cpu(small_mac, install, monkeypatch, caplog):
    install(StandIn())
    monkeypatch.setattr(mx, "get_active_memory", lambda: WORKING_SET - GIB)  # Another model's.
    assert bonsai_mlx.load("demo").backend.startswith("cpu")
    assert "the GPU can spare" in caplog.text and "mlx" not in caplog.messages[0]


@needs_gpu
@pytest.mark.parametrize("backend", ["metal", "mlx"])
def test_nothing_is_wired_and_mlx_is_held_to_the_working_set(small_mac, install, backend):
    install(make_device(thorough=False))
    with bonsai_mlx.load("demo", backend=backend) as model:
        model.generate("Hi", max_tokens=2)
    assert "wired" not in small_mac and small_mac["memory"] + small_mac["cache"] <= WORKING_SET


def test_slots_and_pools_share_one_limit():
    model = random_hybrid()
    state = model.config.state
    limit = 6 * state.slot_bytes
    net = Network(model, gpu_backend(model.config, StandIn(), kv_limit=limit))
    pages = range((limit - state.slot_bytes) // state.page_bytes())
    gc.collect()
    before = mx.get_active_memory()
    net.run([Span(64 * len(pages) - 1, 64 * len(pages), 1, tuple(pages))], [0])
    kept = net.acquire_store().read_page(Precision.F16, pages[-1]).codes
    for page in pages[1:-1]:
        net.acquire_store().free_page(Precision.F16, page)
    for slot in range(1, 5):
        net.run([Span(0, 1, 1, (0,), slot=slot)], [0])
    mx.synchronize()
    assert 5 * state.slot_bytes < mx.get_active_memory() - before <= limit
    assert net.acquire_store().read_page(Precision.F16, pages[-1]).codes.tobytes() == kept.tobytes()


@pytest.fixture
def start_mlx(monkeypatch):
    """Return a function that does what a Mac does before it opens its GPU."""

    def start():
        with monkeypatch.context() as patch:
            patch.setattr(sys, "platform", "darwin")
            registry.usable("mlx")

    for name in VARIABLES:
        monkeypatch.setenv(name, "")  # So that it is put back.
        monkeypatch.delenv(name)
    return start


def test_the_user_s_own_variables_stand(start_mlx, monkeypatch):
    monkeypatch.setenv(VARIABLES[0], "7")
    start_mlx()
    assert [os.environ[name] for name in VARIABLES] == ["7", "1"]


@pytest.mark.parametrize("size", ["1.7b", "8b"])
@pytest.mark.parametrize(
    "qtype", [QuantType.BINARY, QuantType.TERNARY], ids=lambda qtype: qtype.label
)
def test_a_full_pool_costs_decode_no_more_command_buffers(start_mlx, size, qtype):
    def count(pool_tokens, depth, most_mi):
        span = Span(depth - 1, depth, 1, tuple(range(pages_for(depth))))
        return len(command_buffers(SHAPES[size], qtype, [span], pool_tokens, most_mi))

    start_mlx()
    ours, usual = mx.config.get(VARIABLES[0], 40), 40
    largest = 2**31 // SHAPES[size].state.cache_words(Precision.F16) * 64
    counts = {count(512, 512, ours), count(32768, 512, ours), count(32768, 32768, ours)}
    assert counts == {count(largest, 512, ours)} and max(counts) <= count(512, 512, usual)
    assert count(32768, 512, usual) >= 2 * SHAPES[size].layers  # What MLX does by itself.


@pytest.mark.parametrize("config", [SHAPES["8b"], HYBRID_SHAPES["27b"]], ids=["8b", "27b"])
@pytest.mark.parametrize(
    "spans",
    [
        [Span(0, 256, 1, (0, 1, 2, 3))],
        [
            Span(32767, 32768, 1, tuple(range(512))),
            *(Span(0, 1, 1, (n,), slot=n) for n in range(1, 16)),
        ],
    ],
    ids=["prefill", "a batch with one long sequence"],
)
def test_a_staged_step_s_command_buffers_hold_two_layers_at_most(config, spans):
    for kernels in command_buffers(config, QuantType.TERNARY, spans, 32768, most_mi=2**20):
        assert kernels.count("scatter") <= 1 and kernels.count("norm") <= 4


def test_mlx_has_two_stages_under_way_at_most(monkeypatch):
    running, most = set(), []
    monkeypatch.setattr(mx, "async_eval", lambda n: running.add(n) or most.append(len(running)))
    monkeypatch.setattr(mx, "eval", running.difference_update)
    lazy.MlxMemory().run_in_stages([n] for n in range(5))
    assert most == [1, 2, 2, 2, 2]


def test_the_27b_s_steps_shrink_so_that_attention_never_takes_much_longer():
    config = HYBRID_SHAPES["2-27b"]
    size = TokenBudget(lazy.STEP_LIMITS, config)
    chunks = {depth: size.tokens // size.token_cost(depth) for depth in range(0, 262_145, 1024)}
    assert (chunks[16384], chunks[262_144]) == (256, 32)
    work = [tokens * depth * 2 * config.heads * config.head_dim for depth, tokens in chunks.items()]
    assert max(work) <= 1.5 * lazy.STEP_LIMITS.attention


def test_deep_prompts_go_in_smaller_steps_with_the_same_bits(monkeypatch, demo):
    config, ids = engine_of(demo).network.config, token_ids(500)
    attention = 128 * 100 * 2 * config.heads * config.head_dim  # A whole step, at a depth of 100.
    monkeypatch.setattr(CpuBackend, "step_limits", StepLimits(128, attention))
    model, lengths = bonsai_mlx.load("demo", backend="cpu"), []
    backend = backend_of(model)
    prepare = backend.prepare
    backend.prepare = lambda step, run: lengths.append(len(step.positions)) or prepare(step, run)
    found = model.logits(ids)
    monkeypatch.undo()
    assert lengths == [128, 64, 64, *[32] * 7, 20] and (found == demo.logits(ids)).all()


@pytest.mark.parametrize(
    ("report", "cause"),
    [
        ("Impacting Interactivity (0000000e:kIOGPUCommandBuffer...)", "held up the display"),
        ("Caused GPU Timeout Error (00000002:kIOGPUCommandBuffer...)", "held up the display"),
        ("Insufficient Memory (00000008:kIOGPUCommandBuffer...)", "out of memory.*--context"),
    ],
)
def test_work_that_macos_aborts_is_an_error_that_names_the_cause(monkeypatch, report, cause):
    def aborted(*_):
        raise RuntimeError(f"[METAL] Command buffer execution failed: {report}.")

    model = bonsai_mlx.load("demo", backend="mlx")
    expected = model.generate("Hi", temperature=0).text
    with monkeypatch.context() as patch, pytest.raises(BackendError, match=cause):
        patch.setattr(mx, "eval", aborted)
        model.generate("Tell me a story.")
    assert model.generate("Hi", temperature=0).text == expected
