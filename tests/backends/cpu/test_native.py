"""The C extension refuses what would take it out of bounds, and its threads behave."""

import gc
import os
import time
from pathlib import Path

import numpy as np
import pytest

import bonsai_mlx
from bonsai_mlx.backends.cpu import _native
from bonsai_mlx.backends.cpu.recorder import OPS, QTYPES, Op, Recorder
from bonsai_mlx.backends.step import Span
from bonsai_mlx.base import machine
from bonsai_mlx.formats.matrix import QuantType
from bonsai_mlx.models.network import Network
from tests import scenarios
from tests.helpers import create_backend

needs_proc = pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="needs Linux's /proc")


@pytest.fixture(scope="module")
def recorded(root):
    model = scenarios.checkpoint("rotated hybrid", root)
    network, recorder = Network(model, create_backend("cpu:scalar", model, 1)), Recorder(4)
    recorder.given(32)
    network.model.forward(recorder)
    scores = np.zeros(4 * 64 * 4, np.uint8)
    return [Op(OPS["SOFTMAX"], scores, scores, columns=5), *recorder.ops], network.config


def encoder_ops():
    """An encoder's ops for four tokens and two heads of 72, with buffers of the least size."""

    def rows(count, width):
        return np.zeros(count * width * 4, np.uint8)

    x, vector, heads = rows(4, 192), rows(1, 160), {"heads": 2, "head_dim": 72}
    matrix = {"qtype": QTYPES[QuantType.F32], "rows": 160, "columns": 160}
    return [
        Op(OPS["LAYER_NORM"], x, x, vector, constants=vector, columns=160),
        Op(OPS["MATMUL"], x, x, rows(192, 160), constants=rows(1, 192), **matrix),
        Op(OPS["SPLIT_HEADS"], x, rows(4, 448), extra=rows(4, 128), rope_dims=72, **heads),
        Op(OPS["FULL_ATTEND"], x, x, **heads),
    ]


def test_every_buffer_that_is_a_byte_short_is_refused(recorded):
    ops = recorded[0] + encoder_ops()
    assert {op.type for op in ops} == set(OPS.values())
    for op in ops:
        _native.program((op,), 4)
        for field in ("output", "input", "weights", "extra", "constants"):
            if (buffer := getattr(op, field)) is not None:
                with pytest.raises(ValueError, match="too small"):
                    _native.program((op._replace(**{field: buffer[:-1]}),), 4)


@pytest.mark.parametrize(
    "fields", [{"type": 99}, {"qtype": 99}, {"columns": -128}, {"columns": 48}, {"rows": 2**40}]
)
def test_a_senseless_op_is_refused(fields):
    op = Op(OPS["MATMUL"], np.zeros(8, np.uint8), rows=64, columns=128)._replace(**fields)
    with pytest.raises(ValueError, match="unusable"):
        _native.program((op,), 1)


@pytest.mark.parametrize(
    "fields",
    [{"heads": 0}, {"head_dim": 73}, {"head_dim": 264}, {"rope_dims": 74}, {"activation": 3}],
)
def test_a_senseless_op_of_an_encoder_is_refused(fields):
    with pytest.raises(ValueError, match="unusable"):
        _native.program((encoder_ops()[2]._replace(**fields),), 4)


@pytest.mark.parametrize("op", encoder_ops()[2:], ids=["SPLIT_HEADS", "FULL_ATTEND"])
def test_an_encoder_stays_within_its_pages(op):
    device, program = _native.device("scalar", 1), _native.program((op,), 4)
    zero, page = np.zeros(1, np.int32), np.zeros(2 * 2 * 64 * 72, np.float32)

    def run(position, page):
        _native.run(device, program, zero, zero + position, zero, zero, zero, (page,))

    run(63, page)
    for wrong in [(64, page), (-1, page), (63, page[:-1])]:
        with pytest.raises(ValueError):
            run(*wrong)


