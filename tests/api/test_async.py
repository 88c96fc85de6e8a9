"""`astream`."""

import asyncio
import threading
from contextlib import aclosing

import pytest

import bonsai_mlx
from bonsai_mlx import InputError
from tests.helpers import engine_of, token_ids
from tests.serving import eventually


def test_streams_that_run_together_give_what_each_gives_alone(demo):
    async def text(question):
        return "".join([piece.text async for piece in demo.astream(question, temperature=0)])

    async def together():
        return await asyncio.gather(*map(text, questions))

    questions = [f"What is {n} + 3?" for n in range(6)]
    assert asyncio.run(together()) == [demo.generate(q, temperature=0).text for q in questions]
    with pytest.raises(InputError, match="empty"):
        asyncio.run(text(""))


def test_the_loop_runs_during_a_prompt_and_cancelling_ends_it_at_the_next_step(monkeypatch):
    model, steps = bonsai_mlx.load("demo", backend="cpu"), []
    stepping, cancelled, start = (
        threading.Event(),
        threading.Event(),
        engine_of(model).network.start,
    )

    def held_up(*step):
        steps.append(step)
        stepping.set()
        assert cancelled.wait(60)
        return start(*step)

    async def cancel():
        task = asyncio.ensure_future(anext(model.astream(token_ids(1000))))
        await asyncio.to_thread(stepping.wait, 60)
        task.cancel()
        await asyncio.wait([task])
        cancelled.set()

    monkeypatch.setattr(engine_of(model).network, "start", held_up)
    threads = threading.active_count()
    asyncio.run(cancel())
    eventually(lambda: threading.active_count() <= threads)
    assert len(steps) == 1 and not engine_of(model).core.pool.held_bytes


def test_leaving_a_stream_frees_its_pages(demo):
    async def leave():
        async with aclosing(demo.astream("Hi", ignore_eos=True)) as pieces:
            await anext(pieces)
            assert core.pool.held_bytes

    core = engine_of(demo).core
    asyncio.run(leave())
    assert not core.requests
    eventually(lambda: not core.pool.held_bytes)
