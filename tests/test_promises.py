"""What every later release must keep: the interface that the docs show, and users' files.

In tests/stored, surface.txt and json-keys.json pin the interface. The other files are what
earlier releases wrote for users: add to those, and never change one.
"""

import dataclasses
import hashlib
import inspect
import json
import os
import re
import shutil
from functools import cache

import numpy as np
import pytest
from click.shell_completion import ShellComplete
from huggingface_hub import constants
from PIL import Image

import bonsai_mlx
import bonsai_mlx.convert
import bonsai_mlx.image
from bonsai_mlx.cli.flags import options
from bonsai_mlx.cli.group import ALIASES, cli
from bonsai_mlx.diagnostics import doctor, known_answer
from bonsai_mlx.engine.option_declarations import GenerateOptions, LoadOptions
from bonsai_mlx.server.app import create_app
from bonsai_mlx.server.pool import Pool
from bonsai_mlx.server.settings import Settings
from tests.checkpoints import ROOT, tokenizer
from tests.cli.inline import call

STORED = ROOT / "tests/stored"
SURFACE = (STORED / "surface.txt").read_text().splitlines()
JSON_KEYS = json.loads((STORED / "json-keys.json").read_text())
MAINTAINERS_PAGES = ("architecture.md", "internals.md", "cpu.md", "gpu.md", "vulkan-internals.md")
SHARED_FLAGS = {"model flags": options.model, "sampling flags": options.sampling}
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


@cache
def documented_code():
    """All that the users' pages set as code, in blocks or within a line."""
    pages = [page for page in ROOT.glob("docs/*.md") if page.name not in MAINTAINERS_PAGES]
    text = "\n".join(page.read_text() for page in (ROOT / "README.md", *pages))
    return "\n".join(re.findall(r"```.*?```|`[^`]+`", text, re.S))


def in_docs(word):
    return bool(re.search(rf"(?<![\w-]){re.escape(word)}(?![\w-])", documented_code()))


# Each of these yields the lines of surface.txt, and with each whether the docs show it.


def python_surface():
    """The docs call every name in an `__all__` public, but only the members that they mention."""
    for function, keywords in (("load", LoadOptions), ("generate", GenerateOptions)):
        yield from ((f"{function}({name}=)", in_docs(name)) for name in keywords.__annotations__)
    model = bonsai_mlx.load("demo")
    instances = {type(made): made for made in (model, model.chat(), model.weight("token_embd"))}
    for module in (bonsai_mlx, bonsai_mlx.convert, bonsai_mlx.image):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            yield path + parameters(value), True
            if inspect.isclass(value):
                for key, member in members(value, instances.get(value)).items():
                    # The tokenizer's internals have names that the docs use for other things.
                    mention = f"tokenizer.{key}" if value is bonsai_mlx.Tokenizer else key
                    yield f"{path}.{key}{parameters(member)}", in_docs(mention)


def members(cls, instance):
    attributes = [*getattr(cls, "__dataclass_fields__", ()), *getattr(instance, "__dict__", ())]
    found = dict.fromkeys(attributes) | dict(vars(cls))
    return {key: member for key, member in found.items() if not key.startswith("_")}


def parameters(value):
    is_function = inspect.isfunction(value)
    return f"({', '.join(inspect.signature(value).parameters)})" if is_function else ""


def command_surface():
    """A group of flags is spelled out once, and a command that has the whole group names it."""
    yield from ((f"bonsai-mlx {name}", in_docs(name)) for name in (*cli.commands, *ALIASES))
    for name, command in cli.commands.items():
        owners = {option.name: f"bonsai-mlx {name}" for option in command.params}
        for title, group in SHARED_FLAGS.items():
            if owners.keys() >= set(group.keywords):
                owners |= dict.fromkeys(group.keywords, f"[{title}]")
                yield f"bonsai-mlx {name} [{title}]", True
        for option in command.params:
            for flag in (*option.opts, *option.secondary_opts):
                if flag.startswith("-"):
                    yield f"{owners[option.name]} {flag}", in_docs(flag)
            if option.envvar:  # The docs give a rule for these names.
                yield option.envvar, True

    shell = ShellComplete(cli, {}, "bonsai-mlx", "_BONSAI_MLX_COMPLETE")
    for start in TAKE_A_WORD:
        for item in shell.get_completions(start.split(), ""):
            if not item.value.startswith("cpu:"):  # The tiers differ between machines.
                yield f"bonsai-mlx {start} {item.value}", in_docs(item.value)
    for name, mark in (("chat", "/"), ("repl", ":")):
        done = call(name, "-m", "demo", input=f"{mark}help\n")
        for word in re.findall(rf"^{mark}\w+", done.stdout + done.stderr, re.M):
            yield f"in {name}: {word}", in_docs(word)
    # These keys are not in json-keys.json, since it takes a published model to print them.
    for field in dataclasses.fields(known_answer.KnownAnswerResult):
        yield f"bonsai-mlx verify --known-answer: {field.name}", True


def server_surface():
    """The docs promise every route but the chat page's own, some by a rule about `/v1`."""
    settings = Settings("127.0.0.1", 0, 1, "text", ["demo"])
    for route in create_app(Pool(settings), settings).routes:
        for method in route.methods - {"HEAD"}:
            yield f"{method} {route.path}", not route.path.startswith("/page/")


@cache
def surface():
    return dict([*python_surface(), *command_surface(), *server_surface()])


