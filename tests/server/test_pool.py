"""The pool's invariants, on stand-in models whose loads the tests start, finish and fail."""

import asyncio
import gc
import math
import random
import threading
from collections import Counter
from contextlib import AsyncExitStack
from pathlib import Path

import pytest
from starlette.exceptions import HTTPException

from bonsai_mlx.base.errors import InputError, ModelError
from bonsai_mlx.server.keep_alive import parse_keep_alive
from bonsai_mlx.server.offers import Offer
from bonsai_mlx.server.pool import Pool
from bonsai_mlx.server.settings import Settings
from bonsai_mlx.server.shares import Plan

SIZES = {"a": 4, "b": 4, "c": 4, "small": 1, "whole": 10}
A, B, C, SMALL, WHOLE = (Offer(name, name, Path(name), 0, 0, True) for name in SIZES)


class Memory:
    """Stands in for the planner, and counts for itself which models exist."""

    budget = 10

    def __init__(self):
        self.alive, self.loads, self.peak = [], Counter(), 0
        self.gates, self.broken = {}, set()

    def plan(self, offer):
        return Plan(SIZES[offer.name], lambda: Model(self, offer.name))


class Model:
    backend = "none"

    def __init__(self, memory, name):
        self.memory, self.name = memory, name
        memory.alive.append(name)
        memory.loads[name] += 1
        memory.peak = max(memory.peak, sum(SIZES[each] for each in memory.alive.copy()))
        assert name not in memory.gates or memory.gates[name].wait(60)
        if name in memory.broken:
            raise ModelError(f"{name} is damaged")

    def __del__(self):
        self.memory.alive.remove(self.name)


@pytest.fixture
def run(monkeypatch):
    """Return a function that runs a scenario with a pool and its memory."""
    monkeypatch.setattr(gc, "collect", lambda: 0)  # It is slow in the tests' large process.

    def run(scenario, max_requests=128, **flags):
        async def main():
            pool = Pool(Settings("127.0.0.1", 0, max_requests, "text", list(SIZES), **flags))
            pool.planner = memory = Memory()
            try:
                await asyncio.wait_for(scenario(pool, memory), 60)
            finally:
                pool.close()
            assert memory.peak <= memory.budget

        asyncio.run(main())

    return run


async def use(pool, offer, keep_alive=None):
    async with pool.hold(offer, keep_alive) as worker:
        return worker.model.name


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


def test_requests_share_a_load_which_stalls_no_other_model(run):
    async def scenario(pool, memory):
        memory.gates["a"] = threading.Event()
        waiting = asyncio.gather(*(use(pool, A) for _ in range(5)))
        await until(lambda: "a" in memory.alive)
        assert await use(pool, B) == "b" and not waiting.done()
        memory.gates["a"].set()
        assert await waiting == ["a"] * 5 and memory.loads == {"a": 1, "b": 1}

    run(scenario)


def test_a_failed_load_fails_its_requests_gives_its_share_back_and_is_tried_again(run):
    async def scenario(pool, memory):
        await use(pool, A)
        memory.broken.add("b")
        errors = await asyncio.gather(use(pool, B), use(pool, B), return_exceptions=True)
        assert [str(error) for error in errors] == ["b is damaged"] * 2
        assert memory.alive == ["a"] and pool.reserved == 4
        memory.broken.clear()
        assert await use(pool, B) == "b" and memory.loads == {"a": 1, "b": 2}

    run(scenario)


def test_only_the_least_recently_used_models_that_are_in_the_way_are_unloaded(run):
    async def scenario(pool, memory):
        for offer in (SMALL, A, B, A, C):
            await use(pool, offer)
        assert sorted(memory.alive) == ["a", "c", "small"]

    run(scenario)


def test_an_idle_model_goes_before_a_busy_one_that_was_used_earlier(run):
    async def scenario(pool, memory):
        async with pool.hold(A):
            await use(pool, B)
            await use(pool, C)
            assert sorted(memory.alive) == ["a", "c"]

    run(scenario)


def test_a_busy_model_is_drained_but_never_unloaded_under_a_request(run):
    async def scenario(pool, memory):
        async with pool.hold(A) as worker:
            whole = asyncio.create_task(use(pool, WHOLE))
            await until(lambda: not pool.is_ready(A))
            later = asyncio.create_task(use(pool, A))
            await pool.unload(A)
            await asyncio.sleep(0.02)
            assert worker.model.name == "a" and not (whole.done() or later.done())
        assert [await whole, await later] == ["whole", "a"]
        assert list(memory.loads.items()) == [("a", 2), ("whole", 1)]

    run(scenario)


