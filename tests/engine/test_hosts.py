"""What the program around a model may do to it: interrupt it, fork, or give it a small stack."""

import random
import signal
import subprocess
import sys
import threading
import time

import pytest

import bonsai_mlx
from tests.engine.schemas import chain
from tests.helpers import backend_of, engine_of, token_ids

# An interrupt that lands in a finalizer is only reported.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")

OPTIONS = {"max_tokens": 6, "ignore_eos": True, "seed": 0, "fingerprint": True}


def hashes(model, prompts):
    return [reply.logits_sha256 for reply in model.generate_many(prompts, **OPTIONS)]


@pytest.fixture
def alarm():
    """Return a function that runs a job, and says whether Ctrl-C after a delay stopped it."""

    armed = False  # A signal can arrive after its timer was stopped.

    def press(*_):
        if armed:
            raise KeyboardInterrupt

    def interrupted(job, delay):
        nonlocal armed
        try:
            armed = True
            signal.setitimer(signal.ITIMER_REAL, delay)
            job()
        except KeyboardInterrupt:
            return True
        finally:
            armed = False
            signal.setitimer(signal.ITIMER_REAL, 0)
        return False

    before = signal.signal(signal.SIGALRM, press)
    yield interrupted
    signal.signal(signal.SIGALRM, before)


@pytest.mark.parametrize(("backend", "count"), [("cpu", 1000), ("mlx", 60)])
@pytest.mark.slow
def test_after_interrupts_at_random_moments_the_bits_are_the_same_and_no_page_leaked(
    folder, alarm, backend, count
):
    model = bonsai_mlx.load(folder(), backend=backend, threads=1, cache_memory=1)
    rng, pool = random.Random(0), engine_of(model).core.pool
    prompts = [token_ids(130)[: 10 * n] + token_ids(3, n) for n in range(1, 14, 4)]
    expected = hashes(model, prompts)
    jobs = [
        lambda: model.generate(rng.choice(prompts), **OPTIONS),
        lambda: model.generate("Hello", **OPTIONS),
        lambda: hashes(model, prompts),
        lambda: model.logits(prompts[0]),
    ]
    reach = dict.fromkeys(jobs, 0.005)  # Seconds. It settles near each job's length.
    while count:
        job = rng.choice(jobs)
        stopped = alarm(job, rng.uniform(1e-6, reach[job]))
        reach[job] *= 1.05 if stopped else 0.8
        count -= stopped
        if count % 20 == 0:
            assert hashes(model, prompts) == expected
    assert hashes(model, prompts) == expected
    assert not pool.held_bytes and not engine_of(model).core.requests
    pool.clear()
    store = backend_of(model)
    assert not pool.cache.size and not (
        any(store._pages.values()) if backend == "cpu" else store.pools._pools
    )


def test_an_interrupt_leaves_another_thread_s_reply_right_or_says_that_it_ended_it(folder, alarm):
    model, rng = bonsai_mlx.load(folder(), backend="cpu", threads=1), random.Random(0)
    (expected,), outcomes = hashes(model, [[1, 2, 3]]), []

    def other():
        for _ in range(60):
            try:
                outcomes.append(model.generate([1, 2, 3], **OPTIONS).logits_sha256)
            except bonsai_mlx.BonsaiError as error:
                outcomes.append(str(error))
            time.sleep(0.001)  # Or the main thread would seldom be the one that steps.

    (thread := threading.Thread(target=other, daemon=True)).start()
    while thread.is_alive():
        alarm(lambda: model.generate([4, 5], **OPTIONS), rng.uniform(1e-6, 0.005))
    assert len(outcomes) == 60 and set(outcomes) - {"The reply was interrupted."} == {expected}


def output_of(program):
    command = [sys.executable, "-W", "ignore", "-"]
    return subprocess.run(
        command, input=program, capture_output=True, text=True, timeout=120, check=True
    ).stdout


def test_a_thread_with_a_stack_of_128_kb_can_do_everything(demo):
    story = "Tell me a story. " * 9
    printed = output_of(f"""
import threading, bonsai_mlx
def work():
    model = bonsai_mlx.load("demo", backend="cpu")
    print(model.generate({story!r}, **{OPTIONS}).logits_sha256)
    print(model.generate("Hi", schema={chain(400)}, max_tokens=1, temperature=0).finish_reason)
threading.stack_size(128 << 10)
(thread := threading.Thread(target=work)).start()
thread.join()
""")
    assert printed.split() == [*hashes(demo, [story]), "length"]


def test_a_child_forked_in_the_middle_of_a_step_is_told_so():
    printed = output_of("""
import os, threading, bonsai_mlx
model, inside = bonsai_mlx.load("demo", backend="cpu"), threading.Event()
def stall(*_):
    inside.set()
    threading.Event().wait()
model._engine.network.backend.prepare = stall
threading.Thread(target=model.generate, args=["Hi"], daemon=True).start()
inside.wait()
if os.fork():
    os.wait()
else:
    try:
        model.generate("Hi")
    except bonsai_mlx.BonsaiError as error:
        print(error)
    print(bonsai_mlx.load("demo").generate("Hi", max_tokens=1).generated_tokens, flush=True)
    os._exit(0)
""")
    assert "was forked while another thread" in printed and printed.endswith("1\n")
