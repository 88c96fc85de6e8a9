"""Which images reach the model, where, and at what cost. No tower runs here."""

from types import SimpleNamespace

import pytest

from bonsai_mlx.base.errors import ContextLengthError, InputError
from bonsai_mlx.engine.options import Options
from bonsai_mlx.engine.prompts import PromptBuilder
from bonsai_mlx.formats.images import ImageFile
from bonsai_mlx.models.vision_config import Grid
from bonsai_mlx.protocols.body import Body
from bonsai_mlx.protocols.dispatch import PROTOCOLS
from bonsai_mlx.text.tokenizer import Tokenizer
from tests import seeing
from tests.checkpoints import ROOT
from tests.formats.test_images import jpeg_claiming
from tests.image_files import anthropic_part, chat_part, in_base64, noise, responses_part, saved
from tests.server.test_history import CHAT, HELLO, HI, MESSAGES, RESPONSES, exchange, user

PAD = "<|image_pad|>"
SEEN = f"<|vision_start|>{PAD}<|vision_end|>"
TEXT_ONLY = "{% for m in messages %}<{{ m.role }}>{{ m.content + '' }}{% endfor %}{# tools #}"
PLAIN = seeing.SPELL_PARTS + TEXT_ONLY
PARTS = {CHAT: chat_part, RESPONSES: responses_part, MESSAGES: anthropic_part}
each_protocol = pytest.mark.parametrize("path", PARTS)


def png(width):
    """An image that the fake reader gives `width` tokens."""
    return saved(noise(width, 4))


def image(width):
    return chat_part(png(width))


def text(words):
    return {"type": "text", "text": words}


class Prompts:
    """A prompt builder, and a record of the widths of the images that it has had decoded."""

    def __init__(self, template=PLAIN, context=100_000, tower=True):
        vocabulary = seeing.vocabulary(template)
        self.tokenizer = Tokenizer(vocabulary, len(vocabulary.tokens))
        self.builder = PromptBuilder(self.tokenizer, context, self._read)
        self.decoded, self._tower = [], tower

    def _read(self, file):
        self.decoded.append(file.width)
        if not self._tower:
            raise InputError("/models/a.gguf has no vision tower.", options=["mmproj"])
        file.pixels(1, 1)
        return SimpleNamespace(grid=Grid(1, file.width))

    def __call__(self, prompt, **options):
        """Return the prompt's text, and its images' widths."""
        ids, _, images = self.builder.build(prompt, Options.parse(options))
        assert ids.count(self.tokenizer.markers[PAD]) == len(images)
        return self.tokenizer.decode(ids), [image.grid.tokens for image in images]

    def sent(self, path, *history):
        body = Body({"input" if path == RESPONSES else "messages": list(history)})
        return self(PROTOCOLS[path](body, "m", self.tokenizer).prompts[0])


@each_protocol
def test_neighbours_stay_apart_and_in_order(path):
    one, two, three = (PARTS[path](png(width)) for width in (5, 3, 4))
    found = Prompts().sent(path, user(one, two, text("a"), text("b"), three))
    assert found == (f"<user>{SEEN}{SEEN}a\nb{SEEN}", [5, 3, 4])


@each_protocol
def test_a_tool_s_image_is_seen(path):
    found = Prompts().sent(path, HI, *exchange(path, [text("Here:"), PARTS[path](png(7))]))
    assert found == (f"<user>Hi<assistant><tool>Here:{SEEN}", [7])


def test_a_failed_tool_and_a_document_keep_their_images():
    call, answer = exchange(MESSAGES, [anthropic_part(png(7))])
    answer["content"][0]["is_error"] = True
    source = {"type": "content", "content": [anthropic_part(png(2)), text("Fig. 1")]}
    found = Prompts().sent(MESSAGES, user({"type": "document", "source": source}), call, answer)
    assert found == (f"<user>{SEEN}Fig. 1<assistant><tool>Error: {SEEN}", [2, 7])


