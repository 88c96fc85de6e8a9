"""Start-up: from load settings to a running engine."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial

from bonsai_mlx.backends.state import PAGE, Precision
from bonsai_mlx.base import machine
from bonsai_mlx.base.errors import BonsaiError, InputError, ModelError, blame
from bonsai_mlx.engine.cache.disk import PromptCache
from bonsai_mlx.engine.cache.disk_files import CacheFiles, make_folder
from bonsai_mlx.engine.cache.manager import KVCacheManager
from bonsai_mlx.engine.cache.page_pool import PagePool
from bonsai_mlx.engine.core import EngineCore
from bonsai_mlx.engine.engine import Engine
from bonsai_mlx.engine.loading.backend_selection import first_that_works, load_network
from bonsai_mlx.engine.loading.memory_budget import MemoryBudget, host_share
from bonsai_mlx.engine.loading.settings import LoadSettings
from bonsai_mlx.engine.option_declarations import DRAFTS, QUANTS
from bonsai_mlx.engine.vision.reader import ImageReader
from bonsai_mlx.formats.matrix import QuantType
from bonsai_mlx.hub.sources import Source, is_on_hub
from bonsai_mlx.models.draft_network import DraftNetwork, shortlist_size
from bonsai_mlx.models.loading.checkpoint import Checkpoint
from bonsai_mlx.models.loading.loader import Identity
from bonsai_mlx.models.loading.opening import locate, open_checkpoint
from bonsai_mlx.models.loading.vision import open_vision
from bonsai_mlx.models.network import Network
from bonsai_mlx.registry import BACKENDS, BackendEntry, GpuEntry, Resources, expected_gpus, usable
from bonsai_mlx.text import sandbox

_SNAPSHOT_ROOM = 15  # Snapshots that the prefix cache has room for by default, beside one context.


def load_engine(settings: LoadSettings, limit: int | None = None) -> Engine:
    """Find or download the model, and start its engine. See `MemoryBudget` for `limit`."""
    check_before_download(settings)
    checkpoint = open_model(settings)
    if source := _draft_source(settings):
        _locate_draft(source)
    return start_engine(checkpoint, settings, limit)


def check_before_download(settings: LoadSettings) -> None:
    """Report what is wrong with the backend and the paths, before the model is downloaded."""
    if settings.backend != "auto":
        usable(settings.backend)
    sandbox.start()
    if settings.prompt_cache:
        with blame("prompt_cache"):
            make_folder(settings.prompt_cache)
    source = _draft_source(settings)
    if source and not is_on_hub(source):
        _locate_draft(source)


def _draft_source(settings: LoadSettings) -> Source | None:
    return None if settings.draft in DRAFTS else settings.draft


def _locate_draft(draft: Source) -> None:
    try:
        locate(draft)
    except BonsaiError as error:
        message = f"draft must be lookup, mtp, off or a smaller model. {error}"
        raise type(error)(message, options=["draft"]) from None


@blame("model", "tokenizer")
def open_model(settings: LoadSettings) -> Checkpoint:
    found = open_checkpoint(settings.model, tokenizer=settings.tokenizer, layout=settings.layout)
    return found.quantized(QuantType[QUANTS[settings.quant]]) if settings.quant else found


def budget_for(
    checkpoint: Checkpoint,
    settings: LoadSettings,
    size_of: Callable[[QuantType, int], int] = QuantType.size,
    limit: int | None = None,
) -> MemoryBudget:
    """Return the budget in host RAM. `size_of` gives the bytes that a backend needs for weights."""
    if settings.precisions != (Precision.F16,) and checkpoint.config.state.head_size % 32:
        raise InputError("A quantized KV cache needs a head size that 32 divides.", options=["kv"])
    finest = settings.precisions[0]
    kv_limit = None if settings.kv_memory is None else _bytes(settings.kv_memory)
    weights = checkpoint.loaded_size(size_of) + shortlist_size(checkpoint, size_of)
    return MemoryBudget(checkpoint.config, weights, finest, kv_limit, limit=limit)


def expected_budget(checkpoint: Checkpoint, settings: LoadSettings) -> MemoryBudget:
    """Return the budget that `auto` will have: a GPU's if the model fits, or else the host's."""
    host = budget_for(checkpoint, settings)
    for gpu in _gpus_for_auto():
        budget = host.on_device(gpu.device.available_memory())
        if budget.longest_context >= (settings.context or PAGE):
            return budget
    return host


def _gpus_for_auto() -> Iterator[GpuEntry]:
    return (gpu for gpu in expected_gpus() if not (gpu.why_not() or gpu.known_to_be_slow()))


def expected_backend(name: str) -> BackendEntry:
    """Return the named backend, or for "auto" the one that most models would get."""
    if name != "auto":
        return usable(name)
    others = (BACKENDS[name] for name in ("cpu", "mlx", "reference"))
    return next(_gpus_for_auto(), None) or next(entry for entry in others if not entry.why_not())


def spare_memory(backend: BackendEntry) -> int:
    """Return the bytes that models may take on a backend that holds none yet."""
    memory = backend.memory()
    if not (available := memory and memory.available_memory()):
        return host_share()
    return min(available.size, host_share()) if available.shared else available.size


def start_engine(
    checkpoint: Checkpoint, settings: LoadSettings, limit: int | None = None
) -> Engine:
    """Start an engine for an opened model, on the first backend that works."""
    if settings.draft == "mtp" and not checkpoint.config.draft_layer:
        raise ModelError(
            f"{checkpoint.name} has no draft layer, which --draft mtp needs. "
            "Use a file with MTP in its name, or --draft lookup.",
            options=["draft"],
        )
    if settings.draft not in (None, "mtp") and checkpoint.config.draft_layer:
        checkpoint = checkpoint.without_draft_layer()
    room = budget_for(checkpoint, settings, limit=limit).kv_capacity
    resources = Resources(machine.thread_count(settings.threads), settings.precisions, room)
    start = partial(_start_on, checkpoint, settings, resources, limit)
    return first_that_works(checkpoint, settings.backend, resources, start)


def _start_on(
    checkpoint: Checkpoint,
    settings: LoadSettings,
    resources: Resources,
    limit: int | None,
    backend: str,
) -> Engine:
    entry, images = usable(backend), _image_reader(checkpoint, settings)
    budget = budget_for(checkpoint, settings, entry.size_of, limit)
    if memory := entry.memory():
        budget = budget.on_device(memory.available_memory())
    context = budget.context(settings.context)

    draft: Engine | DraftNetwork | bool = settings.draft != "off"
    if source := _draft_source(settings):
        draft = _draft_engine(checkpoint, open_checkpoint(source), settings, context, budget)
        draft_bytes = draft.checkpoint.loaded_size(entry.size_of) + draft.core.pool.capacity
        budget = replace(budget, weights=budget.weights + draft_bytes)
        context = budget.context(settings.context)

    identity = Identity(checkpoint.config) if settings.prompt_cache else None
    resources = replace(resources, kv_limit=budget.kv_capacity)
    network, disk = load_network(checkpoint, backend, resources, identity), None
    if identity:  # A backend whose logits differ from the reference's shares no cache entries.
        salt = "" if entry.same_bits else f"{backend} {entry.describe()} {machine.processor()}"
        files = CacheFiles(settings.prompt_cache, _bytes(settings.prompt_cache_size))
        disk = PromptCache(files, network, identity.digest() + salt.encode())
    if checkpoint.config.draft_layer:
        draft = DraftNetwork(checkpoint, network)
    machine.trim_heap()
    cache_manager = KVCacheManager(_page_pool(network, settings, budget, context), disk)
    core = EngineCore(network, cache_manager, settings.precisions)
    return Engine(checkpoint, core, context, draft, images)


def _image_reader(checkpoint: Checkpoint, settings: LoadSettings) -> ImageReader:
    open_tower = cache(partial(open_vision, settings.model, checkpoint, settings.mmproj))
    if settings.mmproj:  # A tower that the user named is checked now, though not yet loaded.
        with blame("mmproj"):
            open_tower()
    return ImageReader(open_tower, settings.image_max_tokens, bool(settings.prompt_cache))


def _page_pool(
    network: Network, settings: LoadSettings, budget: MemoryBudget, context: int
) -> PagePool:
    state, store, capacity = network.config.state, network.acquire_store, budget.kv_capacity
    # A vision tower takes its memory from the KV cache, unless the user has set that aside.
    # A model with a limit has room for its tower beside that.
    spare = 0 if settings.kv_memory or budget.limit else capacity - budget.kv_size(context)
    if settings.cache_memory is not None:
        return PagePool(state, store, capacity, _bytes(settings.cache_memory), spare=spare)
    # By default the prefix cache keeps one whole conversation, within half of the KV memory. A
    # hybrid's limit can grow, since a conversation that does not fit may lose its snapshots.
    limit = min(budget.kv_size(context) + _SNAPSHOT_ROOM * state.slot_bytes, capacity // 2)
    return PagePool(state, store, capacity, limit, state.recurrence is not None, spare)


@blame("draft")
def _draft_engine(
    target: Checkpoint, draft: Checkpoint, main: LoadSettings, context: int, budget: MemoryBudget
) -> Engine:
    """Start the draft model, with at most a third of the KV memory."""
    ours, theirs = ((c.config.vocabulary, c.vocabulary.merges) for c in (target, draft))
    if ours != theirs:
        raise ModelError(f"{draft.name} cannot draft for {target.name}: their vocabularies differ.")
    needed = MemoryBudget(draft.config, 0).kv_size(min(context, draft.config.context) + PAGE)
    needed += _SNAPSHOT_ROOM * draft.config.state.slot_bytes
    size = min(needed, budget.kv_capacity // 3)
    settings = LoadSettings(draft.path, main.backend, threads=main.threads, draft="off")
    return start_engine(draft, replace(settings, kv_memory=size / 1e6, cache_memory=size / 1e6))


def _bytes(megabytes: float) -> int:
    return round(1e6 * megabytes)
