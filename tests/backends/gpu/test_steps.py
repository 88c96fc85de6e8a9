"""The host's side of a GPU step, on MLX's real lazy graph: launches, replay, and the KV pools."""

import gc
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import count, pairwise

import mlx.core as mx
import numpy as np
import pytest

import bonsai_mlx
from bonsai_mlx.backends.gpu.kv_pools import KVPools
from bonsai_mlx.backends.gpu.tuning import calibration
from bonsai_mlx.backends.gpu.variant import Variant
from bonsai_mlx.backends.lazy import MlxMemory
from bonsai_mlx.backends.state import Precision, pages_for
from bonsai_mlx.backends.step import Span, Step
from bonsai_mlx.base import machine
from bonsai_mlx.engine.loading.settings import LoadSettings
from bonsai_mlx.engine.loading.startup import start_engine
from bonsai_mlx.engine.options import Options
from bonsai_mlx.formats.matrix import QuantType
from bonsai_mlx.metal import KERNELS
from bonsai_mlx.metal.device import MetalDevice
from bonsai_mlx.models.loading.synthetic import random_checkpoint
from bonsai_mlx.models.network import Network
from bonsai_mlx.models.published_shapes import SHAPES
from tests.gpus import StandIn, gpu_backend
from tests.helpers import backend_of, load_engine, token_ids
from tests.random_hybrid import random_hybrid

SMALL = replace(SHAPES["1.7b"], layers=2, hidden=128, feed_forward=128, vocabulary=333)


def network(device, config=SMALL, **settings):
    backend = gpu_backend(config, device, Variant(**settings))
    return Network(random_checkpoint("small", config, QuantType.TERNARY), backend)


def decode(position, first_page=0):
    pages = range(first_page, first_page + pages_for(position + 1))
    return [Span(position, position + 1, 1, tuple(pages))]


def graph(model, spans, replay=False):
    """Export a whole step. Exporting raises if anything waits for a value on the host."""
    net = Network(model, gpu_backend(model.config, MetalDevice(KERNELS), Variant(replay=replay)))
    step, events, layout = Step.of(spans, net.rope), [], model.config.state
    bound, _ = net.backend._bind(step, net.model.forward)
    state = [mx.zeros(layout.page_bytes(), mx.uint16) for _ in range(layout.kv_layers)]
    state += [part for span in spans for part in net.backend.slots.buffers(span.slot)]
    ids = mx.zeros(64, mx.int32)
    mx.export_function(events.append, lambda ids, *state: bound(ids, list(state))[0], ids, *state)
    return Counter(event["name"] for event in events if event["type"] == "primitive")


@pytest.mark.parametrize(
    ("spans", "kernels"),
    [(decode(70), 9), (decode(70) * 12, 9), ([Span(0, 64, 1, (0,))], 8)],
    ids=["decode", "a batch", "prefill"],
)
def test_a_layer_is_ten_launches_at_most_with_no_host_wait(spans, kernels):
    three, two = (
        random_checkpoint("", replace(SMALL, layers=n), QuantType.TERNARY) for n in (3, 2)
    )
    assert graph(three, spans) - graph(two, spans) == {"CustomKernel": kernels, "ScatterAxis": 1}


@pytest.mark.parametrize(
    ("rotated", "recurrent", "sequences", "launches"),
    [
        (False, True, 1, 8),
        (True, True, 1, 11),
        (True, True, 4, 15),
        (False, False, 1, 10),
        (True, False, 1, 12),
    ],
)
def test_the_launches_of_a_hybrid_s_layer(rotated, recurrent, sequences, launches):
    settings = {"block": 256, "gates": QuantType.F32} if rotated else {}
    spans = [Span(9, 10, 1, (n,), slot=n) for n in range(sequences)]
    more, fewer = (
        graph(random_hybrid(layers=len(layers), recurrent=layers, **settings), spans, replay=True)
        for layers in ((recurrent, True, False), (True, False))
    )
    assert (more - fewer).total() == launches


def hybrid_network(**settings):
    model = random_hybrid(block=256, gates=QuantType.F32)
    return Network(model, gpu_backend(model.config, StandIn(), Variant(**settings)))


def test_a_recording_serves_any_slots_and_whatever_is_replayed_or_pending():
    def spans(n):
        return [
            Span(n, n + 2, 2, (k,), slot=(k + n) % 3, replayed=n % 2, pending=k) for k in (0, 1)
        ]

    nets, results = [hybrid_network(replay=replay) for replay in (True, False)], set()
    for n in range(8):
        before = nets[0].backend.device.launches
        replayed, built = (net.run(spans(n), [1, 2, 3, 4], spans(n + 1)) for net in nets)
        np.testing.assert_array_equal(replayed, built)
        np.testing.assert_array_equal(*(net.backend.read_slot(n % 3) for net in nets))
        assert (nets[0].backend.device.launches > before) == (n == 0)
        results.add(built.tobytes())
    assert len(results) > 4