def test_ollama_s_images_and_the_option_go_before_the_text():
    prompts, expected = Prompts(), (f"<user>{SEEN}{SEEN}Hi", [2, 3])
    assert prompts.sent(CHAT, HI | {"images": [in_base64(png(2)), in_base64(png(3))]}) == expected
    assert prompts("Hi", images=[png(2), png(3)]) == expected
    assert prompts("", images=png(2)) == (f"<user>{SEEN}", [2])
    assert prompts([HI, HELLO, HI], images=[png(2)])[0].endswith(f"Hello<user>{SEEN}Hi")
    with pytest.raises(InputError, match="images needs the chat template"):
        prompts("Hi", images=[png(2)], raw=True)


def test_a_typed_marker_stays_text():
    found = Prompts()([user(text(SEEN), image(3), text(PAD))])  # The call counts the real pads.
    assert found == (f"<user>{SEEN}{SEEN}{PAD}", [3])


def test_images_follow_their_results_when_those_are_sorted():
    calls = {"role": "assistant", "tool_calls": [{"id": n, "name": "look"} for n in "12"]}
    results = [{"role": "tool", "tool_call_id": n, "content": [image(int(n))]} for n in "21"]
    assert Prompts()([HI, calls, *results])[1] == [1, 2]


def test_images_follow_a_template_that_reorders_messages():
    backwards = Prompts(PLAIN.replace("m in messages", "m in messages | reverse"))
    assert backwards([user(image(1), image(2)), HELLO, user(image(3))])[1] == [3, 1, 2]


def test_images_survive_the_fallbacks_for_a_template_that_skips_results():
    skipping = Prompts(PLAIN.replace("m in messages", "m in messages if m.role != 'tool'"))
    found = skipping([user(image(1)), *exchange(CHAT, [image(2)]), user(image(3), text("So?"))])
    assert found == (f"<user>{SEEN}<assistant><user>{SEEN}\n\n{SEEN}So?", [1, 2, 3])


def test_a_reminder_with_an_image_is_still_an_aside():
    reminder = user(text("<system-reminder>Look."), image(2))
    found = Prompts()([HI, *exchange(CHAT, "x"), reminder])
    assert found == (f"<user>Hi<assistant><tool>x<user><system-reminder>Look.{SEEN}", [2])


def test_a_continued_reply_keeps_its_images():
    found = Prompts()([user(image(1), image(2)), HELLO], continue_final_message=True)
    assert found == (f"<user>{SEEN}{SEEN}<assistant>Hello", [1, 2])


def test_only_users_and_tools_show_images():
    system, drawn = ({"role": role, "content": [image(2)]} for role in ("system", "assistant"))
    note = "[An image was left out here: only a user or a tool can show one.]"
    found = Prompts()([system, HI, drawn, HI])
    assert found == (f"<system>{note}<user>Hi<assistant>{note}<user>Hi", [])
    with pytest.raises(InputError, match="only a user or a tool"):
        Prompts()([system, HI])


@pytest.mark.parametrize(
    ("part", "reason"),
    [
        (chat_part(png(50)[:200]), "damaged or cut short"),
        (chat_part(b"\0\0\0\x18ftypheic"), "HEIC"),
        ({"type": "image_url", "image_url": {"url": "http://127.0.0.1/a.png"}}, "No URL is"),
        ({"type": "image", "source": {"type": "url", "url": "http://127.0.0.1/a"}}, "No URL is"),
        ({"type": "image", "image": str(ROOT / "docs/page.png")}, "no path is opened"),
        ({"type": "input_image", "image_url": f"file://{ROOT}/docs/page.png"}, "no path is"),
        ({"type": "input_image", "file_id": "file-1"}, "no image data"),
    ],
)
def test_a_bad_image_is_an_error_in_a_new_question_and_a_note_elsewhere(part, reason):
    prompts = Prompts()
    with pytest.raises(InputError, match=f"Message 3 has an image that cannot be used.*{reason}"):
        prompts([HI, HELLO, user(part)])
    for history in ([user(part, image(2)), HELLO, HI], [HI, *exchange(CHAT, [part, image(2)])]):
        shown, widths = prompts(history)
        assert reason in shown.partition("[An image was left out here: ")[2] and widths == [2]


