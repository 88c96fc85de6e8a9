"""Have the real Claude Code and Codex each finish a conversation with our server. Linux only.

    python -m scripts.agents [--claude PATH] [--codex PATH] [--tokenizer FILE] [--template FILE]

A tiny random model does the arithmetic, and its replies are scripted. It is a hybrid if the
template has calls in XML, and has a vision tower if that template shows images, as the default one
does. A tool returns an image, which the tower must read just once, and every later turn must find
the earlier prompt in the cache. The server and the agents run in a network namespace that has only
loopback, with an empty home and none of the caller's variables.
"""

import argparse
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer

from bonsai_mlx.convert.converter import write_gguf
from bonsai_mlx.engine.engine import Engine
from bonsai_mlx.formats import vocabulary
from bonsai_mlx.models.loading.vision import IMAGE_PAD
from bonsai_mlx.models.vision_tower import VisionTower
from bonsai_mlx.protocols.body import Body
from bonsai_mlx.text.tools.syntax import XmlSyntax, syntax_of
from tests import checkpoints, seeing
from tests.checkpoints import ROOT, write_folder
from tests.image_files import noise, saved
from tests.random_hybrid import random_hybrid
from tests.serving import Server, patched
from tests.text.scripted import xml_call

CONTEXT = 131072
OPENING = 8  # The most tokens that open a reply. A template may leave them out of its history.
QUESTIONS = ["What is in image.png?", "Thanks. Is that all?"]
LAST_WORDS = "That is all there is."
PIXELS = noise(320, 224)  # Neither the agents nor the server resize this.
IMAGE_TOKENS = 10 * 7
TOWER = "model-mmproj-F32.gguf"
CODEX_CONFIG = """\
model = "bonsai"
model_provider = "bonsai"
model_context_window = {context}
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false

[model_providers.bonsai]
name = "bonsai-mlx"
base_url = "{url}/v1"
wire_api = "responses"
env_key = "BONSAI_API_KEY"
request_max_retries = 0
stream_max_retries = 0
"""


class Plan(NamedTuple):
    commands: list[list[str]]  # One for each question.
    variables: dict[str, str]
    calls: list[dict[str, Any]]  # What the model does about the first question.


def claude(program: str, url: str, home: Path) -> Plan:
    variables = {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_AUTH_TOKEN": "unused",
        "ANTHROPIC_MODEL": "bonsai",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(CONTEXT),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": "4096",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_TELEMETRY": "1",
        "CLAUDE_CODE_MAX_RETRIES": "0",
    }
    calls = [
        {"name": "ToolSearch", "arguments": {"query": "select:WebFetch", "max_results": 1}},
        {"name": "Read", "arguments": {"file_path": str(home / "work/image.png")}},
        {"name": "Bash", "arguments": {"command": "ls"}},
    ]
    return Plan([[program, "-p"], [program, "--continue", "-p"]], variables, calls)


def codex(program: str, url: str, home: Path) -> Plan:
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(CODEX_CONFIG.format(context=CONTEXT, url=url))
    calls = [
        {"name": "view_image", "arguments": {"path": str(home / "work/image.png")}},
        {"name": "exec_command", "arguments": {"cmd": "ls"}},
    ]
    start = [program, "exec", "--skip-git-repo-check"]
    return Plan([start, [*start, "resume", "--last"]], {"BONSAI_API_KEY": "unused"}, calls)


AGENTS = {"claude": claude, "codex": codex}


