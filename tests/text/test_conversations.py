"""Every message reaches the model, whatever the template, and a broken-off reply goes on."""

import pytest

import bonsai_mlx
from bonsai_mlx import InputError
from tests import checkpoints
from tests.text.scripted import LARGE, SMALL, saying, write_model

CALLS = [{"name": "f", "arguments": {"a": "1"}}]
TURN = "{{ '<|im_start|>' ~ m.role ~ '\\n' ~ m.content ~ '<|im_end|>\\n' }}"


def message(role, content, **more):
    return {"role": role, "content": content, **more}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    path = write_model(tmp_path_factory.mktemp("small"), SMALL)
    return bonsai_mlx.load(path, backend="cpu", threads=1)


def showing(folder, condition):
    """A model whose template skips the messages that fail a condition."""
    source = "{# tools #}{% for m in messages %}{% if CONDITION %}TURN{% endif %}{% endfor %}"
    source = source.replace("CONDITION", condition).replace("TURN", TURN)
    (checkpoints.write_folder(folder) / "chat_template.jinja").write_text(source)
    return bonsai_mlx.load(folder, backend="cpu", threads=1)


@pytest.mark.parametrize(
    "condition",
    [
        "m.role != 'system' or loop.first",
        "m.role != 'system' or loop.index <= 2",
        "m.role != 'system'",
        "m.role != 'system' or raise_exception('No system role.')",
        "m.role != 'tool'",
        "not m.tool_calls",
    ],
)
def test_no_message_is_lost_to_a_template_that_skips_some(tmp_path, condition):
    roles = ["system", "system", "user", "assistant", "tool", "system", "user"]
    texts = ["Be brief.", "Be kind.", "Hello", "Let me see.", "sunny", "Be brief.", "Well?"]
    turns = list(map(message, roles, texts))
    turns[3]["tool_calls"] = CALLS
    rest = showing(tmp_path, condition).render(turns)
    for text in texts:
        _, found, rest = rest.partition(text)
        assert found == text


def test_a_message_that_a_template_has_no_place_for_is_named(tmp_path):
    turns = [message("user", "Hello"), message("assistant", "Hi."), message("user", "Well?")]
    with pytest.raises(InputError, match="leaves out the user's message 'Hello'"):
        showing(tmp_path, "loop.last").render(turns)


@pytest.mark.parametrize(
    "reminder",
    [
        message("system", "Be brief."),
        message("user", "<system-reminder>Be brief.</system-reminder>"),
    ],
)
def test_a_reminder_among_tool_calls_leaves_all_before_it_cached(small, reminder):
    step = [
        message("assistant", "", reasoning_content="Hm.", tool_calls=CALLS),
        message("tool", "1"),
    ]
    turns = [message("user", "Hello"), *step * 3]
    before = small.render(turns).removesuffix("assistant\n<think>\n")
    added = f"user\n{reminder['content']}<|im_end|>\n<|im_start|>assistant\n<think>\n"
    assert small.render([*turns, reminder]) == before + added
    second = message("user", "<system-reminder>Be kind.</system-reminder>")
    assert small.render([*turns, reminder, second]).startswith(before)
    small.generate(turns, max_tokens=1)
    cached = small.generate([*turns, reminder], max_tokens=1).cached_tokens
    assert cached >= len(small.tokenizer.encode(before)) - 16


@pytest.mark.parametrize("after", [[], [message("system", "Be brief.")]])
def test_a_history_of_only_a_call_and_its_result_is_answered(small, after):
    turns = [message("assistant", "", tool_calls=CALLS), message("tool", "sunny"), *after]
    assert "<function=f>" in small.render(turns) and "sunny" in small.render(turns)
    assert small.generate(turns, max_tokens=1).generated_tokens == 1


PICTURE = message("user", [{"type": "image_url", "image_url": {"url": "x"}}])


@pytest.mark.parametrize("between", [[], [message("system", "Be brief.")]])
def test_a_picture_that_no_reply_has_followed_is_refused(small, between):
    question = message("user", "What is in it?")
    with pytest.raises(InputError, match="Message 1 has an image"):
        small.render([PICTURE, *between, question])
    assert "left out" in small.render([PICTURE, message("assistant", "Hm."), question])
    result = [question, message("assistant", "", tool_calls=CALLS), message("tool", "")]
    assert "left out" in small.render([*result, PICTURE, *between, question])


@pytest.mark.parametrize("template", [SMALL, LARGE], ids=["small", "large"])
@pytest.mark.parametrize(
    "begun",
    [message("assistant", "", reasoning_content="One.\n"), message("assistant", "<think>\nOne.\n")],
)
def test_a_message_that_broke_off_in_its_reasoning_goes_on_reasoning(tmp_path, template, begun):
    model = bonsai_mlx.load(write_model(tmp_path, template), backend="cpu", threads=1)
    turns, chat = [message("user", "Hi"), begun], model.chat()
    assert model.render(turns, continue_final_message=True) == f"{model.render('Hi')}One.\n"
    say = [saying("\nTwo.\n</think>\n\nHello.")]
    reply = chat.send(turns, continue_final_message=True, logits_processors=say)
    assert (reply.reasoning, reply.text) == ("\nTwo.", "Hello.")
    assert chat.messages[-1] == message("assistant", "Hello.", reasoning_content="One.\n\nTwo.")


@pytest.mark.parametrize("thought", ["", "One."])
def test_a_message_that_ends_at_the_close_of_its_reasoning_goes_on_to_answer(small, thought):
    turns = [message("user", "Hi"), message("assistant", f"<think>\n{thought}\n</think>\n\n")]
    assert small.render(turns, continue_final_message=True).endswith(f"t\n{turns[1]['content']}")
    reply = small.chat().send(turns, continue_final_message=True, logits_processors=[saying("Hi.")])
    assert (reply.reasoning, reply.text) == (None, "Hi.")


def test_a_reply_that_is_continued_anywhere_has_the_text_of_an_uninterrupted_one(small):
    whole = "It is:\n\n    a  b\n"

    def reciting(tokens, logits):
        said = small.tokenizer.decode(tokens).rpartition("</think>\n\n")[2]
        logits[small.tokenizer.encode(f"{whole[len(said) :]}<|im_end|>")[0]] += 1000
        return logits

    for size in range(1, len(whole) + 1):
        turns = [message("user", "Hi"), message("assistant", whole[:size])]
        reply = small.generate(turns, continue_final_message=True, logits_processors=[reciting])
        assert whole[:size] + reply.text == whole