@pytest.mark.parametrize(
    ("settings", "reason", "tries"),
    [({"tower": False}, "no vision tower", 1), ({"template": TEXT_ONLY}, "chat template", 0)],
)
def test_a_model_that_cannot_see_refuses_a_new_image_and_notes_an_old_one(settings, reason, tries):
    prompts, note = Prompts(**settings), "[An image was left out here: you can read only text.]"
    found = prompts([user(image(1), image(2), text("Hi")), HELLO, HI])
    assert found == (f"<user>{note}\n{note}\nHi<assistant>Hello<user>Hi", [])
    assert len(prompts.decoded) == tries
    with pytest.raises(InputError, match=f"this model reads only text.*{reason}"):
        prompts([user(image(1))])


def test_a_count_includes_the_images_tokens_even_beyond_the_context():
    builder = Prompts(context=50).builder
    counts = [builder.count([user(image(width), image(9))], Options()) for width in (1, 100)]
    assert counts[0] == builder.count([user()], Options()) + (2 + 1) + (2 + 9)
    assert counts[1] == counts[0] + 99


def test_low_detail_scales_an_image_down():
    prompts, wide = Prompts(), saved(noise(2048, 16))
    for path in (CHAT, RESPONSES):
        parts = [PARTS[path](wide, detail=detail) for detail in ("low", "high", "auto", "original")]
        assert prompts.sent(path, user(*parts))[1] == [512, 2048, 2048, 2048]


def test_decoding_stops_where_the_context_is_full_and_is_not_repeated():
    prompts = Prompts(context=250)
    turns = [message for n in range(20) for message in (user(image(100 + n)), HELLO)]
    for dropped in range(0, 20, 2):  # As truncation tries it.
        with pytest.raises(ContextLengthError, match="images have more tokens than the context"):
            prompts([*turns[dropped:], HI])
    assert prompts.decoded == [119, 118, 117]


def test_a_long_session_loses_its_oldest_images_in_rare_steps():
    prompts, history, firsts = Prompts(), [HI], {}
    for count in range(1, 98):
        history += exchange(CHAT, [image(count)])
        if count in (64, 65, 96, 97):
            shown, widths = prompts(history)
            assert widths == list(range(widths[0], count + 1))
            assert shown.count("it is too old") == widths[0] - 1
            firsts[count] = widths[0]
    assert firsts == {64: 1, 65: 33, 96: 33, 97: 65}


def test_a_new_question_keeps_all_its_images_or_is_refused():
    prompts, earlier = Prompts(), [user(*[image(1)] * 10), HELLO]
    assert prompts([*earlier, user(*[image(2)] * 60)])[1] == [2] * 60
    with pytest.raises(InputError, match="has 65 images, and the limit is 64"):
        prompts([user(*[image(3)] * 65)])
    assert 3 not in prompts.decoded


def photo(width, height, **settings):
    """A part whose header claims that size. Only `without_pixels` lets it be read."""
    return chat_part(jpeg_claiming(width, height), **settings)


@pytest.fixture
def without_pixels(monkeypatch):
    monkeypatch.setattr(ImageFile, "pixels", lambda *_: None)


def test_a_question_s_pixels_are_limited_before_any_is_decoded(without_pixels):
    prompts = Prompts(context=10**6)
    with pytest.raises(InputError, match="2,080,000,000 pixels, and the limit is 2,000,000,000"):
        prompts([user(*[photo(10_000, 8000, detail="low")] * 26)])
    assert not prompts.decoded
    assert len(prompts([user(*[photo(5712, 4284)] * 64)])[1]) == 64  # A phone's 24 megapixels.
    huge = [photo(20_000, 10_000)] * 10
    assert len(prompts([user(*huge[:2]), HELLO, user(*huge)])[1]) == 10


def test_a_session_of_huge_images_loses_its_oldest_in_rare_steps(without_pixels):
    prompts, history, left_out = Prompts(context=10**6), [HI], []
    for count in range(1, 18):
        history += exchange(CHAT, [photo(19_000 + count, 10_500)])  # Just under 200 megapixels.
        shown, widths = prompts(history)
        left_out.append(shown.count("it is too old"))
        assert widths == list(range(19_001 + left_out[-1], 19_001 + count))
    assert left_out == [0] * 10 + [6] * 6 + [12]
