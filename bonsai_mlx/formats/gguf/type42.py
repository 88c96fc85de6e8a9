"""Detects which of three ternary layouts a GGUF means by tensor type 42."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from bonsai_mlx.base.errors import ModelError
from bonsai_mlx.formats.gguf.blocks import Q2_0, Q2_0_LEGACY, TQ2_0_G128, BlockLayout
from bonsai_mlx.formats.gguf.header import GgufHeader, TensorInfo
from bonsai_mlx.formats.matrix import has_code_three

TYPE_ID = 42
LAYOUTS = {layout.name.lower(): layout for layout in (Q2_0, Q2_0_LEGACY, TQ2_0_G128)}

# OxiBonsai up to 0.2.3 writes the first key, and later versions the second.
OXIBONSAI_MARKERS = dict.fromkeys(
    ("general.quantization_version", "oxibonsai.quant_format"), "TQ2_0_G128"
)


def detect(shards: Sequence[GgufHeader], override: str | None) -> BlockLayout:
    """Decide by the tensors' extents, then by OxiBonsai's markers, then by the bytes themselves."""
    header, holders = shards[0], [shard for shard in shards if _entries(shard)]
    layouts = [each for each in LAYOUTS.values() if all(_fits(shard, each) for shard in holders)]
    if not layouts:
        raise ModelError(f"{header.path} is damaged: its ternary tensors fit no known layout.")
    if override:
        if LAYOUTS[override] not in layouts:
            raise ModelError(
                f"The tensors of {header.path} do not fit --layout {override}.", options=["layout"]
            )
        return LAYOUTS[override]
    if len(layouts) == 1:
        return layouts[0]
    marked = any(header.fields.values.get(key) == mark for key, mark in OXIBONSAI_MARKERS.items())
    if marked and TQ2_0_G128 in layouts:
        return TQ2_0_G128

    whole = [each for each in layouts if all(_spare_bytes(shard, each) >= 0 for shard in holders)]
    if not whole:  # A file is cut short, and the caller will tell by how much.
        return min(layouts, key=lambda layout: layout.block_bytes / layout.group)
    placed = [(shard, entry) for shard in holders for entry in _entries(shard)]
    sample = placed[:: max(1, len(placed) // 8)]
    plausible = [
        each for each in whole if all(_plausible(shard, entry, each) for shard, entry in sample)
    ]
    if len(plausible) != 1:
        raise ModelError(
            f"Cannot tell which ternary layout {header.path} uses; it may be damaged. If you know, "
            f"name it with --layout {' or '.join(layout.name.lower() for layout in layouts)}."
        )
    return plausible[0]


def _entries(header: GgufHeader) -> list[TensorInfo]:
    return [entry for entry in header.entries if entry.type_id == TYPE_ID]


def _spare_bytes(header: GgufHeader, layout: BlockLayout) -> int:
    """How many bytes of the file follow its last ternary tensor."""
    last = max(_entries(header), key=lambda entry: entry.offset)
    return header.file.size - header.data_start - last.offset - layout.size(last.weights)


def _fits(header: GgufHeader, layout: BlockLayout) -> bool:
    """Whether, in this layout, each ternary tensor ends just where the next tensor starts."""
    offsets = sorted(entry.offset for entry in header.entries)
    following = dict(pairwise(offsets))
    for entry in _entries(header):
        if entry.shape[-1] % layout.group:
            return False
        end = entry.offset + layout.size(entry.weights)
        if not 0 <= following.get(entry.offset, end) - end < header.alignment:
            return False
    return True


def _plausible(header: GgufHeader, entry: TensorInfo, layout: BlockLayout) -> bool:
    """Whether a tensor's first blocks look ternary. A wrong layout gives code 3 or bad scales."""
    size = min(layout.size(entry.weights), 1024 * layout.block_bytes)
    raw = header.file.bytes(header.data_start + entry.offset, size)
    codes, scales = layout.split(raw.reshape(-1, layout.block_bytes))
    return not has_code_three(codes) and bool(np.all(np.isfinite(scales) & (scales >= 0)))
