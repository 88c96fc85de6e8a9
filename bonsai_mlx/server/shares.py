"""Each model's share of the memory budget, and what else can be known before it is loaded.

A share has two parts: a *limit* for the weights and the KV cache, which the engine keeps to, and
the *extras*, which are the vision tower and the tokenizer's tables. A share depends only on the
model, the flags and the budget. So a model has the same context whatever else is loaded.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from bonsai_mlx import image
from bonsai_mlx.backends.state import PAGE
from bonsai_mlx.base.errors import ModelError, blame
from bonsai_mlx.base.files import format_size
from bonsai_mlx.engine.engine import Engine
from bonsai_mlx.engine.loading import startup
from bonsai_mlx.engine.loading.memory_budget import MemoryBudget
from bonsai_mlx.engine.loading.settings import LoadSettings
from bonsai_mlx.hub.sources import is_on_hub
from bonsai_mlx.image import pipeline
from bonsai_mlx.image.pack import open_pack
from bonsai_mlx.models.loading.checkpoint import Checkpoint
from bonsai_mlx.models.loading.vision import open_vision, own_tower, takes_images
from bonsai_mlx.registry import BackendEntry
from bonsai_mlx.server.offers import Offer
from bonsai_mlx.server.settings import Settings

# Among several models, a KV cache gets a third of what the budget leaves beside the weights. So two
# models fit together if their weights take half of the budget. It needs no more than four contexts.
_KV_DIVISOR, _CONTEXTS = 3, 4
_UNFETCHED_TOWER = 1_000_000_000  # Bytes. The largest published tower takes 0.93 GB in BF16.
# For each token of the vocabulary: the tokenizer, the grammars' tables and the logits. With Qwen's
# two vocabularies, these were measured at up to 1,500 bytes.
_BYTES_PER_TOKEN = 1_600
_PICTURE_SIDE = 1024  # An image model's share has room for a picture of this size.


class Facts(NamedTuple):
    """What a model's files and the flags tell of it. An image model has only the first two."""

    share: int  # Bytes of the budget.
    architecture: str
    parameters: int = 0
    quant: str = ""  # The quant type's label, such as "ternary".
    context: int | None = None  # The context that it is expected to get.
    embedder: bool = False  # Whether it was trained to embed, rather than to chat.
    sees: bool | None = None  # None if only the Hub could tell.
    limit: int | None = None  # For the weights and the KV cache. None leaves that to the engine.
    chat_template: str | None = None
    bos_token: str | None = None
    eos_token: str | None = None


class Plan(NamedTuple):
    """How to load a model."""

    share: int
    load: Callable[[], Any]


