"""Regexes, grammars, logits processors and functions as tools."""

import enum
import json
import re
from typing import Annotated, Literal

import numpy as np
import pydantic
import pytest
from transformers.utils import get_json_schema

import bonsai_mlx
from bonsai_mlx import InputError, ToolCall
from bonsai_mlx.engine.option_checks import MAX_GRAMMAR
from bonsai_mlx.engine.options import Options
from bonsai_mlx.engine.sampling.grammars import MAX_OPTIONAL
from tests.helpers import WEATHER, run
from tests.text.scripted import saying

WILD = {"temperature": 2, "top_k": 0, "max_tokens": 200}


@pytest.fixture(scope="module")
def noise(folder):
    return bonsai_mlx.load(folder(), backend="cpu")


@pytest.mark.parametrize(
    "regex",
    [r"^\d{3}-[a-c]{1,4}$", r"\n{1,2} a?", "[\\s\\S]{3}", 'a/b\n"|盆栽', "<think>a", "(?i)yes|no"],
)
def test_a_reply_matches_its_regex_whole_with_or_without_reasoning(noise, regex):
    opening, closing = noise.tokenizer.encode("<think></think>")
    for seed in range(8):
        think = {"think": seed % 2 == 1, "logit_bias": {opening: 30}, "thinking_budget": 5}
        reply = noise.generate("Hi", regex=regex, seed=seed, **think, **WILD)
        assert reply.finish_reason == "stop" and re.fullmatch(regex, reply.text), reply
        assert (closing in reply.token_ids) == think["think"]


def test_a_compiled_pattern_keeps_its_flags(noise):
    say = [saying("YES")]
    reply = noise.generate("Hi", regex=re.compile("yes", re.IGNORECASE), logits_processors=say)
    assert reply.text == "YES"


SUMS = {
    "lark": '?start: term ("+" term)?\nterm: DIGIT | "(" start ")"  // Nested.\nDIGIT: /[1-9]/\n',
    "gbnf": 'root ::= term ("+" term)?\r\nterm ::= [1-9] | "(" root ")"  # Nested.\r\n',
}


