"""Batching, prefix reuse, eviction and drafts never change a reply."""

import gc
import os
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest

import bonsai_mlx
from bonsai_mlx import ModelError
from bonsai_mlx.backends.cpu.backend import CpuBackend
from bonsai_mlx.backends.protocol import StepLimits
from bonsai_mlx.engine.cache.manager import PrecisionPolicy
from bonsai_mlx.engine.loading.settings import LoadSettings
from bonsai_mlx.engine.options import Options
from bonsai_mlx.engine.scheduler import predict_next
from bonsai_mlx.engine.speculative.draft_model import ModelDrafter
from bonsai_mlx.engine.speculative.drafter import (
    DRAFT_LENGTHS,
    DraftCost,
    StepCosts,
    StepLoad,
)
from bonsai_mlx.models.loading.opening import open_checkpoint
from tests.engine.loads import Oracle, embed_among_completions, score_answers
from tests.helpers import engine_of, in_memory, load_engine, token_ids
from tests.random_hybrid import random_hybrid

GREEDY = {"temperature": 0, "fingerprint": True}
STORY = "Tell me a story."


@pytest.mark.parametrize("seed", range(9))
@pytest.mark.parametrize("family", ["dense", "hybrid"])
def test_every_reply_equals_its_solo_cold_run_and_no_page_leaks(
    folder, monkeypatch, tmp_path, family, seed
):
    checkpoint = random_hybrid(block=128) if family == "hybrid" else open_checkpoint(folder())
    load = partial(in_memory, checkpoint, backend="cpu", threads=1)
    rng, kv = random.Random(seed), ["f16", "q8", "auto"][seed % 3]
    monkeypatch.setattr(CpuBackend, "step_limits", StepLimits(rng.choice([3, 17, 128])))
    solos = {k: load(kv=k, draft="off", cache_memory=0) for k in ("f16", "q8", "q4")}
    page, slot = (
        checkpoint.config.state.page_bytes() / 1e6,
        checkpoint.config.state.slot_bytes / 1e6,
    )
    memory = {
        "kv_memory": rng.choice([5, 8, 40]) * page + rng.choice([1, 2, 9]) * slot,
        "cache_memory": rng.choice([0, 3, 40]) * (page + slot),
        "prompt_cache": rng.choice([None, tmp_path]),
        "prompt_cache_size": rng.choice([9, 200]) * (page + slot),
    }
    engine = engine_of(load(kv=kv, context=300, **memory))
    core, pool, live, finished = engine.core, engine.core.pool, {}, 0

    def arrive():
        prompt = token_ids(200, rng.randrange(3))[: rng.choice([1, 63, 64, 65, 128, 190])]
        prompt += token_ids(rng.choice([0, 1, 30]), rng.randrange(99))
        options = {"max_tokens": rng.choice([1, 9, 75]), "seed": seed, "fingerprint": True}
        options |= {"temperature": rng.choice([0, 1]), "repetition_penalty": rng.choice([1, 1.3])}
        generation = engine.generation(prompt, Options.parse(options))
        generation.drafter = Oracle(
            prompt + solos["f16"].generate(prompt, **options).token_ids, rng
        )
        live[generation] = prompt, options, rng.choice([1, 1, 0.005])  # Some readers fall behind.
        core.add(generation)

    arrivals = 25
    while arrivals or live:
        if arrivals and rng.random() < (0.15 if live else 1):
            arrivals -= 1
            arrive()
        if live and rng.random() < 0.005:
            core.cancel(leaver := rng.choice(list(live)))
            assert not leaver.pages
            del live[leaver]
        core.step()
        assert pool.held_bytes + pool.cache.size <= pool.capacity
        for generation, (prompt, options, attention) in list(live.items()):
            assert not generation.error
            for _ in range(len(generation.pieces) if rng.random() < attention else 0):
                if reply := generation.pieces.popleft().reply:
                    solo = solos[reply.kv].generate(prompt, **options)
                    assert (reply.token_ids, reply.logits_sha256) == (
                        solo.token_ids,
                        solo.logits_sha256,
                    )
                    assert solo.cached_tokens == 0
                    del live[generation]
                    finished += 1
    assert finished > 10 and pool.held_bytes == 0
    pool.clear()
    assert pool.cache.size == 0 and not any(engine.network.backend._pages.values())
    assert not engine.network.backend._slots


