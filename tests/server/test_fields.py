"""The fields that clients of llama.cpp, vLLM and Ollama send."""

from dataclasses import replace

import pytest

from bonsai_mlx.engine.options import Options
from bonsai_mlx.protocols.body import Body
from bonsai_mlx.protocols.dispatch import generations
from bonsai_mlx.protocols.openai import ChatCompletion
from bonsai_mlx.text.chat_template import ChatTemplate
from tests import checkpoints
from tests.helpers import load_engine
from tests.serving import Server

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
HI = {"role": "user", "content": "Hi"}
BODIES = {
    CHAT: {"messages": [HI]},
    TEXT: {"prompt": "Hi"},
    RESPONSES: {"input": "Hi"},
    MESSAGES: {"messages": [HI]},
}
each_protocol = pytest.mark.parametrize("path", BODIES)


@pytest.fixture(scope="module")
def server(folder):
    flags = ("--backend", "cpu", "--threads", 1, "--context", 128, "--ignore-eos", "-n", 12)
    with Server(*flags, "--temp", 1, "--seed", 7, model=folder()) as running:
        yield running


def answer(server, path, **fields):
    status, body, _ = server.ask(path, BODIES[path] | fields)
    assert status == 200, body
    return body


def text(server, path, **fields):
    match answer(server, path, **fields):
        case (
            {"choices": [{"message": {"content": found}} | {"text": found}]}
            | {"output": [{"content": [{"text": found}]}]}
            | {"content": [{"text": found}]}
        ):
            return found
    raise AssertionError("The answer has no text.")


@each_protocol
def test_a_seed_of_minus_one_is_random_even_if_the_server_has_a_seed(server, path):
    assert text(server, path) == text(server, path)
    assert len({text(server, path, seed=-1, top_k=0, top_p=1) for _ in range(3)}) == 3


@each_protocol
def test_a_top_k_of_minus_one_is_off(server, path):
    off, zero, whole, default = (text(server, path, top_k=k) for k in (-1, 0, 20.0, 20))
    assert off == zero != whole == default


def test_a_limit_of_minus_one_is_the_context(server):
    for path, name in ((CHAT, "max_tokens"), (TEXT, "n_predict"), (RESPONSES, "max_output_tokens")):
        assert answer(server, path, **{name: -1})["usage"]["total_tokens"] == 128
    assert answer(server, MESSAGES, max_tokens=-1)["stop_reason"] == "model_context_window_exceeded"
    assert answer(server, CHAT, n_predict=3)["usage"]["completion_tokens"] == 3
    assert server.ask(CHAT, BODIES[CHAT] | {"max_tokens": -3})[0] == 400


@each_protocol
def test_a_sampler_that_we_lack_is_taken_only_when_it_is_off(server, path):
    off = {"typical_p": 1.0, "mirostat": 0, "mirostat_tau": 5, "dry_multiplier": 0, "tfs_z": 1}
    assert text(server, path, **off) == text(server, path)
    status, body, _ = server.ask(path, BODIES[path] | {"typical_p": 0.5})
    assert status == 400 and "typical_p is not supported, except as 1" in body["error"]["message"]


def test_hints_change_nothing(server):
    assert text(server, CHAT, keep_alive="5m", verbosity="low") == text(server, CHAT)
    hints = {"text": {"verbosity": "low"}, "truncation": "auto"}
    assert text(server, RESPONSES, **hints) == text(server, RESPONSES)


def test_repeat_last_n_sets_how_far_back_the_penalty_looks(server):
    plain, penalized = text(server, CHAT), {"repeat_penalty": 100}
    assert text(server, CHAT, repeat_last_n=0, **penalized) == plain
    assert text(server, CHAT, repeat_last_n=-1, **penalized) != plain


def test_think_is_a_switch_or_an_effort(server):
    def length(**fields):
        return answer(server, CHAT, **fields)["usage"]["prompt_tokens"]

    on, off = length(reasoning_effort="high"), length(reasoning_effort="none")
    assert length(think=True) == length(think="low") == on != off == length(think=False)


def test_json_mode_takes_stop_strings(server):
    fields = {"response_format": {"type": "json_object"}, "ignore_eos": False, "stop": "{"}
    assert answer(server, CHAT, **fields)["choices"][0]["finish_reason"] == "stop"


def test_a_template_gets_its_own_variables(folder):
    engine = load_engine(folder(), backend="cpu")
    engine.tokenizer.vocabulary = replace(
        engine.tokenizer.vocabulary, chat_template="Be {{ mood }}."
    )
    engine.prompts.template = ChatTemplate(engine.tokenizer)
    body = Body({"messages": [HI], "chat_template_kwargs": {"mood": "calm"}})
    (made,) = generations(ChatCompletion(body, "m", engine.tokenizer), engine, Options())
    assert checkpoints.tokenizer().decode(made.tokens) == "Be calm."


def test_a_final_message_is_continued_when_that_is_asked(server):
    messages = [HI, {"role": "assistant", "content": "The capital of France is"}]
    raw = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nThe capital of France is"
    expected = text(server, TEXT, prompt=raw)
    asked = {"continue_final_message": True, "add_generation_prompt": False}
    assert text(server, MESSAGES, messages=messages) == expected
    assert text(server, CHAT, messages=messages, **asked) == expected
    assert text(server, CHAT, messages=messages) != expected


def test_a_batch_of_prompts_is_answered_in_order_up_to_the_limit(server):
    prompts = [f"Number {n}" for n in range(20)]
    together = [choice["text"] for choice in answer(server, TEXT, prompt=prompts)["choices"]]
    assert together == [text(server, TEXT, prompt=prompt) for prompt in prompts]
    assert len(answer(server, TEXT, prompt=["a"] * 256, max_tokens=1)["choices"]) == 256
    assert server.ask(TEXT, {"prompt": ["a"] * 257})[0] == 400


def test_tokens_come_with_their_pieces(server):
    tokens = server.ask("/tokenize", {"content": "Hi 盆", "with_pieces": True})[1]["tokens"]
    assert [token["id"] for token in tokens] == checkpoints.tokenizer().encode("Hi 盆").ids
    pieces = [token["piece"] for token in tokens]
    assert (
        b"".join(p.encode() if isinstance(p, str) else bytes(p) for p in pieces) == "Hi 盆".encode()
    )


def test_an_unknown_field_inside_another_is_logged_once(server):
    for _ in range(2):
        answer(server, RESPONSES, reasoning={"efort": "none", "summary": "auto"})
    assert server.log.count("Ignoring") == server.log.count("'reasoning.efort'") == 1


def test_a_lenient_server_lets_unknown_fields_pass_but_not_a_change_of_meaning():
    with Server("--ignore-unknown-fields", "-n", 1) as lenient:
        for path in BODIES:
            answer(lenient, path, typical_p=0.5, mirostat=0, colour="red")
        assert lenient.ask(RESPONSES, {"input": "Hi", "background": True})[0] == 400
        named = [lenient.log.count(name) for name in ("'typical_p'", "'colour'", "'mirostat'")]
        assert named == [1, 1, 0]
        answer(lenient, CHAT, **{f"field{n}": 1 for n in range(1000)})
        assert lenient.log.count("Ignoring") == 100
