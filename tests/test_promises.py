"""What every later release must keep. Add to tests/stored; never change what is there."""

import dataclasses
import hashlib
import inspect
import json
import shutil

import numpy as np
import pytest

import bonsai_mlx
import bonsai_mlx.convert
import bonsai_mlx.image
from bonsai_mlx.api.settings import LoadOptions
from bonsai_mlx.cli.main import cli
from bonsai_mlx.engine.options import GenerateOptions, Options
from bonsai_mlx.server.app import create_app
from bonsai_mlx.server.worker import Worker
from tests.checkpoints import ROOT, tokenizer
from tests.helpers import run

STORED = ROOT / "tests/stored"


def surface():
    lines = {f"load({name}=)" for name in LoadOptions.__annotations__}
    lines |= {f"generate({name}=)" for name in GenerateOptions.__annotations__}
    for module in (bonsai_mlx, bonsai_mlx.convert, bonsai_mlx.image):
        for name in module.__all__:
            lines |= _described(f"{module.__name__}.{name}", getattr(module, name))
    model = bonsai_mlx.load("demo")
    for made in (model, model.chat(), model.weight("token_embd")):
        lines |= {f"bonsai_mlx.{type(made).__name__}.{key}" for key in vars(made) if key[0] != "_"}
    for name, command in cli.commands.items():
        for option in command.params:
            flags = [
                flag for flag in (*option.opts, *option.secondary_opts) if flag.startswith("-")
            ]
            lines |= {f"bonsai-mlx {name} {flag}" for flag in flags}
            lines |= {option.envvar} - {None}
    routes = create_app(Worker(1), None).routes
    return lines | {f"{method} {route.path}" for route in routes for method in route.methods}


def _described(name, value):
    if inspect.isfunction(value):
        return {f"{name}({', '.join(inspect.signature(value).parameters)})"}
    members = {key: item for key, item in getattr(value, "__dict__", {}).items() if key[0] != "_"}
    if dataclasses.is_dataclass(value):
        members |= dict.fromkeys(value.__dataclass_fields__)
    return {name}.union(*(_described(f"{name}.{key}", item) for key, item in members.items()))


def test_the_public_names_flags_and_routes_are_the_pinned_ones():
    assert surface() == set((STORED / "surface.txt").read_text().splitlines())


def json_keys(arguments, folder):
    def keys(value, path):
        if isinstance(value, list):
            return {key for item in value for key in keys(item, path)}
        if not isinstance(value, dict) or path in ("layouts.", "logits_sha256.", "rounded."):
            return set()  # Those are keyed by data.
        return {
            k for key, item in value.items() for k in (path + key, *keys(item, f"{path}{key}."))
        }

    (folder / "text.txt").write_text("A bonsai is a small tree.")
    return keys(json.loads(run(*arguments.split(), "--json", cwd=folder).stdout), "")


@pytest.mark.parametrize(
    ("arguments", "pinned"), json.loads((STORED / "json-keys.json").read_text()).items()
)
def test_a_command_s_json_keeps_its_keys(arguments, pinned, tmp_path):
    assert json_keys(arguments, tmp_path) >= set(pinned.split())


@pytest.mark.parametrize(
    ("name", "digest"), json.loads((STORED / "logits.json").read_text()).items()
)
def test_a_gguf_that_an_earlier_release_wrote_gives_the_same_logits(name, digest):
    model = bonsai_mlx.load(STORED / name, backend="cpu")
    ids, rows = model._engine.generation("Hi", Options.parse({})).tokens, []
    for _ in range(3):  # The digest is of a greedy reply that could take any row, even a spare one.
        rows.append(model.logits(ids)[-1])
        ids.append(int(rows[-1].argmax()))
    assert hashlib.sha256(np.array(rows, "<f4").tobytes()).hexdigest() == digest

    reply = model.generate("Hi", max_tokens=3, temperature=0, fingerprint=True)
    took_a_spare_row = max(ids[:-1]) >= tokenizer().get_vocab_size()
    assert (reply.logits_sha256 != digest) == took_a_spare_row


def test_a_saved_chat_opens_whole(demo):
    chat = demo.chat(temperature=0)
    chat.load(STORED / "chat.json")
    assert chat.messages == json.loads((STORED / "chat.json").read_text())
    assert chat.send("What is 2 + 2?").text == "2 + 2 = 4."


def test_a_batch_job_s_output_is_still_resumed(tmp_path):
    out = shutil.copy(STORED / "batch-out.jsonl", tmp_path)
    tally = json.loads(run("batch", STORED / "batch-in.jsonl", out, "-m", "demo", "--json").stdout)
    assert tally == {"requests": 4, "resumed": 3, "errors": 1}


@pytest.mark.parametrize(
    ("family", "source", "kv"), [("dense", "demo", "q8"), ("hybrid", STORED / "ptq1_0.gguf", "f16")]
)
def test_a_prompt_cache_still_serves_and_its_model_keeps_its_bits(family, source, kv, tmp_path):
    """The digests are the reference backend's, with no cache."""
    digest = json.loads((STORED / "prompt-cache.json").read_text())[family]
    for cache in (None, shutil.copytree(STORED / "prompt-cache", tmp_path / "cache")):
        model = bonsai_mlx.load(source, backend="cpu", kv=kv, draft="off", prompt_cache=cache)
        reply = model.generate("What is 2 + 2?", max_tokens=3, temperature=0, fingerprint=True)
        assert reply.logits_sha256 == digest
        assert reply.cached_tokens == (reply.prompt_tokens - 1 if cache else 0)
