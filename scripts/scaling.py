"""Measures how costs grow: ten times the input should cost at most about ten times as much.

    python -m scripts.scaling

Each figure is the least CPU time of several runs, which alternate between the sizes. The models are
tiny and random, so that the engine's own work shows. It exits with 1 if a cost grows too fast.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np

from bonsai_mlx.engine.cache.disk_files import CacheFiles, Label
from bonsai_mlx.engine.options import Options
from bonsai_mlx.text.parser import ReplyParser
from bonsai_mlx.text.tools.syntax import JsonSyntax, ToolSyntax, XmlSyntax
from tests.engine.loads import embed_among_completions, score_answers
from tests.helpers import engine_of, in_memory, token_ids
from tests.random_hybrid import random_hybrid
from tests.text.scripted import xml_call

RUNS, MOST_GROWTH = 5, 15

Job = Callable[[], object]
hybrid = partial(in_memory, random_hybrid(), backend="cpu", threads=1)


def request_with_cache_entries(entries: int, folder: Path) -> Job:
    """The entries are as hard as can be: each is another prompt's first page."""
    hybrid(prompt_cache=folder).generate(token_ids(20), max_tokens=1)
    (first,), files = folder.glob("*.page"), CacheFiles(folder, sys.maxsize)
    for n in range(entries):
        name, label = f"{first.name[:32]}-{n:032x}.page", Label(token_ids(20, n))
        files.write(name, time.time_ns(), label, [np.zeros(1)])
    model, seeds = hybrid(prompt_cache=folder), count(entries)
    return lambda: model.generate(token_ids(20, next(seeds)), max_tokens=1)


def embedding_among_completions(completions: int, folder: Path) -> Job:
    return lambda: embed_among_completions(completions)


def answers_to_a_question(answers: int, folder: Path) -> Job:
    engine, seeds = engine_of(hybrid()), count()
    return lambda: score_answers(engine, token_ids(400, next(seeds)), answers)


def chained_rules(last: str, rules: int, folder: Path) -> Job:
    chain = "".join(f'r{n} ::= "a" r{n + 1}\n' for n in range(rules))
    options = Options.parse({"grammar": f"root ::= r0\n{chain}r{rules} ::= {last}"})
    return partial(engine_of(hybrid()).generation, [1], options)


def long_argument(syntax: ToolSyntax, call: str, line: str, size: int, folder: Path) -> Job:
    data = call.replace("VALUE", line * (size // len(line))).encode()

    def read() -> None:
        parser = ReplyParser(syntax, (), {"f": {}})
        assert any(parser.feed(data[at : at + 4]).tool_calls for at in range(0, len(data), 4))

    return read


XML = partial(long_argument, XmlSyntax(), xml_call(x="VALUE"))
JSON = partial(
    long_argument, JsonSyntax(), '<tool_call>{"name": "f", "arguments": {"x": "VALUE"}}</tool_call>'
)
CASES: dict[str, tuple[Callable[[int, Path], Job], int]] = {
    "A request, by entries in the prompt cache": (request_with_cache_entries, 2000),
    "A long embedding, by completions that follow it": (embedding_among_completions, 20),
    "Scoring on a hybrid, by answers to one question": (answers_to_a_question, 1),
    "Compiling GBNF, by chained rules": (partial(chained_rules, '"b"'), 400),
    "The same, with recursion": (partial(chained_rules, '"b" | root'), 400),
    "Reading an XML argument, by bytes": (partial(XML, "Some text.\n"), 100_000),
    "The same, full of tags": (partial(XML, "</parameter>x</tool_call><parameter=y>\n"), 100_000),
    "Reading a JSON argument full of tags": (partial(JSON, "a </tool_call>"), 100_000),
}


def seconds(job: Job) -> float:
    started = time.process_time()
    job()
    return time.process_time() - started


def main() -> int:
    print("| Cost | Size | ms | At ten times the size | Growth |\n|-|-|-|-|-|")
    growths = []
    for name, (prepare, size) in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            jobs = [prepare(n, Path(folder, str(n))) for n in (size, 10 * size)]
            small, large = np.min([list(map(seconds, jobs)) for _ in range(RUNS)], axis=0)
        growths.append(large / small)
        print(f"| {name} | {size:,} | {1e3 * small:.1f} | {1e3 * large:.1f} | {growths[-1]:.1f} |")
    return int(max(growths) > MOST_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