@pytest.mark.parametrize(
    "wrong",
    [
        {"ids": [333]},
        {"ids": [-1]},
        {"ids": [0] * 5},
        {"positions": [64]},
        {"positions": [-1]},
        {"positions": []},
        {"first_pages": [1]},
        {"outputs": [1]},
        {"rope_table": [0]},
        {"given": [0] * 31},
        {"page": [0]},
        {"slot": [0]},
        {"spans": [0, 1, 0, 0, 0]},
        {"spans": [1, 1, 0, 0, 0, 1]},
        {"spans": [0, 2, 0, 0, 0, 1]},
        {"spans": [0, 0, 0, 0, 0, 1]},
        {"spans": [0, 1, 1, 0, 0, 1]},
        {"spans": [0, 1, 0, 9, 0, 1]},
        {"spans": [0, 1, 0, -1, 0, 1]},
        {"spans": [0, 1, 0, 0, 2, 1]},
    ],
    ids=str,
)
def test_a_step_that_points_outside_its_buffers_is_refused(recorded, wrong):
    ops, config = recorded
    device, program = _native.device("scalar", 1), _native.program(tuple(ops), 4)
    right = {"ids": [0], "positions": [0], "first_pages": [0], "outputs": [0]}
    right |= {"rope_table": [0] * config.head_dim, "page": [0] * (config.state.page_bytes() // 4)}
    right |= {"given": [0] * 32, "spans": [0, 1, 0, 0, 0, 1]}
    right |= {"slot": [0] * (config.state.slot_bytes // 4)}

    def run(step):
        *arrays, page, given, spans, slot = (np.array(v, np.int32) for v in step.values())
        _native.run(device, program, *arrays, (page,), given, spans, (slot,))

    run(right)
    with pytest.raises(ValueError):
        run(right | wrong)


def test_two_spans_may_not_share_a_slot(root):
    model = scenarios.checkpoint("hybrid", root)
    network = Network(model, create_backend("cpu", model, 1))
    with pytest.raises(ValueError, match="slot"):
        network.run([Span(0, 1, 1, (0,)), Span(0, 1, 1, (1,))], [1, 2])


def test_packing_checks_its_buffers():
    device, codes, scales = (
        _native.device("scalar", 1),
        np.zeros((3, 2, 16), "u1"),
        np.zeros((3, 2, 2), "u1"),
    )
    panels = np.zeros(64 * 2 * 18, np.uint8)
    _native.pack(device, 0, codes, scales, panels)
    for wrong in [
        (0, codes, scales, panels[:-1]),
        (0, codes, scales[:2], panels),
        (1, codes, scales, panels),
    ]:
        with pytest.raises(ValueError):
            _native.pack(device, *wrong)


@needs_proc
def test_threads_sleep_when_idle_and_end_with_their_model(root):
    path = scenarios.checkpoint("ternary", root).path
    before = set(os.listdir("/proc/self/task"))
    model = bonsai_mlx.load(path, backend="cpu", threads=4)
    model.logits([1, 2, 3])
    workers = [
        Path("/proc/self/task", task) for task in set(os.listdir("/proc/self/task")) - before
    ]
    assert len(workers) == 3

    def eventually(condition):
        return any(condition() or time.sleep(0.02) for _ in range(500))

    assert eventually(lambda: all("(sleeping)" in (w / "status").read_text() for w in workers))
    del model
    gc.collect()
    assert eventually(lambda: not any(worker.exists() for worker in workers))


@pytest.mark.parametrize(
    ("files", "allowed", "expected"),
    [
        ({}, range(3), 3),
        (
            {
                f"system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}"
                for n in range(8)
            },
            range(8),
            4,
        ),
        ({"cpu_atom/cpus": "2-5,7"}, range(8), 3),
        ({"cpu_atom/cpus": "2-7"}, [4, 5], 2),
        (
            {f"system/cpu/cpu{n}/cpu_capacity": "1024" if n > 5 else "400" for n in range(8)},
            range(8),
            2,
        ),
        ({"cgroup/cpu.max": "150000 100000"}, range(8), 2),
        ({"cgroup/cpu.max": "max 100000"}, range(8), 8),
    ],
    ids=["affinity", "SMT", "Intel hybrid", "only slow cores", "big.LITTLE", "quota", "no quota"],
)
def test_the_default_is_the_performance_cores_that_may_be_used(tmp_path, files, allowed, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (
        machine._linux_cores(set(allowed), tmp_path / "system/cpu", tmp_path / "cgroup") == expected
    )


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        ({"Performance": 10, "Efficiency": 4}, 10),
        ({"Super": 6, "Performance": 12}, 18),
        ({"Super": 4, "Efficiency": 6}, 4),
        ({}, 8),
    ],
    ids=["M4 Pro", "M5 Max", "M5", "before macOS 12"],
)
def test_a_mac_uses_every_core_but_the_efficiency_ones(monkeypatch, levels, expected):
    values = {"hw.nperflevels": len(levels) or "", "hw.physicalcpu": sum(levels.values()) or 8}
    for n, (name, cores) in enumerate(levels.items()):
        values |= {f"hw.perflevel{n}.name": name, f"hw.perflevel{n}.physicalcpu": cores}
    monkeypatch.setattr(machine, "sysctl", lambda name: str(values.get(name, "")))
    monkeypatch.setattr(machine.sys, "platform", "darwin")
    assert machine.performance_cores() == expected


@pytest.mark.parametrize("streams", [1, 8, 64])
def test_the_test_of_bandwidth_reads_every_cache_line_once(streams):
    device = _native.device("scalar", 3)
    memory = np.random.default_rng(0).integers(0, 256, 7 * _native.READ_UNIT, np.uint8)
    for prefetches in (False, True):
        assert _native.read(device, memory, streams, prefetches) == memory[::64].sum()
    for refused in ((memory[1:], streams), (memory, 0), (memory, 3 * streams)):
        with pytest.raises(ValueError, match="do not divide"):
            _native.read(device, *refused, False)
