"""What every later release must keep. Add to tests/stored; never change what is there."""

import dataclasses
import hashlib
import inspect
import json
import os
import re
import shutil

import numpy as np
import pytest
from click.shell_completion import ShellComplete
from huggingface_hub import constants

import bonsai_mlx
import bonsai_mlx.convert
import bonsai_mlx.image
from bonsai_mlx.cli.group import ALIASES, cli
from bonsai_mlx.diagnostics import doctor, known_answer
from bonsai_mlx.engine.loading.settings import LoadOptions
from bonsai_mlx.engine.options import GenerateOptions, Options
from bonsai_mlx.server.app import create_app
from bonsai_mlx.server.worker import Worker
from tests.checkpoints import ROOT, tokenizer
from tests.cli.inline import call

STORED = ROOT / "tests/stored"
JSON_KEYS = json.loads((STORED / "json-keys.json").read_text())
TAKE_A_WORD = [
    "pull",
    "convert --quant",
    "benchmark --shape",
    *(f"run --{flag}" for flag in ("backend", "kv", "layout", "preset", "quant")),
    "run --reasoning-effort",
]


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "hub"


def python_surface():
    lines = {f"load({name}=)" for name in LoadOptions.__annotations__}
    lines |= {f"generate({name}=)" for name in GenerateOptions.__annotations__}
    for module in (bonsai_mlx, bonsai_mlx.convert, bonsai_mlx.image):
        for name in module.__all__:
            lines |= _described(f"{module.__name__}.{name}", getattr(module, name))
    model = bonsai_mlx.load("demo")
    for made in (model, model.chat(), model.weight("token_embd")):
        lines |= {f"bonsai_mlx.{type(made).__name__}.{key}" for key in vars(made) if key[0] != "_"}
    return lines


def command_surface():
    lines = {f"bonsai-mlx {alias}" for alias in ALIASES}
    for name, command in cli.commands.items():
        for option in command.params:
            flags = [
                flag for flag in (*option.opts, *option.secondary_opts) if flag.startswith("-")
            ]
            lines |= {f"bonsai-mlx {name} {flag}" for flag in flags}
            lines |= {option.envvar} - {None}

    shell = ShellComplete(cli, {}, "bonsai-mlx", "_BONSAI_MLX_COMPLETE")
    for start in TAKE_A_WORD:
        words = [item.value for item in shell.get_completions(start.split(), "")]
        lines |= {f"bonsai-mlx {start} {word}" for word in words if not word.startswith("cpu:")}
    for name, mark in (("chat", "/"), ("repl", ":")):
        done = call(name, "-m", "demo", input=f"{mark}help\n")
        listed = re.findall(rf"^{mark}\w+", done.stdout + done.stderr, re.M)
        lines |= {f"in {name}: {word}" for word in listed}
    outcome = dataclasses.fields(known_answer.Outcome)  # It takes a published model to print one.
    return lines | {f"bonsai-mlx verify --known-answer: {field.name}" for field in outcome}


def server_surface():
    routes = create_app(Worker(1), None).routes
    return {f"{method} {route.path}" for route in routes for method in route.methods}


def _described(name, value):
    if inspect.isfunction(value):
        return {f"{name}({', '.join(inspect.signature(value).parameters)})"}
    members = {key: item for key, item in getattr(value, "__dict__", {}).items() if key[0] != "_"}
    if dataclasses.is_dataclass(value):
        members |= dict.fromkeys(value.__dataclass_fields__)
    return {name}.union(*(_described(f"{name}.{key}", item) for key, item in members.items()))


def test_the_public_names_flags_and_routes_are_the_pinned_ones():
    surface = python_surface() | command_surface() | server_surface()
    assert surface >= set((STORED / "surface.txt").read_text().splitlines())


