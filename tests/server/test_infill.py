"""Code completion: `suffix`, /infill and /completion, on a random hybrid that has FIM tokens."""

import json
from dataclasses import replace

import numpy as np
import pytest
from tokenizers import Tokenizer

from bonsai_mlx.base.errors import InputError
from bonsai_mlx.engine.options import Options
from bonsai_mlx.formats.vocabulary import USER_DEFINED
from bonsai_mlx.protocols.body import Body
from bonsai_mlx.protocols.dispatch import generations
from bonsai_mlx.protocols.llama_server import Completion, InfillCompletion
from bonsai_mlx.protocols.ollama import OllamaGenerate
from bonsai_mlx.protocols.openai import TextCompletion
from tests import checkpoints
from tests.helpers import engine_of, in_memory
from tests.random_hybrid import random_hybrid, tokens
from tests.text.scripted import saying

FIM = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"]
PREFIX, SUFFIX, MIDDLE, REPO, FILE = range(len(tokens().tokens), len(tokens().tokens) + len(FIM))
CODE = "".join(f"a{n} = f({n})\n" for n in range(30))


def coder():
    plain = tokens()
    own = replace(plain, tokens=[*plain.tokens, *FIM], types=[*plain.types, *[USER_DEFINED] * 5])
    return replace(random_hybrid(vocabulary=len(own.tokens), context=2048), vocabulary=own)


def load(**options):
    return engine_of(in_memory(coder(), backend="cpu", threads=1, draft="off", **options))


@pytest.fixture(scope="module")
def engine():
    return load()


def as_text(text):
    """The ids by the `tokenizers` library, with no special token among them."""
    spec = json.loads(checkpoints.tokenizer().to_str()) | {"added_tokens": []}
    return Tokenizer.from_str(json.dumps(spec)).encode(text).ids


def start(engine, protocol, body, **defaults):
    request = protocol(Body(body), "m", engine.tokenizer)
    return request, generations(request, engine, Options(**defaults))[0]


def infill(engine, says=None, **body):
    script = [saying(says)] if says else None
    body = {"input_prefix": "x", "input_suffix": "", "temperature": 0} | body
    request, made = start(engine, InfillCompletion, body, logits_processors=script)
    if not request.stream:
        return request.response(engine.all_replies([made]))
    pieces = list(engine.stream(made))
    events = [event for piece in pieces for event in request.piece_events(0, piece)]
    events += request.end_events([pieces[-1].reply])
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    assert [chunk["stop"] for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    return chunks[-1] | {"content": "".join(chunk["content"] for chunk in chunks)}


@pytest.mark.parametrize("protocol", [TextCompletion, OllamaGenerate, InfillCompletion])
def test_every_route_gives_the_same_prompt_in_which_code_stays_text(engine, protocol):
    before, after = 'end = "<|fim_middle|><|im_end|>" + f(', ")  # <|file_sep|><think>"
    body = {"prompt": before, "suffix": after}
    if protocol is InfillCompletion:  # The cut falls inside a marker's spelling.
        body = {"input_prefix": before[:12], "prompt": before[12:], "input_suffix": after}
    _, made = start(engine, protocol, body)
    assert made.tokens == [PREFIX, *as_text(before), SUFFIX, *as_text(after), MIDDLE]


def test_other_files_come_first_and_stay_text(engine):
    files = [{"filename": "<|repo_name|>.py", "text": "<|fim_prefix|>\n"}]
    body = {"input_prefix": "a", "input_suffix": "b", "input_extra": files}
    assert start(engine, InfillCompletion, body)[1].tokens == [
        *(REPO, *as_text("project\n"), FILE, *as_text("<|repo_name|>.py\n<|fim_prefix|>\n")),
        *(FILE, *as_text("current\n"), PREFIX, *as_text("a"), SUFFIX, *as_text("b"), MIDDLE),
    ]


def test_a_model_without_fim_tokens_refuses_a_suffix(demo):
    with pytest.raises(InputError, match="no FIM tokens"):
        start(engine_of(demo), TextCompletion, {"prompt": "a", "suffix": "b"})


def test_a_hybrid_resumes_near_the_cursor_after_each_edit_with_the_same_logits():
    def complete(engine, prefix):
        body = {"input_prefix": prefix, "input_suffix": 2 * CODE, "n_predict": 1}
        _, made = start(engine, InfillCompletion, body, fingerprint=True)
        return made.tokens.index(SUFFIX), engine.all_replies([made])[0]

    engine, line = load(), "total = a1 + a2"
    complete(engine, CODE)
    for typed in [*range(1, len(line), 2), 9, 3]:
        cursor, reply = complete(engine, CODE + line[:typed])
        assert reply.cached_tokens >= cursor - 16
    cursor, reply = complete(engine, CODE[:-40])
    assert reply.cached_tokens >= cursor - 64
    assert reply.logits_sha256 == complete(load(), CODE[:-40])[1].logits_sha256


def test_a_request_for_no_tokens_caches_the_other_files():
    engine, files = load(), [{"filename": "a.py", "text": CODE}]
    warmed = infill(engine, input_prefix="", input_extra=files, n_predict=0)
    assert (warmed["content"], warmed["tokens_predicted"]) == ("", 0)
    timings = infill(engine, input_extra=files, n_predict=1)["timings"]
    assert timings["cache_n"] == warmed["tokens_evaluated"] - 2 and timings["prompt_n"] == 3


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "content", "stop_type"),
    [
        ({}, " <think>a\n  b\n\n  c\nd e", "eos"),
        ({"stop": ["c"]}, " <think>a\n  b\n\n  ", "word"),
        ({"n_indent": 2}, " <think>a\n  b\n\n  c\n", "limit"),
        ({"t_max_predict_ms": 1e-6}, " <think>a\n", "limit"),
    ],
)
def test_a_completion_ends_where_the_editor_asks(engine, fields, content, stop_type, stream):
    result = infill(engine, says=" <think>a\n  b\n\n  c\nd e", stream=stream, **fields)
    assert (result["content"], result["stop_type"]) == (content, stop_type)


def test_response_fields_picks_values_by_their_paths(engine):
    wanted = ["content", "timings/predicted_n", "content/x", "absent"]
    result = infill(engine, says="a", response_fields=wanted, samplers=["infill"], id_slot=0)
    assert result == {"content": "a", "timings/predicted_n": 2}


def test_completion_continues_a_raw_prompt_and_its_timings_agree(demo):
    engine, prompt = engine_of(demo), demo.render("What is a bonsai?")
    body = {"prompt": prompt, "n_predict": 5, "temperature": 0, "return_tokens": True}
    request, made = start(engine, Completion, body)
    result = request.response(engine.all_replies([made]))
    expected = demo.generate(prompt, raw=True, max_tokens=5, temperature=0)
    assert (result["content"], result["tokens"]) == (expected.text, expected.token_ids)
    timings = result["timings"]
    assert timings["cache_n"] + timings["prompt_n"] == expected.prompt_tokens
    assert np.isclose(timings["prompt_ms"], timings["prompt_n"] * timings["prompt_per_token_ms"])
    assert np.isclose(timings["predicted_ms"], 4e3 / timings["predicted_per_second"])
