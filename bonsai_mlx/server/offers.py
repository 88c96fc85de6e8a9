"""The models that a server offers, by name. A request can reach no other file or repo."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from starlette.exceptions import HTTPException

from bonsai_mlx.base.errors import InputError, blame
from bonsai_mlx.engine.loading.settings import LoadSettings
from bonsai_mlx.engine.loading.startup import check_before_download
from bonsai_mlx.formats.safetensors.folder import model_name
from bonsai_mlx.formats.tower_names import is_tower
from bonsai_mlx.hub import DEFAULT_MODEL, local, sources
from bonsai_mlx.hub.address import address_of
from bonsai_mlx.hub.catalog import PACKS, PUBLISHED
from bonsai_mlx.hub.sources import Source
from bonsai_mlx.models.loading.opening import find_model, locate, open_checkpoint
from bonsai_mlx.models.registry import is_supported
from bonsai_mlx.server.errors import RETRY
from bonsai_mlx.server.faults import UnknownModelError, server_fault
from bonsai_mlx.server.settings import Settings
from bonsai_mlx.server.threads import in_daemon_thread

_PROGRESS_SECONDS = 0.5
_MAX_NAMES_SHOWN = 20


@dataclass(frozen=True)
class Offer:
    """A model on this machine that requests may name."""

    name: str
    source: Source  # As the user named it. Opening this could download it, so see `files`.
    path: Path
    size: int  # Bytes on disk.
    modified: float  # As `time.time()` counts.
    makes_pictures: bool
    aliases: tuple[str, ...] = ()

    @classmethod
    def of(cls, name: str, source: Source, path: Path) -> "Offer":
        size, modified = local.size_on_disk(path), path.stat().st_mtime
        aliases = source.aliases if isinstance(source, local.LocalModel) else (model_name(path),)
        return cls(name, source, path, size, modified, sources.is_image(path), aliases)

    def files(self) -> Source:
        """What to open the model by. This blocks, but never downloads."""
        if found := self._find_files():
            return found
        raise UnknownModelError(f"The files of {self.name} have been deleted from the server.")

    def exists(self) -> bool:
        return self._find_files() is not None

    def _find_files(self) -> Source | None:
        address = None if sources.on_disk(self.source) else address_of(self.source)
        # In the Hub's cache, a folder may outlast its model, and an update moves a model.
        if address and not os.path.isfile(self.path):
            from bonsai_mlx.hub.repos import find_cached  # huggingface_hub is slow to import.

            return cached.path if (cached := find_cached(address)) else None
        if not os.path.exists(self.path):
            return None
        return self.source if isinstance(self.source, local.LocalModel) else self.path


class Offers:
    """The models that were named to `serve`, and with --all those that `list` finds."""

    def __init__(self, settings: Settings) -> None:
        self.known: list[Offer] = []  # As of the last scan.
        self.is_open = False  # Requests get 503 until the pool has started.
        self._settings, self._named = settings, list[Offer]()

    def fetch_named(self) -> list[Offer]:
        """Find or download the models that were named. This blocks."""
        for model in dict.fromkeys(self._settings.models):
            offer = self._fetched(model)
            if twin := _called(offer.name, self._named, by_alias=False):
                raise InputError(
                    f"{twin.path} and {offer.path} would both be called {offer.name}. "
                    "Rename one, or leave it out."
                )
            self._named.append(offer)
        self.known = self._on_this_machine()
        return self._named

    async def scan(self) -> list[Offer]:
        """List the offers. With several models, this looks at the disk again."""
        self.check_open()
        if self._settings.has_several_models:
            with server_fault("the models", summary="The models could not be listed."):
                self.known = await in_daemon_thread(self._on_this_machine)
        return self.known

    async def find(self, name: str, *, any_name: bool = False) -> Offer:
        """Return the offer with this name, in any case, and with or without Ollama's `:latest`.

        A lone model also answers to "" and "bonsai", and with `any_name` to everything.
        """
        self.check_open()
        if not self._settings.has_several_models and (any_name or name.lower() in ("", "bonsai")):
            return self.known[0]
        if known := _called(name, self.known):
            is_still_there = await asyncio.to_thread(known.exists)
            if is_still_there:
                return known
        if offer := _called(name, await self.scan()):
            return offer
        names = [repr(offer.name) for offer in self.known[:_MAX_NAMES_SHOWN]]
        if not self._settings.has_several_models:
            raise UnknownModelError(
                f"This server has the model {names[0]}, not {name!r:.80}. Ask for {names[0]} or "
                "'bonsai', or serve the model that you want."
            )
        problem = f"There is no model {name!r:.80}." if name else "The request must name a model."
        raise UnknownModelError(f"{problem} This server has {', '.join(names) or 'none yet'}.")

    def check_open(self) -> None:
        if not self.is_open:
            raise HTTPException(503, "The model is still loading.", RETRY)

    def check_managed(self, name: str) -> str:
        """Refuse a name that requests may not pull or delete, or else return its short name."""
        self.check_open()
        if not self._settings.all_models:
            raise HTTPException(403, "Only `bonsai-mlx serve --all` pulls and deletes models.")
        if (short := _plain(name)) not in PUBLISHED | PACKS:
            raise UnknownModelError(
                f"{name!r:.80} is not a short name, and a request can pull or delete no other "
                f"model. The short names are {', '.join(PUBLISHED | PACKS)}."
            )
        return short

    async def pull(self, name: str) -> AsyncIterator[tuple[int, int]]:
        """Download a short name's model, and yield the bytes done and in all, twice a second.

        The download goes on if the caller leaves.
        """
        from bonsai_mlx.hub import library  # huggingface_hub is slow to import.

        short = self.check_managed(name)
        listed = (PUBLISHED | PACKS)[short]
        download = in_daemon_thread(partial(_download, short))
        try:
            while not (await asyncio.wait([download], timeout=_PROGRESS_SECONDS))[0]:
                done = await asyncio.to_thread(library.bytes_fetched, short)
                yield min(done, listed.size), listed.size
        finally:
            download.cancel()
        with server_fault(short, summary=f"{short} could not be downloaded."):
            download.result()
        await self.scan()
        yield listed.size, listed.size

    async def delete(self, name: str) -> None:
        """Delete a short name's files. `Pool.delete` unloads the model first."""
        from bonsai_mlx.hub import library

        short = self.check_managed(name)
        address = address_of(short)
        with server_fault(short, summary=f"{short} could not be deleted."):
            removal = await asyncio.to_thread(library.remove, address) if address else None
        await self.scan()
        if not (removal and removal.deleted):
            raise InputError(f"Nothing of {short} was deleted, since another program put it here.")

    @blame("model")
    def _fetched(self, model: str) -> Offer:
        source = sources.resolve(model, self._settings.models_dir)
        if sources.is_image(source):
            path = sources.locate_pack(source)
        else:
            loading = LoadSettings.parse(model, **self._settings.load_options)
            check_before_download(loading)
            source, path = loading.model, find_model(locate(loading.model))
        stem = source.name if isinstance(source, local.LocalModel) else model_name(path)
        if not self._settings.has_several_models:
            return replace(Offer.of(stem, source, path), aliases=(model,))
        is_path = source == model and sources.on_disk(model)
        return Offer.of(stem if is_path else model, source, path)

    def _on_this_machine(self) -> list[Offer]:
        """The named models that still exist, and with --all the others, the default one first."""
        if not self._settings.has_several_models:  # It answers for as long as it stays loaded.
            return self._named
        offers = [offer for offer in self._named if offer.exists()]
        if not self._settings.all_models:
            return offers
        from bonsai_mlx.hub import library

        downloaded = [(e.name, e.name, e.path) for e in library.entries() if e.path]
        found = local.runnable(local.models(self._settings.models_dir), is_supported)
        candidates: list[tuple[str, Source, Path]] = [
            *sorted(downloaded, key=lambda candidate: candidate[0] != DEFAULT_MODEL),
            *((model.name, model, model.path) for model in found),
        ]
        for name, source, path in candidates:
            if not (is_tower(path.name) or _called(name, offers, by_alias=False)):
                with suppress(OSError):  # Another program has just deleted it.
                    offers.append(Offer.of(name, source, path))
        return offers


def _called(name: str, offers: Iterable[Offer], *, by_alias: bool = True) -> Offer | None:
    """The offer with this name. A model's own name wins over another's alias."""
    wanted, aliased = _plain(name), None
    for offer in offers:
        if _plain(offer.name) == wanted:
            return offer
        if by_alias and not aliased and wanted in map(_plain, offer.aliases):
            aliased = offer
    return aliased


def _plain(name: str) -> str:
    return name.lower().removesuffix(":latest")


def _download(short_name: str) -> None:
    """Fetch a model and open it, so that an unusable file is noticed now."""
    if short_name in PACKS:
        sources.locate_pack(short_name)
    else:
        open_checkpoint(short_name)