@pytest.mark.parametrize("notation", SUMS)
def test_a_reply_fits_a_recursive_grammar(noise, notation):
    replies = [noise.generate("Hi", grammar=SUMS[notation], seed=n, **WILD) for n in range(20)]
    texts = [reply.text for reply in replies if reply.finish_reason == "stop"]
    assert len(texts) > 15 and any("(" in text for text in texts)
    assert all(re.fullmatch(r"[1-9+()]+", text) and eval(text) > 0 for text in texts)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"regex": "(?=a)b"}, "look-around"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "a\\"}, "backslash"),
        ({"regex": r"[^\s\S]"}, "no text"),
        ({"regex": re.compile("a  # One.\nb", re.VERBOSE)}, "one line"),
        ({"regex": "a" * (MAX_GRAMMAR + 1)}, "100,000 characters"),
        ({"regex": ".*" * (MAX_OPTIONAL + 1)}, "3,000 optional"),
        ({"regex": "a", "schema": {}}, "only to one"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos"),
        ({"grammar": "sums.gbnf"}, "as a Path"),
        ({"grammar": "root ::= other"}, "line 1, column 10, the rule 'other' is not defined"),
        ({"grammar": 'root ::= "a'}, "not valid GBNF"),
        ({"grammar": "start: other"}, "unknown name"),
        ({"grammar": "start: " + "(" * 40_000 + '"a"' + ")" * 40_000}, "deeply nested"),
        ({"logits_processors": print}, "a list of functions"),
        ({"logits_processors": [lambda tokens, logits: None]}, "333 numbers, but gave None"),
        ({"logits_processors": [lambda tokens, logits: logits[1:]]}, r"shape \(332,\)"),
        ({"logits_processors": [lambda tokens, logits: logits * np.nan]}, "NaN"),
        ({"logits_processors": [lambda tokens, logits: logits - np.inf]}, "every token"),
        ({"tools": [lambda: 1]}, "needs a name"),
        ({"tools": [divmod]}, "divmod"),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_what_cannot_work_is_refused_with_its_cause(noise, options, cause):
    with pytest.raises(InputError, match=cause):
        noise.generate("Hi", max_tokens=3, **options)


def test_a_regex_leaves_room_for_a_call_and_can_hold_a_continuation(demo):
    options = {"tools": [WEATHER], "regex": r"\d", "temperature": 0}
    assert demo.generate("Weather in Paris?", **options).tool_calls
    begun = [{"role": "user", "content": "What is 2 + 2?"}, {"role": "assistant", "content": "2 +"}]
    chat = demo.chat(temperature=0)
    assert chat.send(begun, continue_final_message=True, regex=" 2 = four").text == " 2 = four"
    assert chat.messages == [begun[0], {"role": "assistant", "content": "2 + 2 = four"}]


def test_a_line_s_form_beats_the_job_s_and_a_flag_beats_a_variable(tmp_path):
    (tmp_path / "yes.gbnf").write_text('root ::= "yes"', "utf-8-sig")
    lines = [{}, {"regex": "no"}, {"schema": {"const": 1}}, {"grammar": str(tmp_path / "yes.gbnf")}]
    (tmp_path / "in").write_text("\n".join(json.dumps({"prompt": "Hi"} | line) for line in lines))
    flags = ["-m", "demo", "--grammar", "yes.gbnf"]
    run("batch", "in", "out", *flags, cwd=tmp_path, variables={"BONSAI_REGEX": "maybe"})
    records = map(json.loads, (tmp_path / "out").read_text().splitlines())
    assert [record.get("text") for record in records] == ["yes", "no", "1", None]
    assert Options.parse({"grammar": tmp_path / "yes.gbnf"}).grammar == 'root ::= "yes"'


@pytest.mark.parametrize("draft", ["off", "lookup", "itself"])
def test_processors_run_in_order_and_once_for_each_token(folder, draft):
    model = bonsai_mlx.load(folder(), backend="cpu", draft=folder() if draft == "itself" else draft)
    prompt, seen = [1, 2, 3] * 4, []

    def watch(tokens, logits):
        seen.append((tokens.copy(), logits.copy()))
        tokens.clear()
        logits[10:] = -np.inf
        return logits

    def halve(tokens, logits):
        return np.where(np.arange(len(logits)) % 2, logits, -np.inf)

    options = {"temperature": 0, "max_tokens": 30, "logprobs": 0}
    reply = model.generate(prompt, logits_processors=[watch, halve], **options)
    ids = prompt + reply.token_ids
    rows = model.logits(ids)[11:-1]
    assert [tokens for tokens, _ in seen] == [ids[:n] for n in range(12, 42)]
    np.testing.assert_array_equal([logits for _, logits in seen], rows)
    assert reply.token_ids == (rows[:, 1:10:2].argmax(axis=1) * 2 + 1).tolist()


def test_a_processor_s_own_error_reaches_the_caller_and_infinity_forces_a_token(noise):
    with pytest.raises(ZeroDivisionError):
        noise.generate("Hi", logits_processors=[lambda tokens, logits: 1 / 0])
    force = [lambda tokens, logits: np.where(np.arange(len(logits)) == 7, np.inf, logits)]
    assert noise.generate("Hi", logits_processors=force, max_tokens=2).token_ids == [7, 7]


def get_weather(city: str, days: list[int], metric: bool = True) -> str:
    """Look up the weather.

    Args:
        city: Its name.
        days: Which days,
            from today.
        metric: Whether in Celsius.

    Returns:
        A forecast.
    """


def test_a_function_is_described_as_transformers_describes_it():
    (ours,) = Options.parse({"tools": [get_weather]}).tools
    theirs = get_json_schema(get_weather)["function"]
    del theirs["return"]
    theirs["parameters"]["properties"]["metric"]["default"] = True
    assert ours == theirs | {"parameters": theirs["parameters"] | {"additionalProperties": False}}


class Colour(enum.Enum):
    RED = "red"


class Pot(pydantic.BaseModel, extra="forbid"):
    colour: Colour


class Garden:
    def plant(
        self, pot: "Pot", row: Annotated[int, pydantic.Field(ge=1, le=3)], *, how: Literal[1]
    ):
        pass


def test_a_function_can_be_offered_and_forced(demo, noise):
    def get_weather(city: str):
        pass

    calls = demo.generate("Weather in Paris?", tools=[get_weather], temperature=0).tool_calls
    assert calls == [ToolCall("get_weather", {"city": "Paris"})]
    plant = Garden().plant
    (call,) = noise.generate("Hi", tools=[plant], tool_choice=plant, seed=0, **WILD).tool_calls
    assert call.arguments in [{"pot": {"colour": "red"}, "row": n, "how": 1} for n in (1, 2, 3)]
