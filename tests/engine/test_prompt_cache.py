"""Prompts kept on disk come back with the cold bits, and trouble with the disk loses nothing."""

import json
import os
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import bonsai_mlx
from bonsai_mlx.engine.cache import disk_index
from bonsai_mlx.models.loading.opening import open_checkpoint
from tests import checkpoints
from tests.helpers import TIERS, in_memory, run, token_ids
from tests.random_hybrid import random_hybrid

OPTIONS = {"max_tokens": 5, "seed": 1, "ignore_eos": True, "fingerprint": True}
PROMPT = token_ids(150)


@pytest.fixture(params=["dense", "hybrid"])
def checkpoint(request, folder):
    return open_checkpoint(folder()) if request.param == "dense" else random_hybrid(block=128)


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "prompts"


@pytest.fixture
def restart(checkpoint, cache):
    """Ask a newly loaded model, hold the reply to a cold one's, and return the tokens cached."""

    def ask(prompt=PROMPT, kv="f16", **options):
        load = partial(in_memory, checkpoint, kv=kv, threads=1, cache_memory=0)
        reply = load(prompt_cache=cache, **options).generate(prompt, **OPTIONS)
        assert reply.logits_sha256 == load().generate(prompt, **OPTIONS).logits_sha256
        return reply.cached_tokens

    return ask


def size(cache):
    return sum(path.stat().st_size for path in cache.iterdir())


@pytest.mark.parametrize("kv", ["f16", "q8", "q4"])
def test_what_one_backend_wrote_serves_another(restart, kv):
    backends = [TIERS[0], "cpu:scalar", "reference"]
    assert [restart(kv=kv, backend=name) for name in backends] == [0, 149, 149]
    assert [restart([*PROMPT, *token_ids(20, 1)], kv, backend=n) for n in backends[::-2]] == [
        150,
        169,
    ]


def test_every_backend_writes_the_same_bytes(restart, cache):
    written = []
    for backend in ("cpu", "reference"):
        restart(PROMPT[:70], "q8", backend=backend)
        written.append({path.name: path.read_bytes() for path in cache.iterdir()})
        shutil.rmtree(cache)
    assert written[0] == written[1] != {}


def test_a_prompt_that_diverges_reuses_the_start(restart, checkpoint):
    restart()
    cached = restart([*PROMPT[:140], 0, 0, 0])
    assert 0.8 * 143 <= cached <= 140 if checkpoint.config.state.recurrence else cached == 140


def test_other_precisions_and_other_bits_share_nothing(restart, checkpoint, cache):
    assert [restart(kv=kv) for kv in ("f16", "q8", "q4")] == [0, 0, 0]
    load = partial(in_memory, checkpoint, backend="mlx", prompt_cache=cache)
    assert [load().generate(PROMPT, max_tokens=1).cached_tokens for _ in range(2)] == [0, 149]


def test_the_cache_is_keyed_by_the_weights_as_loaded(folder, cache, tmp_path):
    def cached(source, **options):
        model = bonsai_mlx.load(source, prompt_cache=cache, **options)
        return model.generate(PROMPT, max_tokens=1).cached_tokens

    def gguf(layout, weights=checkpoints.TERNARY):
        return checkpoints.write_gguf(tmp_path / "model.gguf", weights, layout)

    assert [cached(folder()), cached(gguf("pq2_0")), cached(gguf("q2_0"))] == [0, 149, 149]
    for name in (checkpoints.UP, "model.layers.0.input_layernorm.weight"):
        changed = checkpoints.TERNARY[name].copy()
        changed.flat[changed.argmax()] *= -1
        assert cached(gguf("pq2_0", checkpoints.TERNARY | {name: changed})) == 0
    assert cached(folder(rope_theta=5e4)) == cached(folder(rms_norm_eps=1e-5)) == 0
    assert cached(folder("dense")) == cached(folder("dense"), quant="q8_0") == 0


def test_a_rotation_is_part_of_the_key(cache):
    models = (in_memory(random_hybrid(block=b), prompt_cache=cache) for b in (128, 256, 128))
    assert [model.generate(PROMPT, max_tokens=1).cached_tokens for model in models] == [0, 0, 149]


def test_only_the_owner_can_read_the_cache(restart, cache):
    restart()
    assert cache.stat().st_mode & 0o777 == 0o700
    assert {path.stat().st_mode & 0o777 for path in cache.iterdir()} == {0o600}


def test_a_damaged_entry_is_dropped_and_computed_again(restart, cache):
    restart()
    rng, whole = random.Random(0), {path: path.read_bytes() for path in cache.iterdir()}
    losses = []
    for path, data in sorted(whole.items()):
        flipped, early = bytearray(data), bytearray(data)
        flipped[rng.randrange(len(data))] ^= 1
        early[rng.randrange(40)] ^= 1 << rng.randrange(8)
        other = rng.choice([entry for entry in whole.values() if entry != data])
        for damaged in (flipped, early, data[: rng.randrange(len(data))], b"", other):
            path.write_bytes(damaged)
            losses.append(149 - restart())
            assert restart() == 149
    assert max(losses) == 149


def test_the_cache_stays_within_its_size_and_the_oldest_prompt_goes_first(
    restart, checkpoint, cache
):
    restart(token_ids(150, 1))
    state = checkpoint.config.state
    limit = 2.4 * (2.5 * state.page_bytes() + state.slot_bytes)
    (stranger := cache / "notes.page").write_text("")
    cached = []
    for seed in (2, 1, 3, 1, 2):
        cached.append(restart(token_ids(150, seed), prompt_cache_size=limit / 1e6))
        assert size(cache) <= limit
    assert cached[:4] == [0, 149] * 2 and cached[4] < 149 and stranger.exists()