@pytest.mark.parametrize("backend", ["cpu", "mlx", "reference"])
def test_a_prefix_is_reused_to_the_last_common_token(folder, backend):
    model, prompt = bonsai_mlx.load(folder(), backend=backend), token_ids(100)
    first = model.generate(prompt, max_tokens=2, **GREEDY)
    again = model.generate(prompt, max_tokens=2, **GREEDY)
    branch = model.generate([*prompt[:77], prompt[77] ^ 1, 1], max_tokens=1)
    assert [reply.cached_tokens for reply in (first, again, branch)] == [0, 99, 77]
    assert again.token_ids == first.token_ids


def test_the_least_recently_used_prefix_goes_first(folder):
    model = bonsai_mlx.load(folder(), cache_memory=2 * 65536 / 1e6)
    cached = [
        model.generate(token_ids(10, seed), max_tokens=1).cached_tokens
        for seed in (1, 2, 1, 3, 1, 2)
    ]
    assert cached == [0, 0, 9, 0, 9, 0]


def test_a_long_prompt_does_not_stall_a_reply_that_is_under_way(folder):
    engine = load_engine(folder(), backend="cpu", draft="off")
    running, long = (
        engine.generation(token_ids(n, n), Options.parse({"ignore_eos": True})) for n in (5, 900)
    )
    engine.core.add(running)
    engine.core.step()
    engine.core.add(long)
    for _ in range(10):
        engine.core.step()
    assert (len(running.pieces), long.computed) == (11, 320)


def test_generate_many_and_many_threads_give_what_generate_gives(demo):
    prompts = [f"What is {a} + {b}?" for a in range(1, 9) for b in range(1, 6)] + [STORY]
    expected = [demo.generate(prompt, **GREEDY).logits_sha256 for prompt in prompts]
    assert [reply.logits_sha256 for reply in demo.generate_many(prompts, **GREEDY)] == expected
    with ThreadPoolExecutor(8) as threads:
        assert (
            list(threads.map(lambda p: demo.generate(p, **GREEDY).logits_sha256, prompts))
            == expected
        )


def test_mlx_serves_any_thread():
    model = bonsai_mlx.load("demo", backend="mlx")
    with ThreadPoolExecutor(3) as threads:
        texts = list(
            threads.map(
                lambda n: model.generate(f"What is {n} + 1?", temperature=0).text, (1, 2, 3)
            )
        )
    assert texts == ["1 + 1 = 2.", "2 + 1 = 3.", "3 + 1 = 4."]


@pytest.mark.parametrize("draft", ["lookup", "demo"])
@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 0.7, "seed": 3}], ids=str)
def test_drafts_save_steps_and_change_nothing(monkeypatch, draft, sampling):
    monkeypatch.setattr(StepCosts, "best_length", lambda _, a, b, limit: min(limit, 3))
    plain, fast = (bonsai_mlx.load("demo", backend="cpu", draft=how) for how in ("off", draft))
    story = {"role": "assistant", "content": plain.generate(STORY, temperature=0).text}
    messages, steps = (
        [{"role": "user", "content": STORY}, story, {"role": "user", "content": STORY}],
        [],
    )
    start = engine_of(fast).network.start
    monkeypatch.setattr(engine_of(fast).network, "start", lambda *a: steps.append(1) or start(*a))
    expected, found = (
        model.generate(messages, fingerprint=True, **sampling) for model in (plain, fast)
    )
    assert (
        found.logits_sha256 == expected.logits_sha256
        and 0 < len(steps) < found.generated_tokens / 2
    )


def test_the_draft_length_follows_acceptance_and_measured_cost():
    def best(costs, requests, acceptance, seconds_per_token=0):
        drafter = SimpleNamespace(acceptance=acceptance, cost=DraftCost(seconds_per_token))
        return costs.best_length(StepLoad(requests), drafter, 9)

    for requests in (1, 3):
        costs = StepCosts(requests)
        costs.record(0, 1.0)
        assert [best(costs, requests, rate) for rate in (0.1, 0.99)] == [0, 7]
        assert best(costs, requests, 0.99, seconds_per_token=1.0) == 0
        for length in DRAFT_LENGTHS * 30:
            costs.record(length, 1.0 + length / requests)
        assert best(costs, requests, 0.99) == 0


