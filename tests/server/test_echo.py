"""/v1/completions with the prompt's log-probabilities."""

import numpy as np
import pytest

from tests.helpers import token_ids
from tests.serving import Server

TEXT = "/v1/completions"
ASKED = "<|im_start|>user\nWhat is 2 + 3?<|im_end|>\n<|im_start|>assistant\n"
ECHO = {"echo": True, "logprobs": 2, "temperature": 0}


@pytest.fixture(scope="module")
def server():
    with Server("--backend", "cpu") as running:
        yield running


def choices(server, **fields):
    status, answer, _ = server.ask(TEXT, fields)
    assert status == 200, answer
    return answer["choices"]


def expected(demo, ids):
    """Each token's log-probability but the first's, and the best that there was in its place."""
    logits = demo.logits(ids[:-1]).astype(np.float64)
    table = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    return table[range(len(table)), ids[1:]], table.max(axis=1)


@pytest.mark.parametrize("length", [1, 2, 129, 300])
def test_the_prompt_s_log_probabilities_are_those_of_its_logits(server, demo, length):
    ids = token_ids(length, vocabulary=700)
    for _ in range(2):  # The second time, the prompt is in the cache.
        (choice,) = choices(server, prompt=ids, max_tokens=0, **ECHO)
        found = choice["logprobs"]
        assert (choice["text"], choice["finish_reason"]) == (demo.tokenizer.decode(ids), "length")
        assert (found["token_logprobs"][0], found["top_logprobs"][0]) == (None, None)
        scores, best = expected(demo, ids)
        np.testing.assert_allclose(found["token_logprobs"][1:], scores, atol=1e-9)
        tops = [max(top.values()) for top in found["top_logprobs"][1:]]
        np.testing.assert_allclose(tops, best, atol=1e-9)


def test_what_lm_eval_sends_gets_one_entry_past_the_prompt_even_for_the_end_token(server, demo):
    """The harness drops the last entry unseen, so without it an answer would lose a token."""
    whole = demo.tokenizer.encode(demo.render("What is 2 + 3?") + "2 + 3 = 5.")
    prompts = [whole, whole[:-2]]
    sent = {"model": "m", "temperature": 0, "max_tokens": 1, "logprobs": 1, "seed": 1234}
    ended, cut = choices(server, prompt=prompts, echo=True, **sent)
    assert (ended["finish_reason"], cut["finish_reason"]) == ("stop", "length")
    for choice, ids in zip((ended, cut), prompts, strict=True):
        scores = choice["logprobs"]["token_logprobs"][1:-1]
        np.testing.assert_allclose(scores, expected(demo, ids)[0], atol=1e-9)


def test_a_batch_computes_a_shared_question_once(server, demo):
    first, second = (token_ids(400, seed, vocabulary=700) for seed in (1, 2))
    prompts = [[*question, n] for n in range(4) for question in (first, second)]
    prompts += [first[:50], prompts[0], [*first[:9], 1, 2], first[:1]]
    answer = server.ask(TEXT, {"prompt": prompts, "max_tokens": 0, **ECHO})[1]
    assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] > 6 * 350
    for choice, ids in zip(answer["choices"], prompts, strict=True):
        scores = choice["logprobs"]["token_logprobs"][1:]
        np.testing.assert_allclose(scores, expected(demo, ids)[0], atol=1e-9)


def test_offsets_count_characters_even_where_a_token_is_part_of_one(server):
    prompt = "盆栽 is 🌳 a tree"
    (choice,) = choices(server, prompt=prompt, max_tokens=5, ignore_eos=True, **ECHO)
    found = choice["logprobs"]
    assert choice["text"].startswith(prompt) and "\ufffd" in found["tokens"]
    for token, offset in zip(found["tokens"], found["text_offset"], strict=True):
        assert "\ufffd" in token or "<|" in token or choice["text"].startswith(token, offset)


@pytest.mark.parametrize("max_tokens", [0, 4])
@pytest.mark.parametrize("more", [{}, {"echo": False}, {"logprobs": None}], ids=str)
def test_a_stream_adds_up_to_the_whole(server, max_tokens, more):
    body = {"prompt": [ASKED, "Hi"], "n": 2, "max_tokens": max_tokens, "ignore_eos": True}
    body |= ECHO | more
    answer = server.ask(TEXT, body)[1]
    *chunks, last = server.events(TEXT, body | {"stream_options": {"include_usage": True}})
    assert answer["usage"]["completion_tokens"] == last["usage"]["completion_tokens"]
    assert answer["usage"]["completion_tokens"] == 4 * max_tokens
    for whole, prompt in zip(answer["choices"], [ASKED, ASKED, "Hi", "Hi"], strict=True):
        parts = [c for chunk in chunks for c in chunk["choices"] if c["index"] == whole["index"]]
        assert "".join(part["text"] for part in parts) == whole["text"]
        assert whole["text"].startswith(prompt) == body["echo"]
        for key, column in (whole["logprobs"] or {}).items():
            assert [value for part in parts for value in part["logprobs"][key]] == column


def test_echo_changes_nothing_of_the_reply(server):
    (plain,), (echoed,) = (
        choices(server, prompt=ASKED, seed=1, logprobs=0, echo=echo) for echo in (False, True)
    )
    assert echoed["text"] == ASKED + plain["text"]
    own = plain["logprobs"]["token_logprobs"]
    assert echoed["logprobs"]["token_logprobs"][-len(own) - 1 : -1] == own


def test_too_many_log_probabilities_are_refused_before_any_work(server):
    body = {"prompt": [[1] * 4000] * 24, "echo": True, "logprobs": 20}
    status, answer, _ = server.ask(TEXT, body)
    assert status == 400 and "2,016,000" in answer["error"]["message"]