class Planner:
    """Works out the budget, and each model's plan. Its methods read files, and so they block."""

    def __init__(self, settings: Settings) -> None:
        self.budget = 0
        self._known = dict[Offer, Facts]()  # A file that changes makes a new offer.
        self._settings = settings
        self._is_alone = not (settings.has_several_models or settings.max_memory)

    def measure_budget(self) -> None:
        """Set `budget`. Call this before any load, while a GPU's memory is still free."""
        if self._settings.max_memory:
            self.budget = round(1e6 * self._settings.max_memory)
        else:
            self.budget = startup.spare_memory(self._backend())

    def facts(self, offer: Offer) -> Facts:
        return self._known.get(offer) or self._read_facts(offer)

    def open(self, offer: Offer) -> Checkpoint:
        """Open a language model from the files that are on this machine."""
        return startup.open_model(replace(self._load_settings(offer), model=offer.files()))

    def describe(self, offer: Offer, engine: Engine) -> Facts:
        """Return the facts of a loaded model, which knows its context and its template."""
        facts = self._known.get(offer)
        if not facts or facts.sees is None:  # Its tower may have been fetched since.
            facts = self._known[offer] = self._language_model_facts(offer, engine.checkpoint)
        sees = facts.sees is not False and engine.prompts.images.template_shows_images
        return facts._replace(sees=sees and facts.sees, context=engine.context)

    def plan(self, offer: Offer) -> Plan:
        """The files are read anew, so that no model is unloaded for one that is now damaged."""
        facts = Facts(self.budget, "") if self._is_alone else self._read_facts(offer)
        if offer.makes_pictures:
            return Plan(facts.share, partial(self._load_image_model, offer, facts.limit))
        loading = self._load_settings(offer)
        if loading.context and facts.context:
            loading = replace(loading, context=facts.context)
        return Plan(facts.share, partial(self._load_engine, offer, loading, facts.limit))

    def _backend(self) -> BackendEntry:
        return startup.expected_backend(self._settings.load_options.get("backend", "auto"))

    def _load_settings(self, offer: Offer) -> LoadSettings:
        return LoadSettings.parse(offer.source, **self._settings.load_options)

    def _load_engine(self, offer: Offer, loading: LoadSettings, limit: int | None) -> Engine:
        startup.check_before_download(loading)
        return startup.start_engine(self.open(offer), loading, limit)

    @blame("model")
    def _load_image_model(self, offer: Offer, limit: int | None) -> image.ImageModel:
        given = self._settings.load_options
        options = {name: given[name] for name in ("backend", "threads") if name in given}
        model = image.load(offer.files(), **options, exact=self._settings.exact, keep=True)
        pipeline.limit_memory(model, limit)
        return model

    def _read_facts(self, offer: Offer) -> Facts:
        read = self._image_model_facts if offer.makes_pictures else self._language_model_facts
        facts = self._known[offer] = read(offer)
        return facts

    def _language_model_facts(self, offer: Offer, checkpoint: Checkpoint | None = None) -> Facts:
        loading = self._load_settings(offer)
        checkpoint = checkpoint or self.open(offer)
        if loading.context and self._settings.has_several_models:
            loading = replace(loading, context=min(loading.context, checkpoint.config.context))
        sees, tower = _find_tower(checkpoint, loading)
        extras = tower + _BYTES_PER_TOKEN * checkpoint.config.vocabulary
        memory = startup.budget_for(checkpoint, loading, self._backend().size_of)
        limit = None if self._is_alone else self._limit(offer, memory, loading, extras)
        if limit is None:
            share, memory = self.budget, startup.expected_budget(checkpoint, loading)
        else:
            share, memory = limit + extras, replace(memory, limit=limit)
        vocabulary = checkpoint.vocabulary
        return Facts(
            share,
            checkpoint.config.architecture,
            sum(tensor.weights for tensor in checkpoint.tensors.values()),
            checkpoint.qtype.label,
            loading.context or memory.longest_context,
            checkpoint.headless or checkpoint.pooling is not None,
            sees,
            limit,
            vocabulary.chat_template,
            None if vocabulary.bos_id is None else vocabulary.tokens[vocabulary.bos_id],
            vocabulary.tokens[vocabulary.end_ids[0]] if vocabulary.end_ids else None,
        )

    def _limit(
        self, offer: Offer, memory: MemoryBudget, loading: LoadSettings, extras: int
    ) -> int | None:
        """The bytes for the weights and the KV cache, or None for a model beyond the budget."""
        left, least = self.budget - memory.weights - extras, memory.kv_size(loading.context or PAGE)
        if left >= least:
            return memory.weights + min(left, self._kv_size(memory, loading, left, least))
        if self._settings.max_memory:
            raise self._too_large(offer, memory.weights + extras + least)
        return None  # It runs alone, as a model that is too large for the GPU may on the CPU.

    def _kv_size(self, memory: MemoryBudget, loading: LoadSettings, left: int, least: int) -> int:
        if memory.kv_limit is not None:
            return memory.kv_limit
        if not self._settings.has_several_models:
            return left
        context = loading.context or memory.config.context
        return max(least, min(left // _KV_DIVISOR, _CONTEXTS * memory.kv_size(context)))

    def _image_model_facts(self, offer: Offer) -> Facts:
        pack = open_pack(Path(offer.files()))
        if self._is_alone:
            return Facts(self.budget, "flux2")
        if (least := pipeline.memory_needed(pack, 16, 16)) > self.budget:
            if self._settings.max_memory:
                raise self._too_large(offer, least)
            return Facts(self.budget, "flux2")
        working = pipeline.memory_needed(pack, _PICTURE_SIDE, _PICTURE_SIDE)
        with_stages = working + pack.encoder.size + pack.transformer.size + pack.decoder.size
        share = min(self.budget, max(working, min(with_stages, self.budget // 2)))
        share = share if self._settings.has_several_models else self.budget
        return Facts(share, "flux2", limit=share)

    def _too_large(self, offer: Offer, needed: int) -> ModelError:
        return ModelError(
            f"{offer.name} needs {format_size(needed)}, but --max-memory allows "
            f"{format_size(self.budget)}. Raise it, or use a smaller model or --context.",
            options=["max_memory"],
        )


def _find_tower(checkpoint: Checkpoint, loading: LoadSettings) -> tuple[bool | None, int]:
    """Whether a model has a vision tower, or None if only the Hub could tell; and its bytes."""
    if not takes_images(checkpoint):
        return False, 0
    if loading.mmproj:
        with blame("mmproj"):
            return True, open_vision(loading.model, checkpoint, loading.mmproj).size
    try:
        if tower := own_tower(loading.model, checkpoint, download=False):
            return True, tower.size
    except ModelError:
        return False, 0
    return (None, _UNFETCHED_TOWER) if is_on_hub(loading.model) else (False, 0)