def test_a_slot_takes_memory_only_once_it_differs_and_a_step_copies_no_other():
    def slots_held():
        mx.synchronize()
        gc.collect()
        return round((mx.get_active_memory() - before) / size)

    net = hybrid_network()
    net.run(decode(0), [0])
    net.acquire_store().free_slot(0)
    gc.collect()
    size, before = net.config.state.slot_bytes, mx.get_active_memory()
    net.run(decode(0), [0])
    for snapshot in range(1, 9):
        net.acquire_store().copy_slot(0, snapshot)
    assert slots_held() == 1
    for slot in range(9):
        net.run([Span(1, 2, 1, (0,), slot=slot)], [0])
    assert slots_held() == 9
    mx.reset_peak_memory()
    for n in range(2, 9):
        net.run(decode(n), [0], decode(n + 1))
    assert mx.get_peak_memory() - before < 11.5 * size
    net.acquire_store().free_all()
    assert slots_held() == 0


def interrupts(work, stride=1):
    """Run `work` over and over, with Ctrl-C at a later call each time, until it finishes."""

    def hook(calls, frame, event, _):
        if event == "call" and next(calls) == 0:
            raise KeyboardInterrupt

    for last in count(0, stride):
        try:
            sys.setprofile(partial(hook, count(-last)))
            return work()
        except KeyboardInterrupt as interrupt:
            yield interrupt
        finally:
            sys.setprofile(None)


def test_an_interrupt_at_any_call_leaves_the_device_to_other_threads():
    def is_free():
        return lock.acquire(blocking=False) and not lock.release()

    backend = network(StandIn()).backend
    lock, kept = backend.device.lock, []  # As in a notebook, each traceback lives on.
    with ThreadPoolExecutor(1) as other_thread, mx.stream(mx.default_device()):
        for interrupt in interrupts(partial(backend.vector, np.ones(8, np.float32))):
            kept.append(interrupt)
            assert other_thread.submit(is_free).result()
        assert len(kept) > 5
        kept.clear()
        del interrupt
        gc.collect()


def test_after_an_interrupt_in_a_recording_or_a_copy_freeing_the_pages_mends_all():
    def work():
        first = net.run(decode(0), [1], decode(1))
        net.acquire_store().copy_page(Precision.F16, 0, 7)
        net.acquire_store().copy_slot(0, 1)
        return first.tobytes(), net.run([Span(1, 2, 1, (7,), slot=1)], [2]).tobytes()

    net, tries = hybrid_network(), 0
    expected = work()
    net.acquire_store().free_all()
    for _ in interrupts(work, stride=17):
        net.acquire_store().free_all()
        assert work() == expected
        net.acquire_store().free_all()
        tries += 1
    assert tries > 20


