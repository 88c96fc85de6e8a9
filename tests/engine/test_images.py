"""Images in the engine: the same bits through every cache, batch and draft, and no wasted work."""

from functools import cache, partial

import numpy as np
import pytest

from bonsai_mlx.backends.protocol import StepLimits
from bonsai_mlx.backends.step import ImageTokens, Span
from bonsai_mlx.base.errors import ContextLengthError, ModelError
from bonsai_mlx.engine.options import Options
from bonsai_mlx.engine.speculative.drafter import StepCosts
from bonsai_mlx.engine.speculative.ngram import NgramDrafter
from bonsai_mlx.formats.matrix import Matrix
from bonsai_mlx.models.rope import multimodal_positions
from bonsai_mlx.models.vision_tower import VisionTower
from tests.helpers import TIERS, assert_same_bits
from tests.image_prompts import OPTIONS, PAD, ask, image, text
from tests.image_prompts import start as start
from tests.random_vision import CONFIG, random_tower

CAT, DOG, SMALL = image(8, 10), image(8, 10, seed=1), image(2, 4)
FIRST = [*text(70), CAT, *text(20, seed=1)]
SECOND = [*FIRST, *text(30, seed=2), SMALL, SMALL, *text(10, seed=3)]


@pytest.fixture
def encodings(monkeypatch):
    """The sizes, in tokens, of the images that a tower has started on."""
    sizes, encode = [], VisionTower.encode

    def counted(tower, pixels):
        sizes.append(pixels.size // (32 * 32 * 3))
        return encode(tower, pixels)

    monkeypatch.setattr(VisionTower, "encode", counted)
    return sizes


@pytest.fixture(params=["memory", "disk"])
def load(request, start, tmp_path):
    """Return an engine that shares one of the two caches with all that were returned before."""
    return cache(start) if request.param == "memory" else partial(start, prompt_cache=tmp_path)


_COLD = {}


@pytest.fixture
def cold(start):
    """The hash for a prompt that runs alone, with nothing cached."""

    def of(prompt):
        if tuple(prompt) not in _COLD:
            _COLD[tuple(prompt)] = ask(start(cache_memory=0), prompt).logits_sha256
        return _COLD[tuple(prompt)]

    return of


def test_an_image_takes_the_positions_of_its_grid_and_moves_the_text_by_its_longer_side():
    images = ImageTokens(4, 5, 6), ImageTokens(36, 3, 2)
    positions = multimodal_positions(Span(3, 44, 0, (), images=images)).T.tolist()
    expected = {3: [3] * 3, 4: [4] * 3, 5: [4, 4, 5], 10: [4, 5, 4], 33: [4, 8, 9], 34: [10] * 3}
    expected |= {35: [11] * 3, 36: [12] * 3, 41: [12, 14, 13], 42: [15] * 3}
    assert {index: positions[index - 3] for index in expected} == expected
    for index, position in expected.items():
        alone = Span(index, index + 1, 0, (), images=images)
        assert multimodal_positions(alone).T.tolist() == [position]


def test_an_image_s_tokens_count_toward_usage_and_the_context(start):
    assert ask(start(), FIRST).prompt_tokens == 70 + 82 + 20
    with pytest.raises(ContextLengthError, match="172 tokens"):
        ask(start(context=150), FIRST)


@pytest.mark.parametrize("backend", TIERS)
def test_no_tier_thread_count_or_split_changes_a_bit(start, cold, backend):
    engine = start(backend=backend, threads=3)
    engine.core._scheduler._budget.tokens = 7
    engine.network.backend.step_limits = StepLimits(7)
    assert ask(engine, SECOND[70:]).logits_sha256 == cold(SECOND[70:])


def test_another_image_of_the_same_size_is_not_taken_from_a_cache(load, cold):
    other = [DOG if part is CAT else part for part in FIRST]
    ask(load(), FIRST)
    reply = ask(load(), other)
    assert reply.logits_sha256 == cold(other) != cold(FIRST) and reply.cached_tokens <= 70


def test_another_tower_s_entries_on_disk_are_not_used(start, tmp_path):
    ask(start(prompt_cache=tmp_path), FIRST)
    reply = ask(start(random_tower(seed=1), b"other", prompt_cache=tmp_path), FIRST)
    assert reply.logits_sha256 == ask(start(random_tower(seed=1)), FIRST).logits_sha256


def test_a_later_turn_encodes_and_computes_only_what_is_new(load, cold, encodings):
    expected = cold(SECOND)
    encodings.clear()
    ask(load(), FIRST)
    reply = ask(load(), SECOND)
    assert (reply.logits_sha256, reply.cached_tokens, encodings) == (expected, 172, [80, 8])


def test_another_question_about_an_image_resumes_after_it(start, cold):
    engine, other = start(), [*text(70), CAT, *text(20, seed=9)]
    ask(engine, [*text(70), CAT, *text(300, seed=1)])
    reply = ask(engine, other)
    assert (reply.logits_sha256, reply.cached_tokens) == (cold(other), 152)


def test_an_image_after_cached_text_is_seen(start, cold):
    ask(engine := start(), text(70))
    reply = ask(engine, FIRST)
    assert (reply.logits_sha256, reply.cached_tokens) == (cold(FIRST), 70)


def test_a_prompt_resumes_inside_an_image(start, cold, tmp_path):
    engine = start(prompt_cache=tmp_path)
    engine.core.add(abandoned := engine.generation(FIRST, Options.parse(OPTIONS)))
    engine.core.run_until(lambda: abandoned.computed > 80)
    engine.core.cancel(abandoned)
    reply = ask(start(prompt_cache=tmp_path), FIRST)
    assert reply.logits_sha256 == cold(FIRST) and 71 < reply.cached_tokens < 151


def test_an_edit_before_an_image_does_not_encode_it_again(start, encodings):
    ask(engine := start(), FIRST)
    assert ask(engine, FIRST[1:]).cached_tokens == 0 and encodings == [80]


def test_neighbouring_images_stay_apart_and_in_order(cold):
    other = image(2, 4, seed=5)
    assert len({cold([a, b, 7]) for a in (SMALL, other) for b in (SMALL, other)}) == 4


@pytest.mark.parametrize("memory", [None, 2])
def test_a_batch_of_images_and_text_gives_each_its_own_bits(start, cold, memory):
    prompts = [SECOND, text(40), [DOG, 5], FIRST, [SMALL, *text(60)]]
    replies = ask(start(kv_memory=memory, context=320), *prompts)
    assert [reply.logits_sha256 for reply in replies] == list(map(cold, prompts))


@pytest.mark.parametrize("draft", ["mtp", "lookup"])
def test_drafts_after_an_image_change_no_bit(start, cold, monkeypatch, draft):
    monkeypatch.setattr(StepCosts, "best_length", lambda _, load, drafter, limit: min(3, limit))
    engine = start(draft=draft)
    assert [ask(engine, p).logits_sha256 for p in (FIRST, SECOND)] == [cold(FIRST), cold(SECOND)]


def test_the_draft_layer_takes_given_rows_as_it_takes_embeddings(start):
    engine, ids = start(draft="mtp"), text(5)
    states = np.random.default_rng(0).normal(size=(5, 256)).astype(np.float32)
    advance = partial(engine._draft.advance, Span(0, 5, 5, (0,)), states)
    row = engine.network.embed([ids[2], 0], {1: states[0]})[0]
    assert_same_bits(advance([*ids[:2], PAD, *ids[3:]], {2: row}), advance(ids))


def test_no_pad_is_drafted():
    tokens = [1, 2, 3, 4, PAD, PAD, 5, 1, 2, 3]
    assert NgramDrafter(PAD).propose(tokens, 3) == [4]


def test_other_replies_go_on_while_an_image_is_encoded(start):
    engine = start()
    talking = engine.generation(text(5), Options.parse(OPTIONS | {"max_tokens": 60}))
    looking = engine.generation([CAT, 7], Options.parse(OPTIONS))
    for request in (talking, looking):
        engine.core.add(request)
    steps = 0
    while not looking.computed:
        steps += engine.core.step()
    assert steps > 2 * CONFIG.blocks and len(talking.pieces) == steps


def test_an_interrupt_in_the_tower_loses_nothing_but_time(start, cold, monkeypatch):
    expected, engine, merge = cold(FIRST), start(), VisionTower._merge
    ask(engine, text(70))

    def interrupted(*_):
        monkeypatch.setattr(VisionTower, "_merge", merge)
        raise KeyboardInterrupt

    monkeypatch.setattr(VisionTower, "_merge", interrupted)
    engine.core.add(request := engine.generation(FIRST, Options.parse(OPTIONS)))
    with pytest.raises(KeyboardInterrupt):
        engine.core.run_until(lambda: request.done)
    engine.core.run_until(lambda: request.done)
    assert (request.pieces[-1].reply.logits_sha256, request.cached) == (expected, 70)


def test_values_beyond_float16_in_the_tower_stay_finite(start):
    tower = random_tower()
    tower["v.blk.0.ffn_up.bias"] = Matrix.dense(np.full((1, CONFIG.feed_forward), 1e6, np.float32))
    assert ask(start(tower), [SMALL, 7]).generated_tokens == 12


def test_a_tower_that_overflows_fails_only_the_request_with_the_image(start, cold):
    tower = random_tower()
    tower["v.blk.0.ffn_up.bias"] = Matrix.dense(np.full((1, CONFIG.feed_forward), 3e38, np.float32))
    engine, options = start(tower), Options.parse(OPTIONS)
    failed, reply = engine.replies(engine.generation(p, options) for p in ([SMALL, 7], text(40)))
    assert isinstance(failed, ModelError) and reply.logits_sha256 == cold(text(40))


def test_the_tower_takes_its_memory_from_the_kv_cache_at_the_first_image(start):
    engine = start()
    before = engine.core.pool.capacity
    ask(engine, text(10))
    assert engine.core.pool.capacity == before
    ask(engine, [SMALL, 7], [CAT, 7])
    assert engine.core.pool.capacity == before - 10**6