def test_a_prompt_that_is_too_long_for_the_cache_keeps_its_start(folder, cache):
    load = partial(bonsai_mlx.load, folder(), prompt_cache=cache, prompt_cache_size=0.15)
    assert [load().generate(token_ids(400), max_tokens=1).cached_tokens for _ in "ab"] == [0, 128]


def test_a_full_disk_costs_one_warning(restart, cache, monkeypatch, caplog):
    def full(*_):
        raise OSError(28, "No space left on device")

    restart(PROMPT[:70])
    before = set(cache.iterdir())
    monkeypatch.setattr(os, "replace", full)
    assert restart() == 70 and set(cache.iterdir()) == before
    assert caplog.text.count("No space left on device") == 1


def test_a_folder_that_goes_away_costs_no_reply_and_is_made_again(checkpoint, cache, restart):
    model = in_memory(checkpoint, prompt_cache=cache, cache_memory=0)
    first = model.generate(PROMPT, **OPTIONS)
    shutil.rmtree(cache)
    assert model.generate(PROMPT, **OPTIONS).logits_sha256 == first.logits_sha256
    assert restart() == 149 and cache.stat().st_mode & 0o777 == 0o700


def test_the_folder_is_listed_only_when_another_has_changed_it(checkpoint, cache, monkeypatch):
    load = partial(in_memory, checkpoint, prompt_cache=cache, cache_memory=0, threads=1)
    first, second, listings, listdir = load(), load(), [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listings.append(path) or listdir(path))
    monkeypatch.setattr(disk_index, "_PATIENCE", 0)
    assert [first.generate(PROMPT, **OPTIONS).cached_tokens for _ in range(2)] == [0, 149]
    assert not listings
    assert second.generate(PROMPT, **OPTIONS).cached_tokens == 149 and listings == [cache]


def test_writers_that_crowd_each_other_out_change_no_reply(restart, checkpoint):
    limit = (
        4 * checkpoint.config.state.page_bytes() + 2 * checkpoint.config.state.slot_bytes
    ) / 1e6
    prompts = [PROMPT[: 30 * n] + token_ids(9, n % 3) for n in range(1, 6)] * 3
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(partial(restart, prompt_cache_size=limit), prompts))
    assert [restart(prompt_cache_size=limit) for _ in range(2)][1] == 149


def test_a_kill_in_the_middle_of_a_write_loses_only_that_entry(folder, cache):
    program = f"""
import os, bonsai_mlx
writes, replace = iter(range(9)), os.replace
os.replace = lambda *names: os.kill(os.getpid(), 9) if next(writes) == 1 else replace(*names)
bonsai_mlx.load({str(folder())!r}, prompt_cache={str(cache)!r}).generate({PROMPT}, max_tokens=1)
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == -9
    load = partial(bonsai_mlx.load, folder(), prompt_cache=cache)
    assert load().generate(PROMPT, max_tokens=1).cached_tokens == 64
    load(prompt_cache_size=0).generate(PROMPT, max_tokens=1)
    assert not list(cache.iterdir())


def test_a_command_writes_its_entry_before_it_exits(cache):
    command = "generate", "-m", "demo", "Tell me a story.", "--seed", "1", "--json"
    first = json.loads(run(*command, "--prompt-cache", cache).stdout)
    again = json.loads(run(*command, variables={"BONSAI_PROMPT_CACHE": str(cache)}).stdout)
    assert (first["cached_tokens"], again["cached_tokens"]) == (0, first["prompt_tokens"] - 1)
    assert first["logits_sha256"] == again["logits_sha256"]


def test_a_place_that_cannot_be_a_cache_is_refused_before_the_model_is_looked_for(tmp_path):
    (file := tmp_path / "file").write_text("Mine.")
    for place, reason in ((file, "is a file"), (file / "below", "Not a directory")):
        with pytest.raises(bonsai_mlx.InputError, match=reason):
            bonsai_mlx.load(tmp_path / "missing.gguf", prompt_cache=place)
    assert file.read_text() == "Mine."


def test_a_smaller_size_removes_nothing_until_something_is_to_be_written(restart, cache):
    restart()
    with pytest.raises(bonsai_mlx.ModelError):
        bonsai_mlx.load(cache / "missing.gguf", prompt_cache=cache, prompt_cache_size=0)
    assert restart() == 149


def test_entries_from_a_clock_that_was_ahead_do_not_block_the_cache(restart, cache):
    restart(token_ids(150, 1))
    limit = 1.1 * size(cache) / 1e6
    for path in cache.iterdir():
        os.utime(path, (2**32, 2**32))
    assert [restart(prompt_cache_size=limit) for _ in range(2)] == [0, 149]


def test_guessed_snapshots_make_way_for_a_prompt_s_pages_and_its_end(cache):
    state, prompt = random_hybrid().config.state, token_ids(1000)
    limit = (16 * state.page_bytes() + 2 * state.slot_bytes) / 1e6
    load = partial(in_memory, random_hybrid(), prompt_cache=cache, prompt_cache_size=limit)
    assert [load().generate(prompt, **OPTIONS).cached_tokens for _ in range(2)] == [0, 999]


def test_a_system_prompt_that_memory_serves_stays_on_disk(cache):
    limit = 12 * random_hybrid().config.state.slot_bytes / 1e6
    load = partial(in_memory, random_hybrid(), prompt_cache=cache, prompt_cache_size=limit)
    model, options = load(), OPTIONS | {"system": checkpoints.PROSE[:600]}
    replies = [model.generate(f"{n} oaks, {'elm ' * 20}", **options) for n in range(20)]
    assert load().generate("Ash?", **options).cached_tokens >= replies[-1].cached_tokens - 2 > 200