def test_a_replayed_step_gives_what_a_built_one_does_and_launches_nothing_from_python():
    nets = [network(StandIn(), replay=replay) for replay in (True, False)]
    steps = [decode(n) + decode(n // 2, 20) for n in (*range(60, 70), 511, 512, 513)]
    results, traced = set(), []
    for n, (now, following) in enumerate(pairwise(steps)):
        before = nets[0].backend.device.launches
        replayed, built = (net.run(now, token_ids(2, seed=n), following) for net in nets)
        np.testing.assert_array_equal(replayed, built)
        results.add(built.tobytes())
        if nets[0].backend.device.launches > before:
            traced.append(following[0].start)
    assert len(results) > 8  # The stand-ins do depend on the step.
    assert traced == [61, 511, 512]  # At first, as the pools grow, and for a new bucket of pages.


def test_recordings_made_on_other_threads_do_not_keep_a_model_alive():
    gc.collect()
    before, net = mx.get_active_memory(), [network(StandIn(), replace(SMALL, hidden=2048))]
    size, ran, may_end = mx.get_active_memory() - before, threading.Event(), threading.Event()

    def work():
        net[0].run(decode(0), [0])
        ran.set()
        may_end.wait()

    (thread := threading.Thread(target=work)).start()
    ran.wait(60)
    net.pop().run(decode(1), [0])
    gc.collect()
    left = mx.get_active_memory() - before
    may_end.set()
    thread.join()
    assert left < size / 10


def test_an_interrupted_prefill_leaves_no_hold_on_the_pools(monkeypatch):
    def interrupted(*_):
        del _  # MLX's own function has no frame to hold them.
        raise KeyboardInterrupt

    net, pages = network(StandIn()), tuple(range(300))
    net.run(decode(64 * 299), [0])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as kept:
        patch.setattr(mx, "eval", interrupted)
        net.run([Span(0, 20, 1, pages[:1])], token_ids(20))
    net.run(decode(20), [0])
    gc.collect()
    with_the_traceback = mx.get_active_memory()
    del kept
    gc.collect()
    assert with_the_traceback - mx.get_active_memory() < 10 * SMALL.state.page_bytes()


def test_preparing_the_step_after_a_prefill_does_not_run_that_prefill_unstaged(monkeypatch):
    net = network(StandIn())
    net.run(decode(0), [0])  # The pool now has four pages.
    monkeypatch.setattr(net.backend.device, "settle", lambda _: pytest.fail("The pool grew."))
    net.run([Span(0, 256, 1, (0, 1, 2, 3))], token_ids(256), decode(256))


def frozen(record):
    """A recording that wrongly keeps its first inputs."""
    first = []
    return lambda inputs, pools: first.append(inputs) or record(first[0], pools)


def holding(record):
    held = []
    return lambda inputs, pools: held.append(list(pools)) or record(inputs, pools)


def failing(record):
    raise RuntimeError("[compile] Cannot compile this.")


@pytest.mark.parametrize("fault", [None, frozen, holding, failing])
def test_replay_is_used_only_where_its_probe_passes(fault, monkeypatch):
    net = network(StandIn())
    if fault:
        monkeypatch.setattr(net.backend.device, "record", fault)
    assert calibration.replay_works(net.backend, Variant(), net.model.forward) == (not fault)


@pytest.mark.parametrize("held", [False, True], ids=["as it is", "with a planted reference"])
@pytest.mark.parametrize("replay", [False, True], ids=["built", "replayed"])
def test_decode_does_not_copy_the_cache(held, replay):
    net, first = network(StandIn(), replay=replay), 64 * 299
    net.run(decode(first), [0])
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    for n in range(first + 1, first + 12):
        stale = list(net.backend.pools.layers(Precision.F16)) if held else None
        net.run(decode(n), [0], decode(n + 1))
        del stale
    one_pool = 300 * SMALL.state.page_bytes() // SMALL.layers
    assert (mx.get_peak_memory() - before > one_pool // 2) == held


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("layers", [1, 6])
def test_pools_keep_every_page_and_stay_within_their_limit_at_every_moment(layers, seed):
    config, memory, rng = replace(SMALL, layers=layers), MlxMemory(), np.random.default_rng(seed)
    limit, live = 24 * config.state.page_bytes(), {}
    pools = KVPools(config.state, memory, limit)

    def first_words(precision, page):
        at = (
            pools.page_numbers(precision, [page])[0]
            * config.state.page_bytes(precision)
            // layers
            // 2
        )
        return [np.asarray(layer)[at : at + 1] for layer in pools.layers(precision)]

    gc.collect()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    with memory.session():
        for page in range(1, 250):
            precision = rng.choice([Precision.F16, *Precision]) if page > 30 else Precision.F16
            while sum(config.state.page_bytes(b) for b in (*live.values(), precision)) > limit:
                gone = int(rng.choice(list(live)))
                pools.free(live.pop(gone), gone)
            live[page] = precision
            for word in first_words(precision, page):
                word[:] = page
            del word
            assert all(np.all(np.array(first_words(b, p)) == p) for p, b in live.items())
    moving_one_page = (1.1 + 2 / layers) * config.state.page_bytes()  # The words, and indexes.
    assert 0.9 * limit < mx.get_peak_memory() - before <= limit + moving_one_page


def test_a_growing_pool_never_passes_kv_memory():
    config = replace(SMALL, layers=4)
    net, limit = network(StandIn(), config), 40 * config.state.page_bytes()
    net.backend.pools.limit = limit
    gc.collect()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    for pages in range(1, 40):
        net.run(decode(64 * pages - 1), [0], decode(64 * pages))
    activations = 2_000_000
    assert limit <= mx.get_peak_memory() - before <= limit + activations < limit * 1.05


def test_the_engine_gives_the_pools_its_limit():
    model = bonsai_mlx.load("demo", backend="mlx", kv_memory=3)
    assert backend_of(model).pools.limit == 3e6


@pytest.mark.parametrize("kv_memory", [None, 500_000])
def test_however_large_the_machine_no_pool_outgrows_a_32_bit_index(monkeypatch, kv_memory):
    monkeypatch.setattr(machine, "memory", lambda: 2**40)
    engine = load_engine("demo", backend="mlx", kv_memory=kv_memory)
    pages = engine.core.pool.capacity // engine.network.config.state.page_bytes()
    words = engine.network.config.state.cache_words(Precision.F16)
    assert pages * words < 2**31 <= (pages + 1) * words


@pytest.mark.parametrize("temperature", [0, 1])
def test_each_decode_step_is_built_before_the_one_ahead_of_it_is_awaited(monkeypatch, temperature):
    checkpoint = random_checkpoint("small", SMALL, QuantType.TERNARY)
    engine = start_engine(checkpoint, LoadSettings(backend="mlx"))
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
    list(engine.stream(engine.generation(ids, Options(max_tokens=5, temperature=temperature))))
    for at in range(63, 66):  # Across a page's edge too.
        assert events.count(("build", at)) == 1
        assert events.index(("build", at)) < events.index(("wait", at - 1))
