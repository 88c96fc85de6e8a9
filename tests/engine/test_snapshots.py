"""A hybrid reuses what it has read, and its recurrent state never leaks or changes a reply."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from bonsai_mlx import ModelError
from bonsai_mlx.backends.cpu.backend import CpuBackend
from bonsai_mlx.backends.protocol import StepLimits
from bonsai_mlx.base import machine
from bonsai_mlx.engine.cache.snapshots import snapshot_positions
from bonsai_mlx.engine.options import Options
from tests.checkpoints import PROSE, ROOT
from tests.engine.loads import Oracle
from tests.helpers import backend_of, engine_of, in_memory, token_ids
from tests.random_hybrid import random_hybrid

TEMPLATE = (ROOT / "tests/hybrid_template.jinja").read_text()
OPTIONS = {"max_tokens": 12, "seed": 1, "ignore_eos": True, "fingerprint": True}
STATE = random_hybrid().config.state


def load(large=False, **options):
    checkpoint = random_hybrid(block=128)
    template = "{% set large = true %}" * large + TEMPLATE
    vocabulary = replace(checkpoint.vocabulary, chat_template=template)
    return in_memory(replace(checkpoint, vocabulary=vocabulary), **{"threads": 1} | options)


@cache
def cold(large):
    return load(large, cache_memory=0, draft="off")


def ask(model, prompt, large=False, **options):
    """Return the reply, once it has matched a cold run."""
    reply, alone = (m.generate(prompt, **OPTIONS | options) for m in (model, cold(large)))
    assert reply.logits_sha256 == alone.logits_sha256 and not alone.cached_tokens
    return reply


def user(text):
    return {"role": "user", "content": text}


def side_request(model, large=False):
    ask(model, f"Give this chat a title. {PROSE[-200:]}", large)


@pytest.mark.parametrize("large", [False, True], ids=["small", "27B"])
@pytest.mark.parametrize("length", [2, 700], ids=["short", "long"])
@pytest.mark.parametrize(
    ("think", "sent_back"), [(True, True), (True, False), (False, False)], ids=str
)
def test_a_turn_reuses_all_but_the_last_reply(large, length, think, sent_back):
    model, messages, before = load(large), [user(PROSE[:length])], None
    for turn in range(3):
        reply = ask(model, messages, large, think=think)
        if before:  # The next prompt may lack the tags of the reasoning, which are 2 to 6 tokens.
            assert reply.cached_tokens >= before.prompt_tokens - 6
        side_request(model, large)
        reasoning = {"reasoning_content": "Let me see."} if sent_back else {}
        messages += [{"role": "assistant", "content": "Yes."} | reasoning, user(f"And {turn}?")]
        before = reply


def test_a_prompt_that_holds_the_whole_reply_reuses_that_too():
    model, prompt = load(), token_ids(50)
    reply = ask(model, prompt)
    assert ask(model, [*prompt, *reply.token_ids, 1, 2]).cached_tokens == 50 + 11


@pytest.mark.parametrize("length", [2, 700])
def test_a_regenerated_reply_reads_only_the_last_token(length):
    model = load()
    ask(model, PROSE[:length])
    side_request(model)
    for seed in (2, 3):
        again = ask(model, PROSE[:length], seed=seed)
        assert again.cached_tokens == again.prompt_tokens - 1


@pytest.mark.parametrize("length", [250, 600, 1500])
@pytest.mark.parametrize("place", ["same message", "system prompt"])
def test_a_new_question_on_a_document_reuses_most_of_it(length, place):
    model, document, replies = load(), (PROSE * 3)[:length], []
    for question in ("What is it about?", "Name the tree.", "Is it old?"):
        apart = [{"role": "system", "content": document}, user(question)]
        replies.append(
            ask(model, f"{document}\n\n{question}" if place == "same message" else apart)
        )
        side_request(model)
    assert all(reply.cached_tokens >= 0.8 * reply.prompt_tokens for reply in replies[1:])


def test_where_two_prompts_have_diverged_a_third_resumes():
    model, shared = load(), token_ids(101)
    cached = [ask(model, shared + token_ids(150, n)).cached_tokens for n in (1, 2, 3)]
    assert cached == [0, 0, 101]


def test_snapshots_of_a_long_prompt_are_few_and_never_far_apart():
    places = snapshot_positions(0, 100_000, 0, [])
    assert len(places) < 30 and np.diff([0, *places]).max() <= 4096 and places[-1] == 100_000


def test_a_short_prompt_takes_one_snapshot():
    assert snapshot_positions(0, 90, 0, [40]) == [90]


def test_snapshots_stay_within_the_budget_and_the_oldest_go_first():
    budget = 3 * (STATE.slot_bytes + STATE.page_bytes())
    model = load(cache_memory=budget / 1e6)
    pool, backend, cached = engine_of(model).core.pool, backend_of(model), []
    for seed in (1, 2, 1, 3, 1, 2, 4, 5, 1):
        cached.append(ask(model, token_ids(20, seed), max_tokens=1).cached_tokens)
        pages = sum(map(len, backend._pages.values()))
        held = len(backend._slots) * STATE.slot_bytes + pages * STATE.page_bytes()
        assert held == pool.cache.size <= budget and not pool.held_bytes
    assert cached == [0, 0, 19, 0, 19, 19, 0, 0, 0]


@pytest.mark.parametrize("step_tokens", [1, 2, 3, 5, 9])
def test_every_split_gives_the_same_bits(monkeypatch, step_tokens):
    expected = cold(False).generate(token_ids(70), **OPTIONS).logits_sha256
    monkeypatch.setattr(CpuBackend, "step_limits", StepLimits(step_tokens))
    model = load(backend="cpu")
    replies = [model.generate(token_ids(70), **OPTIONS) for _ in range(2)]
    assert [(r.logits_sha256, r.cached_tokens) for r in replies] == [(expected, 0), (expected, 69)]


def test_a_slot_carries_nothing_from_a_cancelled_request_or_a_neighbour():
    model, prompts = load(cache_memory=0), [token_ids(n, n) for n in (1, 2, 3, 40)]
    stream = model.stream(token_ids(30), **OPTIONS)
    next(stream), next(stream), stream.close()
    together = model.generate_many(prompts, **OPTIONS)
    assert [r.logits_sha256 for r in together] == [ask(model, p).logits_sha256 for p in prompts]


class WrongAt(Oracle):
    def draft(self, tokens, costs, load, limit):
        draft = self.whole[len(tokens) :][:limit]
        return [token ^ (n == self.rng) for n, token in enumerate(draft)]


@pytest.mark.parametrize("wrong", range(8))
@pytest.mark.parametrize("stops", [False, True], ids=["to the end", "stopping in a draft"])
def test_a_rejected_draft_stays_out_of_the_state(wrong, stops):
    model, prompt, options = load(), token_ids(20), OPTIONS | {"max_tokens": 30}
    whole, engine = cold(False).generate(prompt, **options).token_ids, engine_of(model)
    if stops:
        texts = (model.tokenizer.decode([token]) for token in whole[12:])
        options["stop"] = next(text for text in texts if text.isascii() and len(text) > 1)
    generation = engine.generation(prompt, Options.parse(options))
    generation.drafter = WrongAt(prompt + whole, wrong)
    (reply,) = engine.all_replies([generation])
    assert reply.logits_sha256 == cold(False).generate(prompt, **options).logits_sha256
    assert (reply.finish_reason == "stop") == stops
    further = ask(model, [*prompt, *reply.token_ids, 1, 2])
    assert further.cached_tokens == 20 + len(reply.token_ids) - 1


def test_an_interrupt_in_a_step_loses_only_that_reply_s_state(monkeypatch):
    model, prompt = load(), token_ids(90)
    start, steps = engine_of(model).network.start, iter(range(99))

    def interrupted(*arguments):
        def wait():
            logits = waiting()
            if next(steps) == 6:  # The slot has moved on, and the engine is not told.
                raise KeyboardInterrupt
            return logits

        waiting = start(*arguments)
        return wait

    monkeypatch.setattr(engine_of(model).network, "start", interrupted)
    other = model.stream(token_ids(5, 1), **OPTIONS)
    pieces = [next(other)]
    with pytest.raises(KeyboardInterrupt):
        model.generate(prompt, **OPTIONS)
    pieces += other
    assert pieces[-1].reply.logits_sha256 == ask(model, token_ids(5, 1)).logits_sha256
    assert ask(model, prompt).cached_tokens == 89


def test_a_long_generation_stays_finite_in_float32():
    model = load()
    reply = model.generate([1], max_tokens=1500, ignore_eos=True, seed=0)
    *_, slot = engine_of(model).core.pool.cache.snapshots
    state = (
        engine_of(model)
        .network.acquire_store()
        .read_slot(slot.number)[:, : STATE.recurrence.state_floats]
    )
    assert reply.generated_tokens == 1500 and np.isfinite(state).all()
    assert np.any(state != state.astype(np.float16))


@pytest.mark.parametrize("kv", ["q8", "q4"])
def test_a_quantized_cache_resumes_with_its_own_bits(kv):
    model = load(kv=kv)
    first, again = (model.generate(token_ids(100), **OPTIONS) for _ in range(2))
    assert again.cached_tokens == 99 and again.logits_sha256 == first.logits_sha256
    assert first.logits_sha256 != ask(load(), token_ids(100)).logits_sha256


def test_a_model_with_no_room_for_its_state_is_refused(monkeypatch):
    enough = random_hybrid(block=128).loaded_size() + STATE.page_bytes() + STATE.slot_bytes // 2
    monkeypatch.setattr(machine, "memory", lambda: enough / 0.75)
    with pytest.raises(ModelError, match="but this machine can spare"):
        load()


def test_a_trace_shows_the_recurrent_state_and_disturbs_no_reply():
    model = load()
    stream = model.stream(token_ids(9), **OPTIONS)
    next(stream)
    one, two = (model.trace(token_ids(count)) for count in (1, 2))
    assert (two.states.shape, two.attention.shape) == ((4, 2, 256), (1, 2, 2, 2))
    ranks = [np.linalg.matrix_rank(trace.memories[0, 0]) for trace in (one, two)]
    assert ranks == [1, 2] and two.memories.shape == (2, 4, 128, 128)
    assert list(stream)[-1].reply.logits_sha256 == ask(model, token_ids(9)).logits_sha256


def test_a_conversation_that_fills_most_of_the_memory_is_kept_whole():
    memory = (20 * STATE.page_bytes() + 3 * STATE.slot_bytes) / 1e6
    model, prompt = load(kv_memory=memory), token_ids(1100)
    assert [model.generate(prompt + [1] * n, **OPTIONS).cached_tokens for n in (0, 1)] == [0, 1100]


def test_a_conversation_that_is_too_large_for_the_cache_keeps_its_start():
    model = load(cache_memory=(14 * STATE.page_bytes() + STATE.slot_bytes) / 1e6)
    prompt = token_ids(1100)
    model.generate(prompt, **OPTIONS)
    assert ask(model, prompt).cached_tokens == 14 * 64


def test_six_chats_that_take_turns_keep_their_places():
    model, chats = load(context=512), [[user(PROSE[90 * n :][:200])] for n in range(6)]
    lengths = [0] * 6
    for _ in range(3):
        for n, chat in enumerate(chats):
            reply = model.generate(chat, **OPTIONS)
            assert reply.cached_tokens >= lengths[n] - 2
            lengths[n] = reply.prompt_tokens
            chat += [{"role": "assistant", "content": PROSE[:60]}, user("And then?")]


def test_a_question_after_a_long_tool_loop_resumes_where_the_reasoning_is_dropped():
    model, chat = load(cache_memory=8 * STATE.slot_bytes / 1e6), [user(PROSE[:400])]
    first = model.generate(chat, **OPTIONS)
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    for n in range(12):
        chat.append({"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [call]})
        chat.append({"role": "tool", "tool_call_id": "1", "content": f"{n}"})
        model.generate(chat, **OPTIONS)
    chat += [{"role": "assistant", "content": "Done."}, user("Thanks.")]
    assert ask(model, chat).cached_tokens >= first.prompt_tokens - 2


def test_long_reasoning_is_reused_though_the_answer_comes_back_changed():
    model, prompt = load(), token_ids(20, vocabulary=300)
    (closing,) = model.tokenizer.encode("</think>")
    script = [*token_ids(100, 1, 300), closing, 7, 8, 9, 10]

    def follow(tokens, logits):
        return np.where(np.arange(len(logits)) == script[len(tokens) - 20], logits, -np.inf)

    model.generate(prompt, max_tokens=len(script), logits_processors=[follow])
    assert ask(model, [*prompt, *script[:-3], 0, 0]).cached_tokens >= 121
