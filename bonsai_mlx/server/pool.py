"""The pool, which loads and unloads the offered models within one memory budget.

A model is a *tenant* from its first request until its memory is free again, and one task, `_host`,
takes it through its states. A request *holds* a tenant from its arrival to its response's end.
Everything here runs on the event loop, so there are no locks, and nothing changes between two
`await`s. The loads themselves run on each model's own thread.

Invariants
----------
1. The tenants' shares add up to at most the budget. A share is reserved before the load begins,
   is given back after the memory is freed, and covers all that the model may grow to (shares.py).
2. A model has at most one tenant. So all its requests share one load, and that load's error.
3. A tenant is unloaded only when no request holds it.
4. No request starves. Newcomers get their shares in the order of their arrival. The tenants in the
   first newcomer's way are *draining*: they take no new requests, and so must fall idle. A request
   that was held off then makes a newcomer of its own, and by 3 is served by that load.
5. A model's files are deleted only while no request holds it or waits for it, and requests that
   arrive meanwhile wait for the outcome.
"""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import Any

from starlette.exceptions import HTTPException

from bonsai_mlx.base import machine
from bonsai_mlx.base.errors import BonsaiError
from bonsai_mlx.server.errors import RETRY
from bonsai_mlx.server.faults import server_fault
from bonsai_mlx.server.metrics import Metrics
from bonsai_mlx.server.offers import Offer, Offers
from bonsai_mlx.server.settings import Settings
from bonsai_mlx.server.shares import Facts, Planner
from bonsai_mlx.server.threads import in_daemon_thread
from bonsai_mlx.server.worker import EngineWorker, ImageWorker, RequestLimit, Worker

log = logging.getLogger(__name__)


class State(Enum):
    """Where a tenant is in its stay. It passes through these in order."""

    WAITING = auto()  # For its share.
    LOADING = auto()
    LOADED = auto()
    UNLOADING = auto()


@dataclass(eq=False)
class Tenant:
    """A model that is in memory, or on its way in or out. Only the pool changes it."""

    offer: Offer
    worker: Worker[Any]
    keep_alive: float  # Seconds, or `math.inf`.
    state: State = State.WAITING
    share: int = 0  # Bytes of the budget.
    holders: int = 0
    draining: bool = False
    used_at: float = field(default_factory=time.monotonic)
    error: Exception | None = None

    @property
    def seconds_left(self) -> float:
        """How long until the keep-alive ends. It starts when the last request ends."""
        return self.keep_alive - (0 if self.holders else time.monotonic() - self.used_at)

    @property
    def memory(self) -> int:
        """About how many bytes of its share a loaded model uses now."""
        if not isinstance(self.worker, EngineWorker):
            return min(self.offer.size, self.share)
        engine = self.worker.model
        pages = engine.core.pool
        return engine.checkpoint.loaded_size() + pages.held_bytes + pages.cache.size

    @property
    def is_leaving(self) -> bool:
        return self.state is State.UNLOADING or (self.state is State.LOADED and self.draining)


