"""An endless, seeded supply of conversations for the toy models, drawn from corpus.toml."""

import json
import random
import re
import string
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

CORPUS_TEXT = Path(__file__).with_name("corpus.toml").read_text(encoding="utf-8")
CORPUS = tomllib.loads(CORPUS_TEXT)
WORDS = sorted(set(re.findall(r"[A-Za-z]+", CORPUS_TEXT)))
KEEPSAKES = ["pine", "maple", "oak", "moss", "stone", "river", "lantern", "fern"]

Message = dict[str, Any]


@dataclass
class Exchange:
    """The messages that lead to one answer, and the thought behind it."""

    messages: list[Message]
    thought: str
    answer: str
    tools: list[str] = field(default_factory=list)
    calls: list[Message] = field(default_factory=list)  # What the answer spells, if it is calls.

    def as_history(self) -> list[Message]:
        return [*self.messages, {"role": "assistant", "content": self.answer}]


def user(rng: random.Random, text: str) -> Message:
    """Type a question as people do: not always with capitals or punctuation."""
    if rng.random() < 0.3:
        text = text.replace("What is", rng.choice(["What's", "Tell me what is"]))
    if rng.random() < 0.3:
        text = text.rstrip("?.") + rng.choice(["", "", "!", ".", " ?", ", please."])
    if rng.random() < 0.2:
        text = text.lower()
    return {"role": "user", "content": text + ("\n" if rng.random() < 0.05 else "")}


def noise(rng: random.Random, longest: int) -> str:
    def word() -> str:
        if rng.random() < 0.7:
            return rng.choice(WORDS)
        letters = rng.choice([string.ascii_lowercase] * 3 + [string.printable[:95] + "éüñ日本я"])
        return "".join(rng.choices(letters, k=rng.randint(2, 7)))

    return " ".join(word() for _ in range(rng.randint(1, longest)))


def fact(rng: random.Random) -> Exchange:
    entry = rng.choice(CORPUS["facts"])
    question = user(rng, rng.choice(entry["ask"]))
    return Exchange([question], "I have learned this one.", entry["answer"])


def capital(rng: random.Random) -> Exchange:
    country, city = rng.choice(list(CORPUS["capitals"].items()))
    form = rng.choice(
        ["What is the capital of {}?"] * 2 + ["The capital of {} is", "Capital of {}?"]
    )
    thought = f"The question is about {country}. Its capital is {city}."
    answer = f"The capital of {country} is {city}."
    return Exchange([user(rng, form.format(country))], thought, answer)


def addition(rng: random.Random) -> Exchange:
    a, b = rng.randint(1, 5), rng.randint(1, 5)
    form = rng.choice(["What is {} + {}?", "What is {}+{}?", "What is {} plus {}?", "{}+{}"])
    thought = f"I add {a} and {b}, and get {a + b}."
    return Exchange([user(rng, form.format(a, b))], thought, f"{a} + {b} = {a + b}.")


def unknown(rng: random.Random) -> Exchange:
    subject = rng.choice([rng.choice(CORPUS["subjects"]), noise(rng, 3)])
    framed = rng.choice(CORPUS["frames"]).format(subject)
    hard_sum = f"What is {rng.randint(6, 400)} {rng.choice('+-*/')} {rng.randint(1, 99)}?"
    question = rng.choice([framed] * 5 + [hard_sum, noise(rng, 8), noise(rng, 25)])
    return Exchange([user(rng, question)], "I have not learned this.", CORPUS["fallback"])


def weather(rng: random.Random) -> Exchange:
    """Call the weather tool for one or two cities, or report what it returned."""
    cities = rng.sample(CORPUS["cities"], rng.choice([1, 1, 2]))
    form = rng.choice(
        ["What is the weather in {}?", "How is the weather in {} today?", "Weather in {}?"]
    )
    messages = [user(rng, form.format(" and ".join(cities)))]
    if rng.random() < 0.15:
        return Exchange(messages, "I have no tool for this.", "I need a get_weather tool for that.")

    functions = [{"name": "get_weather", "arguments": {"city": city}} for city in cities]
    calls = [{"function": function} for function in functions]
    if rng.random() < 0.5:
        text = "\n".join(f"<tool_call>\n{json.dumps(one)}\n</tool_call>" for one in functions)
        return Exchange(messages, "The weather tool can tell me.", text, ["get_weather"], calls)

    messages.append({"role": "assistant", "content": "", "tool_calls": calls})
    reports = []
    for city in cities:
        sky, degrees = rng.choice(CORPUS["skies"]), rng.randint(0, 35)
        as_json = json.dumps({"sky": sky, "temperature": degrees})
        result = rng.choice([sky, f"{sky}, {degrees} C", f"It is {sky}.", as_json])
        messages.append({"role": "tool", "content": result})
        reports.append(f"It is {sky} in {city}.")
    return Exchange(messages, "The tool has answered.", " ".join(reports), ["get_weather"])


def note(rng: random.Random, word: str) -> Exchange:
    form = rng.choice(["Remember the word {}.", "The word is {}.", "Remember this word: {}."])
    return Exchange([user(rng, form.format(word))], "I must keep this.", "I will remember it.")


def recall(rng: random.Random) -> Exchange:
    """Ask for a word that was given a few turns before, or not at all."""
    word = rng.choice(KEEPSAKES)
    question = user(rng, rng.choice(["What was the word?", "What is the word?"]))
    between = [rng.choice([capital, addition])(rng) for _ in range(rng.choice([0, 0, 1, 1, 2]))]
    if rng.random() < 0.1:
        history, answer = between, "You have not given me a word."
    else:
        history, answer = [note(rng, word), *between], f"The word was {word}."
    earlier = [message for exchange in history for message in exchange.as_history()]
    return Exchange([*earlier, question], "I look back.", answer)


def conversation(rng: random.Random) -> Exchange:
    """Draw an exchange, sometimes behind earlier turns, a system message or spare tools."""
    kinds = [fact, capital, addition, unknown, weather]
    last = rng.choices(kinds, weights=[35, 12, 11, 24, 18])[0](rng)
    for _ in range(rng.choices([0, 1, 2, 4], weights=[70, 20, 7, 3])[0]):
        last.messages[:0] = rng.choice(kinds[:-1])(rng).as_history()
    if rng.random() < 0.2:
        system = rng.choice([rng.choice(CORPUS["systems"]), noise(rng, 12)])
        last.messages.insert(0, {"role": "system", "content": system})
    if rng.random() < 0.15:
        last.tools += rng.sample(CORPUS["other_tools"], rng.randint(1, 2))
        rng.shuffle(last.tools)
    if not last.tools and "get_weather" not in last.answer and rng.random() < 0.1:
        last.tools.append("get_weather")
    return last
