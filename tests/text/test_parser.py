"""A reply's bytes, read as reasoning, text and tool calls."""

import random

import pytest

from bonsai_mlx import ToolCall
from bonsai_mlx.text.parser import ReplyParser
from bonsai_mlx.text.tools.syntax import JsonSyntax


def parse(pieces, stops=(), whole=False):
    parser = ReplyParser(JsonSyntax(), stops, {"f": {}})
    parts = [*map(parser.feed, pieces), parser.feed(b"", last=True, whole=whole)]
    calls = [call for part in parts for call in part.tool_calls]
    return "".join(p.reasoning for p in parts), "".join(p.text for p in parts), calls, parser.stop


CALL = '<tool_call>\n{"name": "f", "arguments": {"a": "</tool_call>"}}\n</tool_call>'
UNREADABLE_CALLS = [CALL.replace('"</tool_call>"', value) for value in ("NaN", r'"\ud800"')]
PARSED_CALL = ToolCall("f", {"a": "</tool_call>"})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<think>\nEND\n\nb\n</think>\n\nc END d", ("END\n\nb", "c ", [], "END")),
        (f"Sure.\n{CALL}\n{CALL}", ("", "Sure.", [PARSED_CALL] * 2, None)),
        ("a <think>b</think> EN", ("", "a <think>b</think> EN", [], None)),
        ("<tool_call>nonsense</tool_call>!", ("", "<tool_call>nonsense</tool_call>!", [], None)),
        *((call, ("", call, [], None)) for call in UNREADABLE_CALLS),
        (CALL[:30], ("", CALL[:30], [], None)),
        ("<think>cut sh", ("cut sh", "", [], None)),
        ("<thin", ("", "<thin", [], None)),
    ],
)
def test_what_a_reply_parses_to(text, expected):
    assert parse([text.encode()], ["END"]) == expected


def test_however_a_reply_is_cut_it_parses_the_same():
    rng = random.Random(0)
    parts = [
        "<think>",
        "</think>",
        CALL,
        "<tool_call>",
        "</tool_",
        "\n",
        " ",
        "盆",
        "🌳",
        "ab",
        "ba",
        "<",
    ]
    for _ in range(1500):
        data = "".join(rng.choices(parts, k=rng.randrange(12))).encode()
        stops = rng.sample(["aba", "b", "盆🌳", "\n<", "k>a"], rng.randrange(3))
        cuts = sorted(rng.choices(range(len(data) + 1), k=rng.randrange(9)))
        assert parse(
            [data[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)], stops
        ) == parse([data], stops)


UNCLOSED = CALL.removesuffix("\n</tool_call>")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (CALL.replace('"</tool_call>"', '"b\nc"'), ("", "", [ToolCall("f", {"a": "b\nc"})], None)),
        (UNCLOSED, ("", "", [PARSED_CALL], None)),
        (f"<think>\nAsk.\n{CALL}", ("Ask.", "", [PARSED_CALL], None)),
        (f"<think>\nSay {CALL}?\n</think>\n\nNo.", (f"Say {CALL}?", "No.", [], None)),
        (f"<think>\n{CALL} or not", (f"{CALL} or not", "", [], None)),
    ],
)
def test_a_call_that_a_model_wrote_carelessly_is_still_a_call(text, expected):
    assert parse([text.encode()], whole=True) == expected


def test_a_call_that_was_cut_off_by_the_limit_stays_text():
    assert parse([UNCLOSED.encode()]) == ("", UNCLOSED, [], None)


@pytest.mark.parametrize("opening", ["", "<think>\n"])
def test_a_run_of_newlines_is_kept_and_is_not_read_again_and_again(opening):
    parser, run = ReplyParser(JsonSyntax(), (), {"f": {}}), "\n" * 8000
    parts = [parser.feed(f"{opening}a{run}".encode())]
    assert len(parser._held.tail) < 1000
    parts.append(parser.feed(b"b", last=True))
    assert "".join(part.reasoning + part.text for part in parts) == f"a{run}b"