def test_a_draft_model_needs_the_same_vocabulary(folder):
    with pytest.raises(ModelError, match="vocabularies differ"):
        bonsai_mlx.load("demo", draft=folder())


def test_auto_steps_down_only_to_q8_under_pressure_and_back_up_late():
    auto = PrecisionPolicy(LoadSettings.parse("demo", kv="auto").precisions)
    pressures = (0.5, 0.7, 0.5, 1.0, 0.7, 0.5, 0.3, 0.5)
    assert " ".join(auto.choose(p).label for p in pressures) == "f16 q8 q8 q8 q8 q8 f16 f16"


def test_predicting_the_next_step_takes_no_page_and_scheduling_runs_no_draft(folder):
    engine = load_engine(folder(), backend="cpu")
    scheduler, request = engine.core._scheduler, engine.generation(token_ids(64), Options())
    scheduler.requests.append(request)
    plan = scheduler.schedule()
    (predicted,) = predict_next(plan)
    assert (predicted.start, predicted.stop, len(request.pages)) == (64, 65, 1)
    engine.core.step()
    request.drafter = Oracle(None, None)  # It would raise.
    assert [work.drafted for work in scheduler.schedule()] == [0]


def test_an_interrupt_leaves_the_model_usable(demo, monkeypatch):
    expected = demo.generate(STORY, **GREEDY).logits_sha256
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            "bonsai_mlx.engine.sampling.sampler.Sampler.sample", lambda *_: os.kill(os.getpid(), 2)
        )
        demo.generate(STORY)
    assert demo.generate(STORY, **GREEDY).logits_sha256 == expected
    assert engine_of(demo).core.pool.held_bytes == 0


def test_a_model_works_in_a_forked_child():
    model = bonsai_mlx.load("demo", backend="cpu", threads=3)

    def work():  # A long text starts the tokenizer's threads too.
        return model.generate(STORY, **GREEDY).logits_sha256, model.tokenizer.encode(STORY * 999)

    expected = work()
    if (child := os.fork()) == 0:
        try:
            same = work() == expected
            del model
            gc.collect()
            os._exit(0 if same else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="needs Linux's /proc")
def test_a_hundred_models_leave_no_threads_files_or_memory_behind():
    def cycle(times):
        for _ in range(times):
            bonsai_mlx.load("demo", backend="cpu", threads=3).generate("Hi", max_tokens=1)
        gc.collect()
        with open("/proc/self/statm") as file:
            resident = int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd")), resident

    before, after = cycle(5), cycle(100)
    assert after[0] <= before[0] and after[1] <= before[1] and after[2] - before[2] < 30e6


def test_a_stream_of_short_prompts_does_not_starve_a_long_one(folder):
    engine = load_engine(folder(), backend="cpu")
    engine.core.add(long := engine.generation(token_ids(900), Options.parse({"max_tokens": 1})))
    for seed in range(1, 20):
        engine.core.add(engine.generation(token_ids(128, seed), Options.parse({"max_tokens": 1})))
        engine.core.step()
    assert long.done


def test_a_stream_of_completions_does_not_starve_an_older_embedding():
    assert embed_among_completions(60) < 10


@pytest.mark.parametrize("length", [40, 300])
def test_a_hybrid_computes_a_question_once_for_all_its_answers(length):
    question = token_ids(length)
    shared, alone = (
        score_answers(engine_of(in_memory(random_hybrid(), threads=1, **memory)), question, 4)
        for memory in ({}, {"cache_memory": 0})
    )
    assert shared["usage"]["prompt_tokens_details"]["cached_tokens"] == 3 * (length - 1)
    assert shared["choices"] == alone["choices"]


def test_a_draft_model_that_cannot_pay_does_not_read_the_next_prompt(monkeypatch):
    model, proposals = bonsai_mlx.load("demo", draft="demo"), []
    engine_of(model)._draft_cost.record(3600)
    monkeypatch.setattr(ModelDrafter, "propose", lambda *_: proposals.append(1) or [])
    assert model.generate(STORY, temperature=0).generated_tokens > 20 and not proposals
