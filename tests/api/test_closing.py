"""`close`, and `with`."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import bonsai_mlx
from bonsai_mlx import BonsaiError
from tests.helpers import engine_of
from tests.serving import eventually


@pytest.mark.parametrize("draft", ["lookup", "demo"])
def test_closing_frees_the_backend_while_a_chat_and_a_stream_are_still_held(draft):
    gc.disable()  # Nor may it wait for the collector.
    try:
        with bonsai_mlx.load("demo", draft=draft) as model:
            chat, stream = model.chat(), model.stream("Hi", ignore_eos=True)
            unstarted = model.stream("Hi")
            chat.send("Hello")
            next(stream)
            engines = [engine_of(model), *[engine_of(model)._draft] * (draft == "demo")]
            held = [weakref.ref(x) for e in engines for x in (e.network.backend, e.network.model)]
        assert [reference() for reference in held] == [None] * len(held)
    finally:
        gc.enable()
    for use in (lambda: chat.send("Hi"), lambda: list(stream), lambda: list(unstarted)):
        with pytest.raises(BonsaiError, match="closed"):
            use()
    assert len(chat.messages) == 2


def test_a_closed_model_says_so_and_still_knows_what_it_was():
    model = bonsai_mlx.load("demo")
    model.close()
    model.close()
    for use in (model.generate, model.stream, model.render, model.weight, model.logits):
        with pytest.raises(BonsaiError, match="closed"):
            use([1])
    assert "closed" in repr(model) and model.config.vocabulary == len(model.tokenizer)


def test_closing_ends_the_replies_of_other_threads():
    model = bonsai_mlx.load("demo")
    core = engine_of(model).core
    with ThreadPoolExecutor() as threads:
        options = {"ignore_eos": True, "max_tokens": 4000}
        replies = [threads.submit(model.generate, "Hi", **options) for _ in range(3)]
        eventually(lambda: len(core.requests) == 3)
        model.close()
        assert all("closed" in str(reply.exception(60)) for reply in replies)