def test_every_pinned_name_flag_and_route_is_still_there():
    assert [line for line in SURFACE if line not in surface()] == []


def test_every_name_flag_and_route_that_the_docs_show_is_pinned():
    assert [line for line, shown in surface().items() if shown and line not in SURFACE] == []


def keys_of(value, path=""):
    if isinstance(value, list):
        return {key for item in value for key in keys_of(item, path)}
    keyed_by_data = ("approximated.", "layouts.", "logits_sha256.", "rounded.", "seconds.")
    if not isinstance(value, dict) or path in keyed_by_data:
        return set()
    return {k for key, item in value.items() for k in (path + key, *keys_of(item, f"{path}{key}."))}


@pytest.mark.parametrize("arguments", JSON_KEYS)
def test_a_command_s_json_has_the_pinned_keys(arguments, tmp_path, downloads, monkeypatch):
    """Flags may add keys, so a command may have several entries. Together they list every key."""
    command = arguments.split()[0]
    (tmp_path / "text.txt").write_text("A bonsai is a small tree.")
    (tmp_path / "hybrid.gguf").symlink_to(STORED / "ptq1_0.gguf")
    monkeypatch.setattr(doctor, "checks", lambda: [doctor.Check("a quick one", True, "")])
    as_json = [] if command == "embed" else ["--json"]
    found = keys_of(json.loads(call(*arguments.split(), *as_json, cwd=tmp_path).stdout))
    pinned = [keys for line, keys in JSON_KEYS.items() if line.split()[0] == command]
    assert set(JSON_KEYS[arguments].split()) <= found <= set(" ".join(pinned).split())


def greedy_digest(model, allowed_ids):
    """Hash the logits behind three greedy tokens, each chosen from the first `allowed_ids` ids."""
    ids, rows = model.tokenizer.encode(model.render("Hi")), []
    for _ in range(3):
        rows.append(model.logits(ids)[-1])
        ids.append(int(rows[-1][:allowed_ids].argmax()))
    return hashlib.sha256(np.array(rows, "<f4").tobytes()).hexdigest()


@pytest.mark.parametrize(
    ("name", "digest"), json.loads((STORED / "logits.json").read_text()).items()
)
def test_a_gguf_that_an_earlier_release_wrote_gives_the_same_logits(name, digest):
    """The digests date from when a reply could take a padding row, which stands for no token.

    Only the 1-bit file's reply did so. Its logits are the same, but today it takes another token.
    """
    model = bonsai_mlx.load(STORED / name, backend="cpu")
    assert greedy_digest(model, model.config.vocabulary) == digest

    reply = model.generate("Hi", max_tokens=3, temperature=0, fingerprint=True)
    assert reply.logits_sha256 == greedy_digest(model, tokenizer().get_vocab_size())
    if name != "q1_0_g128.gguf":
        assert reply.logits_sha256 == digest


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


def ask_stored_question(source, kv, folder=None):
    model = bonsai_mlx.load(source, backend="cpu", kv=kv, draft="off", prompt_cache=folder)
    return model.generate("What is 2 + 2?", max_tokens=3, temperature=0, fingerprint=True)


@pytest.mark.parametrize(
    ("name", "key", "source", "kv"),
    [
        ("prompt-cache", "hybrid", STORED / "ptq1_0.gguf", "f16"),
        ("prompt-cache-rotated", "q8", "demo", "q8"),
        ("prompt-cache-rotated", "q4", "demo", "q4"),
    ],
)
def test_a_prompt_cache_still_serves_and_its_model_keeps_its_bits(name, key, source, kv, tmp_path):
    """The digests are the reference backend's, with no cache."""
    digest = json.loads((STORED / f"{name}.json").read_text())[key]
    for folder in (None, shutil.copytree(STORED / name, tmp_path / "cache")):
        reply = ask_stored_question(source, kv, folder)
        assert reply.logits_sha256 == digest
        assert reply.cached_tokens == (reply.prompt_tokens - 1 if folder else 0)


def ask_about_an_image(folder, backend="cpu"):
    model = bonsai_mlx.load(ROOT / "tests/toy_vision.gguf", backend=backend, prompt_cache=folder)
    image = Image.fromarray(np.resize(np.arange(251, dtype=np.uint8), (64, 128, 3)))
    return model.generate("What is it?", images=[image], max_tokens=3, seed=0, fingerprint=True)


def test_a_prompt_cache_with_an_image_still_serves_and_its_tower_keeps_its_bits(tmp_path):
    digest = json.loads((STORED / "prompt-cache-image.json").read_text())["toy"]
    for folder in (None, shutil.copytree(STORED / "prompt-cache-image", tmp_path / "cache")):
        reply = ask_about_an_image(folder)
        assert reply.logits_sha256 == digest
        assert reply.cached_tokens == (reply.prompt_tokens - 1 if folder else 0)


def test_a_prompt_cache_in_the_first_q8_encoding_is_computed_again(tmp_path):
    digest = json.loads((STORED / "prompt-cache-rotated.json").read_text())["q8"]
    folder = shutil.copytree(STORED / "prompt-cache", tmp_path / "cache")
    first, second = (ask_stored_question("demo", "q8", folder) for _ in range(2))
    assert (first.cached_tokens, second.cached_tokens) == (0, second.prompt_tokens - 1)
    assert first.logits_sha256 == second.logits_sha256 == digest
    assert set(os.listdir(STORED / "prompt-cache")) < set(os.listdir(folder))
