"""GBNF means what it does in llama.cpp: a grammar of characters, with no lexer."""

import itertools
import random

import pytest

import bonsai_mlx
from bonsai_mlx import InputError
from bonsai_mlx.engine.options import Options
from tests.helpers import engine_of
from tests.text.scripted import saying

LINES = """root ::= (item "\\n")+
item ::= number | "(" item ")"
number ::= [0-9]+ gap
gap ::= [ \\n]*"""


@pytest.fixture(scope="module")
def noise(folder):
    return bonsai_mlx.load(folder(), backend="cpu", threads=1)


@pytest.mark.parametrize(
    ("grammar", "text"),
    [
        ('root ::= word "s"\nword ::= [a-z]+', "trees"),
        ('root ::= "<a>" any "</a>"\nany ::= .*', "<a>b\nc</a>"),
        ('root ::= start A a\nstart ::= "1"\nA ::= "2"\na ::= "3"', "123"),
        (r'root ::= "\u00e9\x41\u0022\[#." [\u4e00-\u9fff]{1, 2} [\]&&\-]+', 'éA"[#.盆栽]&-'),
        (r"root ::= [a-] [^\x00-\U0001F332] [+--]", "-🌳,"),
        (LINES, "12\n(3 )\n"),
        (LINES.replace("\n", "\r"), "1\n"),
        ('# A note.\rroot ::= a # More.\r\ra ::= "1"\ra ::= "2"\r', "2"),
        ('root ::= "x" ([0-9]+)?', "x12"),
        ('root ::= "ab"+? "c"{0} "d"{2}{2} ("e" |\n "f")', "ababddddf"),
        ('root ::= gap "a"\ngap ::= | " "', "a"),
        ("root ::= " + "(" * 500 + '"a"' + ")" * 500, "a"),
    ],
    ids=lambda text: text[:30],
)
def test_a_reply_can_be_any_text_of_the_grammar(noise, grammar, text):
    reply = noise.generate("Hi", grammar=grammar, logits_processors=[saying(text)], max_tokens=30)
    assert (reply.text, reply.finish_reason) == (text, "stop")


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ('root ::= a\r\na ::= ("b"', "line 2, column 7, this \\( is never closed"),
        ('root ::= "a")', "column 13, this \\) closes no group"),
        ("root ::= * [a]", "column 10, \\* follows nothing"),
        (r"root ::= [\d]", r"column 10, \\d is not an escape"),
        ('root ::= "a"{3,2}', "column 13, counts must rise"),
        ("root ::= <think>", "column 10, references to tokens"),
        ('"a"\nroot ::= "a"', "line 1, column 1, a rule must begin"),
        ('root ::= "a" root', "allows no text"),
    ],
)
def test_an_error_points_into_the_user_s_grammar(noise, grammar, cause):
    with pytest.raises(InputError, match=cause):
        noise.generate("Hi", grammar=grammar)


def constraint(model, grammar):
    return engine_of(model).prompts.build("Hi", Options.parse({"grammar": grammar}))[1].constraint


@pytest.mark.slow
def test_a_rule_may_call_itself_for_each_of_thousands_of_characters(noise):
    held, (letter,) = constraint(noise, 'root ::= [a-z] root | "."'), noise.tokenizer.encode("a")
    for _ in range(3000):
        held.advance(letter)
    assert held.allowed(thinking=False, may_think=False)[letter]


def test_trying_only_the_best_tokens_gives_the_reply_that_the_whole_mask_does(noise):
    options = {"grammar": 'root ::= [^ae()]* ("(" root ")" | "end")', "max_tokens": 40}
    for seed in range(8):
        options |= {"seed": seed, "temperature": seed % 3, "presence_penalty": 1}
        masked = noise.generate("Hi", logits_processors=[lambda _, logits: logits], **options)
        assert noise.generate("Hi", **options).token_ids == masked.token_ids


NAMES, LONGEST = ["root", "x", "y"], 5
SETS = {"[ab]": "ab", "[b-c]": "bc", '"a"': "a", '"b"': "b", '"c"': "c"}
COUNTS = {"*": (0, 99), "+": (1, 99), "?": (0, 1), "{2}": (2, 2), "{1,2}": (1, 2), "{2,}": (2, 99)}


def random_expression(rng, depth=0):
    match rng.randrange(3 if depth == 3 else 7):
        case 0 | 1:
            return rng.choice([*SETS, '"ab"', '"aa"', '""'])
        case 2:
            return rng.choice(NAMES)
        case 3:
            return rng.choice(list(COUNTS)), random_expression(rng, depth + 1)
    return rng.choice("  |"), random_expression(rng, depth + 1), random_expression(rng, depth + 1)


def spelled(expression):
    match expression:
        case (count, inner):
            return f"{spelled(inner)}{count}"
        case (joint, first, second):
            return f"({spelled(first)}{joint}{spelled(second)})"
    return expression


def beginnings(expression, known):
    """The texts that an expression allows, each cut after one more letter than is ever tried."""

    def joined(first, second):
        cut = [{text[:room] for text in second} for room in range(LONGEST + 2)]
        return {a + b for a in first for b in cut[LONGEST + 1 - len(a)]}

    match expression:
        case (" ", first, second):
            return joined(beginnings(first, known), beginnings(second, known))
        case ("|", first, second):
            return beginnings(first, known) | beginnings(second, known)
        case (count, inner):
            (least, most), once, texts, found = COUNTS[count], beginnings(inner, known), {""}, set()
            for times in range(min(most, LONGEST + 1) + 1):
                found |= texts if times >= least else set()
                texts = joined(texts, once)
            return found
    if expression in known:
        return known[expression]
    return set(SETS.get(expression, [expression.strip('"')]))


def language(rules):
    known = {name: set() for name in rules}
    while (more := {name: beginnings(rules[name], known) for name in rules}) != known:
        known = more
    return known["root"]


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 5))]
)
def test_the_mask_allows_exactly_the_texts_of_a_random_grammar_and_their_prefixes(noise, seed):
    rng, end = random.Random(seed), noise.tokenizer.end_ids[0]
    for _ in range(30):
        rules = {name: random_expression(rng) for name in NAMES}
        grammar = "\n".join(f"{name} ::= {spelled(rule)}" for name, rule in rules.items())
        if not (texts := language(rules)):
            with pytest.raises(InputError, match="allows no text"):
                constraint(noise, grammar)
            continue
        prefixes = {text[:size] for text in texts for size in range(LONGEST + 1)}
        start, reached, ended = constraint(noise, grammar)._matcher, set(), set()
        waiting = [("", start)]
        while waiting:
            text, matcher = waiting.pop()
            reached.add(text)
            mask = matcher.compute_logit_bias()
            ended |= {text} if mask[end] else set()
            assert any(mask), (grammar, text)
            for token in itertools.compress(itertools.count(), mask):
                more = noise.tokenizer.decode([token])
                if token not in noise.tokenizer.end_ids and len(text + more) <= LONGEST:
                    following = matcher.deep_copy()
                    assert following.consume_token(token)
                    waiting.append((text + more, following))
        assert ended == {text for text in texts if len(text) <= LONGEST}, grammar
        assert reached <= prefixes, grammar