def test_a_drained_model_stays_if_another_falls_idle_first(run):
    async def scenario(pool, memory):
        async with pool.hold(A), AsyncExitStack() as on_b:
            await on_b.enter_async_context(pool.hold(B))
            newcomer = asyncio.create_task(use(pool, C))
            await until(lambda: not pool.is_ready(A))
            held_off = asyncio.create_task(use(pool, A))
            await on_b.aclose()
            assert [await newcomer, await held_off] == ["c", "a"] and memory.loads["a"] == 1

    run(scenario)


def test_a_request_that_leaves_while_it_waits_unloads_nothing(run):
    async def scenario(pool, memory):
        async with pool.hold(A):
            whole = asyncio.create_task(use(pool, WHOLE))
            await until(lambda: not pool.is_ready(A))
            whole.cancel()
            await use(pool, A)
        await until(lambda: not pool.tenant(WHOLE))
        assert memory.loads == {"a": 1} and pool.is_ready(A)

    run(scenario)


def test_no_model_starves_among_clients_that_never_let_the_others_fall_idle(run):
    async def scenario(pool, memory):
        async def insist(offer, seed):
            rng = random.Random(seed)
            while True:
                async with pool.hold(offer) as worker:
                    await asyncio.sleep(rng.random() / 500)
                    served[worker.model.name] += 1

        served = Counter()
        offers = [A, B] * 30 + [C, SMALL, WHOLE]
        clients = [asyncio.create_task(insist(offer, n)) for n, offer in enumerate(offers)]
        await until(lambda: all(served[name] >= 5 for name in SIZES))
        assert not any(client.done() for client in clients)
        for client in clients:
            client.cancel()

    run(scenario)


def test_max_models_counts_models_whatever_their_size(run):
    async def scenario(pool, memory):
        await use(pool, SMALL)
        await use(pool, A)
        assert memory.alive == ["a"]

    run(scenario, max_models=1)


def test_a_keep_alive_starts_when_the_last_request_ends_and_a_request_may_change_it(run):
    async def scenario(pool, memory):
        await use(pool, B, keep_alive=math.inf)
        await use(pool, B)
        async with pool.hold(A):
            await asyncio.sleep(0.03)
            assert "a" in memory.alive
        await until(lambda: "a" not in memory.alive)
        assert memory.alive == ["b"]
        await pool.unload(B)
        assert memory.alive == [] and pool.reserved == 0

    run(scenario, keep_alive=0.01)


def test_requests_that_wait_for_a_load_count_against_the_limit(run):
    async def scenario(pool, memory):
        memory.gates["a"] = threading.Event()
        first = asyncio.create_task(use(pool, A))
        await until(lambda: memory.alive)
        with pytest.raises(HTTPException, match="429"):
            await use(pool, A)
        memory.gates["a"].set()
        await first

    run(scenario, max_requests=1)


def test_a_model_is_deleted_only_while_no_request_has_it_and_none_starts_meanwhile(run):
    async def scenario(pool, memory):
        async def find(name):
            return Offer(name, name, A.path, 0, 0, True)

        async def remove(_):
            seen.append(memory.alive.copy())
            await removed.wait()

        async def delete_twice():
            await pool.delete("a")
            with pytest.raises(HTTPException, match="409"):  # `later` waits, but holds nothing yet.
                await pool.delete("a")

        seen, removed = [], asyncio.Event()
        pool.offers.check_managed, pool.offers.find, pool.offers.delete = str, find, remove
        async with pool.hold(A):
            for name in ("a", "another name for a"):
                with pytest.raises(HTTPException, match="409"):
                    await pool.delete(name)
        deletion = asyncio.create_task(delete_twice())
        await until(lambda: seen)
        later = asyncio.create_task(use(pool, A))
        await use(pool, B)
        assert seen == [[]] and not pool.tenant(A) and not later.done()
        removed.set()
        await asyncio.gather(deletion, later)

    run(scenario)


def test_a_keep_alive_is_read_as_ollama_reads_it():
    seconds = {0: 0, "0": 0, 2.5: 2.5, "300": 300, "5m": 300, "1h30m": 5400, "1.5s": 1.5}
    seconds |= {"250ms": 0.25} | dict.fromkeys([-1, "-1", "-1m", 10**400], math.inf)
    assert {value: parse_keep_alive(value) for value in seconds} == seconds
    for value in ("", "soon", "5 m", "1d", "m", True, [], math.nan, "1" * 50):
        with pytest.raises(InputError, match="keep_alive must be"):
            parse_keep_alive(value)