def play(folder: Path) -> None:
    """In the server: give the replies that `folder` holds, and keep each request and its counts."""
    make, parse, encode = Engine.generation, Body.parse, VisionTower.encode

    def watched(tower: VisionTower, pixels: Any) -> Any:
        with (folder / "encodings.jsonl").open("a") as file:
            print(json.dumps(np.array_equal(pixels, PIXELS)), file=file)
        return encode(tower, pixels)

    def keep(data: bytes, *rest: Any, **named: Any) -> Body:
        with (folder / "requests.jsonl").open("ab") as file:
            file.write(data + b"\n")
        return parse(data, *rest, **named)

    def scripted(engine: Engine, prompt: Any, options: Any) -> Any:
        made = make(engine, prompt, options)
        replies = json.loads((folder / "replies.json").read_text())
        turn = sum(message["role"] == "assistant" for message in prompt)

        def tokens() -> Iterator[int]:
            if options.tools:  # A request with none is on the side, for a title or the like.
                with (folder / "turns.jsonl").open("a") as file:
                    pads = made.tokens.count(engine.tokenizer.markers.get(IMAGE_PAD, -1))
                    print([made.prompt_length, made.cached, len(options.tools), pads], file=file)
            text = ("</think>" if made._spec.parser.thinking else "") + replies[
                min(turn, len(replies) - 1)
            ]
            yield from reader.encode(text, add_special_tokens=False).ids
            yield min(engine.tokenizer.end_ids)

        chosen = tokens()
        made.sampler.sample = lambda *_: next(chosen)
        return made

    reader = Tokenizer.from_file(str(folder.parent / "model/tokenizer.json"))
    Engine.generation, Body.parse = scripted, staticmethod(keep)
    VisionTower.encode = watched


def spelled(call: dict[str, Any], in_xml: bool) -> str:
    if in_xml:
        return xml_call(call["name"], **call["arguments"])
    return f"<tool_call>\n{json.dumps(call)}\n</tool_call>"


def converse(name: str, program: str, model: Path) -> Iterator[str]:
    """Print the turns' counts, and yield whatever went wrong."""
    home = model.parent / name
    (work := home / "work").mkdir(parents=True)
    (work / "image.png").write_bytes(saved(PIXELS))
    (home / "encodings.jsonl").touch()
    player = patched(f"import scripts.agents as a; a.play(a.Path({str(home)!r}))")
    flags = ["--backend", "cpu", "--context", CONTEXT, "--draft", "off"]
    with Server(*flags, model=model, command=player) as server:
        plan = AGENTS[name](program, server.url, home)
        replies = [spelled(call, in_xml=model.suffix == ".gguf") for call in plan.calls]
        replies += ["It is noise.", LAST_WORDS]
        (home / "replies.json").write_text(json.dumps(replies))
        variables = {"PATH": os.environ["PATH"], "HOME": str(home), **plan.variables}

        def run(*command: str) -> subprocess.CompletedProcess[str]:
            details = {"cwd": work, "env": variables, "input": "", "timeout": 600}
            return subprocess.run(command, capture_output=True, text=True, **details)

        print(f"{name}: {run(program, '--version').stdout.strip()}")
        answers = replies[-2:]
        for command, question, answer in zip(plan.commands, QUESTIONS, answers, strict=True):
            done = run(*command, question)
            if done.returncode or answer not in done.stdout:
                endings = (text[-1000:] for text in (done.stdout, done.stderr, server.log))
                yield "\n".join(["It did not finish:", *endings])
                return
        for line in server.log.splitlines():  # An agent may hide a refusal by asking another way.
            if re.search("status=(?!200|404)", line):
                yield f"A request was refused: {line}"

    turns = [json.loads(line) for line in (home / "turns.jsonl").read_text().splitlines()]
    for prompt, cached, tools, pads in turns:
        print(f"  {prompt:7,} tokens, {cached:7,} cached, {tools} tools, {pads} of images")
    if len(turns) != len(replies):
        yield f"It took {len(turns)} turns, not {len(replies)}."
    if "image/png" not in (home / "requests.jsonl").read_text():
        yield "No image reached the server."
    if (model.parent / TOWER).exists():
        encodings = (home / "encodings.jsonl").read_text().split()
        print(f"  The tower ran {len(encodings)} time(s).")
        if encodings != ["true"]:
            yield "The tower should have run once, on the file's pixels."
        before = 1 + next(n for n, reply in enumerate(replies) if "image.png" in reply)
        if [pads for *_, pads in turns] != [0] * before + [IMAGE_TOKENS] * (len(turns) - before):
            yield "Not every turn after the tool's result held the image."
    for turn, ((earlier, *_), (_, cached, *_)) in enumerate(pairwise(turns), 2):
        if turn == len(turns) and _rewrites_earlier_turns(model):
            earlier = turns[0][0]
        if cached < earlier - OPENING:
            yield f"Turn {turn} reused {cached:,} of the {earlier:,} tokens before it."


