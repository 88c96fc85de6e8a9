"""What `info` tells of a model."""

import logging
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bonsai_mlx.backends.state import PAGE
from bonsai_mlx.base.errors import ModelError, blame
from bonsai_mlx.convert.targets import engines
from bonsai_mlx.engine.loading.settings import LoadSettings
from bonsai_mlx.engine.loading.startup import expected_budget, open_model
from bonsai_mlx.formats.gguf import blocks, type42
from bonsai_mlx.hub.address import address_of
from bonsai_mlx.hub.catalog import PUBLISHED, WITH_DRAFT_LAYER, Published
from bonsai_mlx.hub.sources import on_disk
from bonsai_mlx.models.architecture import Role
from bonsai_mlx.models.config import Config
from bonsai_mlx.models.loading.checkpoint import Checkpoint
from bonsai_mlx.models.loading.synthetic import published_checkpoint
from bonsai_mlx.models.loading.vision import open_vision, own_tower
from bonsai_mlx.registry import cpu_tiers

log = logging.getLogger(__name__)

# The members of Config that `info --json` gives. The others are not public.
_CONFIG_KEYS = [
    "architecture", "layers", "hidden", "feed_forward", "heads", "kv_heads", "head_dim",
    "vocabulary", "context", "tied", "draft_layer",
]  # fmt: skip


@dataclass(frozen=True)
class TowerDescription:
    """A vision tower. Each field is a documented key of the JSON."""

    path: Path
    size: int
    blocks: int
    width: int


@dataclass(frozen=True)
class Description:
    """A model, and whether it fits this machine. Each field is a documented key of the JSON."""

    name: str
    path: Path | None
    repo: str | None
    layout: str  # The commonest of `layouts`.
    layouts: dict[str, int]  # How many matrices are stored in each layout.
    kind: str  # The quant type's label.
    weights: int
    size: int
    bits_per_weight: float
    zero_share: float | None  # In a sample of the layers' matrices.
    config: Config
    hadamard_block: int | None
    state_bytes: int  # Recurrent state, for each sequence.
    kv_bytes_per_token: int
    template: str
    engines: list[str]
    context: int
    memory: int  # Bytes, with a full context.
    fits: bool
    longest_context: int
    cpu_tiers: list[str]
    vision: TowerDescription | None  # If this machine has the tower.

    def as_json(self) -> dict[str, object]:
        return vars(self) | {"config": {key: getattr(self.config, key) for key in _CONFIG_KEYS}}


def describe(settings: LoadSettings) -> Description:
    model = str(settings.model)
    published = _yet_to_download(model)  # If so, a stand-in with its shapes is described.
    drafts = model.lower().endswith(WITH_DRAFT_LAYER)
    checkpoint = (
        published_checkpoint(model, published.shape, published.layout.qtype, drafts)
        if published
        else open_model(settings)
    )

    config = checkpoint.config
    matrices = [spec for spec in config.tensors() if spec.role is not Role.VECTOR]
    layouts = Counter(checkpoint.tensors[spec.name].layout for spec in matrices)
    if published:  # Files differ in how they store their gates and their draft layers.
        layouts = Counter({published.layout.name: layouts[published.layout.qtype.label]})
    layout = layouts.most_common(1)[0][0]
    weights = sum(tensor.weights for tensor in checkpoint.tensors.values())
    size = published.size if published else _stored_size(checkpoint)
    budget = expected_budget(checkpoint, settings)
    context = settings.context or config.context
    usual = "chat, tools, thinking" if config.state.recurrence else "chat, tools"
    return Description(
        name=checkpoint.name,
        path=None if published else checkpoint.path,
        repo=published.repo if published else None,
        layout=layout,
        layouts=dict(layouts),
        kind=checkpoint.qtype.label,
        weights=weights,
        size=size,
        bits_per_weight=8 * size / weights,
        zero_share=None if published else _zero_share(checkpoint),
        config=config,
        hadamard_block=max((r.block for r in checkpoint.rotations.values()), default=None),
        state_bytes=config.state.slot_bytes,
        kv_bytes_per_token=config.state.page_bytes(budget.precision) // PAGE,
        template=usual if published else _template(checkpoint.vocabulary.chat_template),
        engines=_engines(layout, config, bool(published or checkpoint.shards)),
        context=context,
        memory=budget.weights + budget.kv_size(context),
        fits=context <= budget.longest_context,
        longest_context=budget.longest_context,
        cpu_tiers=[f"cpu:{tier}" for tier in cpu_tiers()],
        vision=None if published else _tower(settings, checkpoint),
    )


def _tower(settings: LoadSettings, checkpoint: Checkpoint) -> TowerDescription | None:
    """Describe the tower that --mmproj names, or else the model's own, which is not downloaded."""
    tower = None
    if settings.mmproj:
        with blame("mmproj"):
            tower = open_vision(settings.model, checkpoint, settings.mmproj)
    else:
        try:
            tower = own_tower(settings.model, checkpoint, download=False)
        except ModelError as error:
            log.warning("%s", error)
    if not tower:
        return None
    return TowerDescription(tower.path, tower.size, tower.config.blocks, tower.config.width)


def _yet_to_download(model: str) -> Published | None:
    """Return the catalog's entry if `model` is a short name that is not downloaded."""
    published, address = PUBLISHED.get(model.lower()), address_of(model)
    if not published or not address or on_disk(model):
        return None
    from bonsai_mlx.hub.repos import find_cached

    return None if find_cached(address) else published


def _stored_size(checkpoint: Checkpoint) -> int:
    if checkpoint.shards:
        return sum(shard.stat().st_size for shard in checkpoint.shards)
    return sum(t.stored_size or t.qtype.size(t.weights) for t in checkpoint.tensors.values())


def _zero_share(checkpoint: Checkpoint) -> float:
    """Estimate the share of zero weights from the first 512 rows of up to 16 matrices."""
    names = checkpoint.named(Role.MATRIX)
    samples = [checkpoint.read(name)[:512].floats() for name in names[:: len(names) // 16 + 1]]
    return 1 - sum(map(np.count_nonzero, samples)) / sum(sample.size for sample in samples)


def _template(source: str | None) -> str:
    """List what a chat template can do, judging by the variables that it mentions."""
    if source is None:
        return "none"
    abilities = {"tools": "tools", "enable_thinking": "thinking"}
    return ", ".join(["chat", *(name for sign, name in abilities.items() if sign in source)])


def _engines(layout: str, config: Config, is_gguf: bool) -> list[str]:
    """List the programs that can open the model as it is stored."""
    if is_gguf:
        known = (*blocks.BY_ID.values(), *type42.LAYOUTS.values())
        return engines(next((block for block in known if block.name == layout), None), config)
    others = {"MLX": ["mlx-lm"], "ONNX": ["onnxruntime"]}
    return ["bonsai-mlx", *others.get(layout.split()[0], ["transformers", "mlx-lm"])]