def keys_of(value, path=""):
    if isinstance(value, list):
        return {key for item in value for key in keys_of(item, path)}
    keyed_by_data = ("approximated.", "layouts.", "logits_sha256.", "rounded.", "seconds.")
    if not isinstance(value, dict) or path in keyed_by_data:
        return set()
    return {k for key, item in value.items() for k in (path + key, *keys_of(item, f"{path}{key}."))}


@pytest.mark.parametrize("arguments", JSON_KEYS)
def test_a_command_s_json_has_the_pinned_keys(arguments, tmp_path, downloads, monkeypatch):
    """A later entry for a command lists only the keys that the earlier ones lack."""
    command = arguments.split()[0]
    (tmp_path / "text.txt").write_text("A bonsai is a small tree.")
    (tmp_path / "hybrid.gguf").symlink_to(STORED / "ptq1_0.gguf")
    monkeypatch.setattr(doctor, "checks", lambda: [doctor.Check("a quick one", True, "")])
    as_json = [] if command == "embed" else ["--json"]
    found = keys_of(json.loads(call(*arguments.split(), *as_json, cwd=tmp_path).stdout))
    pinned = [keys for line, keys in JSON_KEYS.items() if line.split()[0] == command]
    assert set(JSON_KEYS[arguments].split()) <= found <= set(" ".join(pinned).split())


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


@pytest.mark.parametrize(
    ("name", "flags"), [("batch-out.jsonl", []), ("batch-settings.jsonl", ["--seed", 1])]
)
def test_a_batch_job_s_output_is_still_resumed_and_its_error_tried_again(tmp_path, name, flags):
    source, out = tmp_path / "in.jsonl", tmp_path / name
    rows = (STORED / "batch-in.jsonl").read_text()
    source.write_text(rows.replace('{"id": "c"}', '{"id": "c", "prompt": "Hi"}'))
    shutil.copy(STORED / name, out)
    tally = json.loads(call("batch", source, out, "-m", "demo", *flags, "--json").stdout)
    assert tally == {"requests": 4, "resumed": 2, "errors": 0, "truncated": 0}
    assert out.read_text().splitlines()[:2] == (STORED / name).read_text().splitlines()[:2]


def test_a_batch_job_s_settings_are_still_compared(tmp_path):
    out = shutil.copy(STORED / "batch-settings.jsonl", tmp_path)
    done = call("batch", STORED / "batch-in.jsonl", out, "-m", "demo", "--seed", 2)
    assert done.returncode == 1 and "--seed was 1 and is now 2" in done.stderr


def test_a_table_s_output_is_still_resumed_with_its_model(tmp_path):
    out, model = tmp_path / "out.jsonl", shutil.copy(STORED / "q8_0.gguf", tmp_path / "m.gguf")
    shutil.copy(STORED / "batch-table.jsonl", out)
    done = call("batch", STORED / "batch-table.csv", out, "-m", model, "--json")
    assert json.loads(done.stdout)["resumed"] == 2
    assert out.read_text() == (STORED / "batch-table.jsonl").read_text()


def test_the_record_of_a_download_is_still_understood(downloads):
    """It is of a file that took the place of a short name's."""
    facts = map(json.loads, (STORED / "downloads.jsonl").read_text().splitlines())
    ((_, name, written),) = (fact for fact in facts if fact[0] == "link")
    repo = downloads / "models--prism-ml--Ternary-Bonsai-1.7B-gguf"
    link = repo / name
    for folder in (repo / "blobs", repo / "refs", link.parent):
        folder.mkdir(parents=True)
    (repo / "refs/main").write_text(link.parent.name)
    link.symlink_to(shutil.copy(STORED / "pq2_0.gguf", repo / "blobs"))
    os.utime(link, ns=(written, written), follow_symlinks=False)
    shutil.copy(STORED / "downloads.jsonl", repo / "bonsai-mlx.jsonl")
    assert json.loads(call("rm", "ternary-1.7b", "--json").stdout)["deleted"] == [str(link)]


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