def _rewrites_earlier_turns(model: Path) -> bool:
    """Whether a new question removes earlier replies' <think> blocks, as with the small hybrids."""
    template = (model.parent / "model/chat_template.jinja").read_text()
    return model.suffix == ".gguf" and "preserve_thinking" not in template


def write_model(folder: Path, tokenizer: Path | None, template: Path | None) -> Path:
    """A dense model is that folder, and a hybrid is a GGUF file beside it."""
    shape = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    reader = Tokenizer.from_file(str(tokenizer)) if tokenizer else checkpoints.tokenizer()
    source = template.read_text() if template else "{%- set large = true %}" + seeing.TEMPLATE
    reader.add_special_tokens([marker for marker in seeing.MARKERS if marker in source])
    size = shape["vocab_size"] = reader.get_vocab_size()
    write_folder(folder, max_position_embeddings=CONTEXT, rope_scaling=None, **shape)
    reader.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(source)
    tokens = vocabulary.from_json(folder / "tokenizer.json", size)
    if not isinstance(syntax_of(tokens.chat_template), XmlSyntax):
        return folder
    hybrid = random_hybrid(vocabulary=size, context=CONTEXT, heads=1)
    write_gguf(replace(hybrid, vocabulary=tokens), file := folder.with_suffix(".gguf"), "pq2_0")
    if IMAGE_PAD in source:
        seeing.write_tower(folder.parent / TOWER)
    return file


def isolate(folder: str, script: str = "scripts.agents") -> int:
    """Run the script again, with no network, and no view of other processes or our variables."""
    unshare = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
    unshare += ["--map-root-user"] if os.getuid() else []
    again = [sys.executable, "-m", script, *sys.argv[1:], "--inside", folder]
    variables = {"PATH": os.environ["PATH"], "HOME": folder, "PYTHONPATH": str(ROOT)}
    return subprocess.run([*unshare, *again], env=variables).returncode


def start_loopback() -> None:
    """Check that `isolate` has taken the network away, and bring loopback up."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("Clients run only where loopback is the one network interface.")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=AGENTS, action="append")
    parser.add_argument("--claude", default="claude", help="the installed program")
    parser.add_argument("--codex", default="codex", help="the installed program")
    parser.add_argument("--tokenizer", type=Path, help="a tokenizer.json, for realistic counts")
    parser.add_argument("--template", type=Path, help="a chat template, with calls in JSON or XML")
    parser.add_argument("--keep", action="store_true", help="keep the requests, and say where")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()

    programs = {}
    for name in given.only or AGENTS:
        if not (found := shutil.which(getattr(given, name))):
            parser.error(f"{name} is not installed. Give its path with --{name}.")
        programs[name] = os.path.abspath(found)
    if not given.inside:
        if given.keep:
            print(f"The requests will be in {(kept := tempfile.mkdtemp())}.", flush=True)
            return isolate(kept)
        with tempfile.TemporaryDirectory() as folder:
            return isolate(folder)

    start_loopback()
    model = write_model(given.inside / "model", given.tokenizer, given.template)
    os.chdir(given.inside)  # Away from any .env.
    failed = False
    for name, program in programs.items():
        for fault in converse(name, program, model):
            print(f"  FAILED. {fault}")
            failed = True
        sys.stdout.flush()
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