class Pool:
    """The server's models. `offers` lists, finds, pulls and deletes them, and `hold` runs them."""

    def __init__(self, settings: Settings) -> None:
        self.offers, self.metrics = Offers(settings), Metrics(by_model=settings.has_several_models)
        self.planner = Planner(settings)
        self.backend: str | None = None  # That of the model that was loaded last.
        self._settings, self._limit = settings, RequestLimit(settings.max_requests)
        self._tenants: dict[str, Tenant] = {}
        self._wanted: list[Offer] = []  # Once for each request that waits to hold it.
        self._deleting: list[Offer] = []
        self._hosts: set[asyncio.Task[None]] = set()  # The loop keeps only weak references.
        self._newcomers = asyncio.Lock()  # A queue, since a lock wakes its waiters in order.
        self._changed = asyncio.Event()

    async def start(self) -> None:
        """Fetch and check the models that the user named. A lone model is loaded too."""
        named = await in_daemon_thread(self.offers.fetch_named)
        await in_daemon_thread(self.planner.measure_budget)
        self.metrics.watch_memory(self.planner.budget, lambda: self.reserved)
        if self._settings.has_several_models:
            for offer in named:
                await self.facts(offer)
            log.info("Offering %s", ", ".join(offer.name for offer in self.offers.known))
        else:
            async with self.hold(named[0]):
                pass
        machine.trim_heap()  # Of the vocabularies that were read.
        self.offers.is_open = True

    def close(self) -> None:
        """Stop every worker, as the server exits."""
        for tenant in self._tenants.values():
            tenant.worker.stop()
        for tenant in self._tenants.values():
            tenant.worker.join(timeout=5)

    @property
    def reserved(self) -> int:
        """The bytes of the budget that tenants have."""
        return sum(tenant.share for tenant in self._tenants.values())

    def loaded(self) -> list[Tenant]:
        return [tenant for tenant in self._tenants.values() if tenant.state is State.LOADED]

    def tenant(self, offer: Offer) -> Tenant | None:
        return self._tenants.get(offer.name)

    def is_ready(self, offer: Offer) -> bool:
        """Whether `hold` would give the model at once."""
        tenant = self.tenant(offer)
        return tenant is not None and tenant.state is State.LOADED and self._takes_requests(offer)

    async def facts(self, offer: Offer) -> Facts:
        """Describe a model without loading it. Raises BonsaiError if it cannot be run."""
        tenant = self.tenant(offer)
        loaded = tenant if tenant and tenant.state is State.LOADED else None
        if loaded and not offer.makes_pictures:
            read = partial(self.planner.describe, offer, loaded.worker.model)
        else:
            read = partial(self.planner.facts, offer)
        with server_fault(offer.name, offer.path):
            if not loaded:
                await asyncio.to_thread(offer.files)  # The planner remembers deleted models too.
            return await in_daemon_thread(read)

    async def choose(self, name: str, *, any_name: bool = False, pictures: bool = False) -> Offer:
        """Return the model that a request names, as `Offers.find` does.

        With `any_name`, no name means the first model that can chat, or that makes `pictures`.
        """
        self.offers.check_open()
        if name or not (any_name and self._settings.has_several_models):
            return await self.offers.find(name, any_name=any_name)
        for offer in self.offers.known:
            with suppress(BonsaiError):
                if offer.makes_pictures == pictures and not (await self.facts(offer)).embedder:
                    return await self.offers.find(offer.name)
        return await self.offers.find(name)

    @asynccontextmanager
    async def hold(
        self, offer: Offer, keep_alive: float | None = None
    ) -> AsyncIterator[Worker[Any]]:
        """Keep a model loaded during the block, after waiting for its load if need be.

        `keep_alive` replaces the model's own until the model is unloaded.
        """
        if not self.is_ready(offer):
            with self._limit.admit(), _listed(offer, self._wanted):
                await self._until(lambda: self._takes_requests(offer))
        tenant = self.tenant(offer) or self._new_tenant(offer)
        tenant.holders += 1
        try:
            if keep_alive is not None:
                tenant.keep_alive = keep_alive
            if tenant.state is not State.LOADED:
                with self._limit.admit():
                    await self._until(lambda: tenant.error or tenant.state is State.LOADED)
            if tenant.error:
                with server_fault(offer.name, offer.path):
                    raise tenant.error
            yield tenant.worker
        finally:
            tenant.holders -= 1
            tenant.used_at = time.monotonic()
            if not tenant.holders:
                self._announce()

    async def unload(self, offer: Offer) -> None:
        """Unload an idle model and wait for that. A busy model is unloaded once it falls idle."""
        if tenant := self.tenant(offer):
            tenant.keep_alive = 0
            self._announce()
            await self._until(lambda: tenant.holders or self.tenant(offer) is not tenant)

    async def delete(self, name: str) -> None:
        """Unload and delete a downloaded model, by its short name and the rules of `rm`."""
        self.offers.check_managed(name)
        offer = await self.offers.find(name)
        tenants = [each for each in self._tenants.values() if _shares_files(offer, [each.offer])]
        is_wanted = any(each.holders for each in tenants) or _shares_files(offer, self._wanted)
        if is_wanted or _shares_files(offer, self._deleting):
            message = f"{offer.name} is in use. Delete it once its requests have ended."
            raise HTTPException(409, message, RETRY)
        try:
            with _listed(offer, self._deleting):
                for tenant in tenants:
                    await self.unload(tenant.offer)
                await self.offers.delete(name)
        finally:
            self._announce()

    def _takes_requests(self, offer: Offer) -> bool:
        tenant = self.tenant(offer)
        return not ((tenant and tenant.is_leaving) or _shares_files(offer, self._deleting))

    def _new_tenant(self, offer: Offer) -> Tenant:
        kind = ImageWorker if offer.makes_pictures else EngineWorker
        worker = kind(offer.name, self._limit, self.metrics.of_model(offer.name))
        tenant = self._tenants[offer.name] = Tenant(offer, worker, self._settings.idle_seconds)
        host = asyncio.create_task(self._host(tenant))
        self._hosts.add(host)
        host.add_done_callback(self._hosts.discard)
        return tenant

    async def _host(self, tenant: Tenant) -> None:
        """Take a tenant through its stay."""
        offer, worker = tenant.offer, tenant.worker
        try:
            plan = await in_daemon_thread(partial(self.planner.plan, offer))
            if not await self._reserve(tenant, plan.share):
                return
            await worker.load(plan.load)
            tenant.state, self.backend = State.LOADED, worker.backend
            self._announce()
            while tenant.holders or not (tenant.draining or tenant.seconds_left <= 0):
                await self._next_change(math.inf if tenant.holders else tenant.seconds_left)
            tenant.state = State.UNLOADING
            await worker.unload()
        except Exception as error:
            tenant.error = error
        finally:
            del self._tenants[offer.name]
            self._announce()

    async def _reserve(self, newcomer: Tenant, share: int) -> bool:
        """Wait for room, and take a share. Return False if the newcomer's requests have left."""
        async with self._newcomers:
            while newcomer.holders and (in_the_way := self._in_the_way(share)):
                self._drain(in_the_way)
                await self._next_change()
            self._drain([])
            if newcomer.holders:
                newcomer.share, newcomer.state = share, State.LOADING
            return bool(newcomer.holders)

    def _in_the_way(self, share: int) -> list[Tenant]:
        """The tenants that must go before a share fits: the idle ones first, and the least used."""

        def claim(tenant: Tenant) -> tuple[bool, bool, float]:
            return tenant.holders > 0, not tenant.is_leaving, tenant.used_at

        room, places = self.planner.budget - share, (self._settings.max_models or math.inf) - 1
        residents = [each for each in self._tenants.values() if each.state is not State.WAITING]
        in_the_way = []
        for tenant in sorted(residents, key=claim, reverse=True):
            if tenant.share <= room and places:
                room, places = room - tenant.share, places - 1
            else:
                in_the_way.append(tenant)
        return in_the_way

    def _drain(self, chosen: list[Tenant]) -> None:
        for tenant in self._tenants.values():
            tenant.draining = tenant in chosen
        self._announce()

    def _announce(self) -> None:
        """Wake every waiting task, so that each looks at its own condition again."""
        self._changed.set()
        self._changed.clear()

    async def _next_change(self, timeout: float = math.inf) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(None if timeout == math.inf else timeout):
                await self._changed.wait()

    async def _until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._changed.wait()


def _shares_files(offer: Offer, others: Iterable[Offer]) -> bool:
    """Whether the model is among the others. Its files may also be offered under another name."""
    return any(other.name == offer.name or other.path == offer.path for other in others)


@contextmanager
def _listed(offer: Offer, offers: list[Offer]) -> Iterator[None]:
    offers.append(offer)
    try:
        yield
    finally:
        offers.remove(offer)
