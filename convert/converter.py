"""Converts a Checkpoint to a GGUF, one tensor at a time."""

import logging
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from bonsai_mlx.base.checks import check_choice, check_path
from bonsai_mlx.base.errors import BonsaiError, InputError, ModelError
from bonsai_mlx.base.files import atomic_write, format_size
from bonsai_mlx.convert import mmproj
from bonsai_mlx.convert.targets import TARGETS, engines
from bonsai_mlx.convert.writer import GgufWriter
from bonsai_mlx.formats import hadamard, pooling, quantize, tower_names, vocabulary
from bonsai_mlx.formats.gguf import blocks, type42
from bonsai_mlx.formats.gguf.blocks import BlockLayout
from bonsai_mlx.formats.gguf.header import MAGIC
from bonsai_mlx.formats.matrix import Matrix, QuantType, Rounding
from bonsai_mlx.hub.sources import Source
from bonsai_mlx.models.architecture import Role, TensorSpec
from bonsai_mlx.models.config import ROPE_DIVISORS
from bonsai_mlx.models.loading.approximation import Approximation, ApproximationTally
from bonsai_mlx.models.loading.checkpoint import HEADLESS_KEY, SAMPLING_KEYS, Checkpoint
from bonsai_mlx.models.loading.opening import open_checkpoint
from bonsai_mlx.models.loading.vision import own_tower
from bonsai_mlx.models.loading.vision_checkpoint import VisionCheckpoint
from bonsai_mlx.models.published_shapes import published_yarn

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Report:
    """What a conversion wrote."""

    path: Path
    quant: str
    engines: list[str]  # The programs that can open the file.
    size: int = 0
    bits_per_weight: float = 0
    tensors: int = 0
    uneven_groups: int = 0  # Groups whose magnitudes differed by up to 2%. The largest was kept.
    kept: list[str] = field(default_factory=list)  # Matrices that were left in their own type.
    rounded: dict[str, float] = field(default_factory=dict)  # Relative RMS error, by matrix.
    approximated: Approximation | None = None  # What reading the source had rounded already.
    mmproj: Path | None = None  # The vision tower, which lies beside the model.


def convert(
    source: Source,
    out: Source,
    quant: str,
    *,
    lossy: bool = False,
    force: bool = False,
    tokenizer: Source | None = None,
    layout: str | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Report:
    """Write `source` to `out`, whole or not at all. `progress` gets (weights done, total).

    A vision tower goes into an mmproj file beside `out`.
    """
    path = check_path("out", out)
    check_choice("quant", quant, TARGETS)
    _check_absent(path, force)
    checkpoint = open_checkpoint(source, tokenizer=tokenizer, layout=layout)
    tower = _tower_of(source, checkpoint)
    _check_apart(path, checkpoint, tower)
    write_model = partial(write_gguf, checkpoint, path, quant, lossy, progress, force=force)
    beside = path.parent / tower_names.name_beside(path.name, mmproj.LAYOUT.name)
    if not tower:
        if os.path.isfile(beside):
            log.warning("%s is not from this model, but will be taken for its tower.", beside)
        return write_model()
    if os.path.isfile(beside) and beside.samefile(tower.path):  # It is in its place already.
        return replace(write_model(), mmproj=beside)

    _check_absent(beside, force)
    _check_apart(beside, checkpoint, tower)
    with atomic_write(beside, wait=False) as file:  # It appears only once the model has.
        mmproj.write_mmproj(tower, file, checkpoint.title or checkpoint.name)
        file.flush()
        report = write_model()
        _check_absent(beside, force)
    return replace(report, mmproj=beside)


def _tower_of(source: Source, checkpoint: Checkpoint) -> VisionCheckpoint | None:
    """The source's vision tower, if this machine has it. The model is of use without one."""
    try:
        return own_tower(source, checkpoint, download=False)
    except ModelError as error:
        log.warning("No vision tower is written. %s", error)
        return None


def _check_apart(path: Path, checkpoint: Checkpoint, tower: VisionCheckpoint | None) -> None:
    if _is_part_of(checkpoint, path) or (tower and path.is_file() and path.samefile(tower.path)):
        raise InputError(f"{path} is the source, or a part of it. Write to another file.")


def write_gguf(
    checkpoint: Checkpoint,
    path: Path,
    quant: str,
    lossy: bool = False,
    progress: Callable[[int, int], None] | None = None,
    *,
    force: bool = True,
) -> Report:
    """Write a checkpoint that is already open, as `convert` does."""
    target = TARGETS[quant]
    if checkpoint.pooling and not lossy and checkpoint.pooling not in pooling.GGUF_TYPES:
        raise ModelError(
            f"A GGUF cannot name the pooling {checkpoint.pooling!r:.80} of {checkpoint.name}, so "
            "its embeddings would differ. Pass --lossy to convert it without its pooling."
        )
    specs, head_copy = list(checkpoint.config.tensors()), None
    # OxiBonsai wants a head even in a tied model.
    if target is blocks.TQ2_0_G128 and checkpoint.config.tied and not checkpoint.rotations:
        head_copy = replace(checkpoint.config, tied=False).tensor(Role.HEAD)
    shapes = {spec.gguf: spec.shape for spec in (*specs, head_copy) if spec}
    if divisors := checkpoint.config.rope_divisors:
        shapes[ROPE_DIVISORS] = (len(divisors),)
    tally = ApproximationTally(checkpoint.tensors)
    total = sum(tensor.weights for tensor in checkpoint.tensors.values())
    report = Report(path=path, quant=quant, engines=engines(target, checkpoint.config))

    with atomic_write(path, wait=False) as file:
        _check_absent(path, force)  # Another conversion may have ended in the meantime.
        _check_room(path, target.size(total))
        writer, done = GgufWriter(file, _keys(checkpoint, target), shapes), 0
        if divisors:
            writer.add(ROPE_DIVISORS, blocks.F32, Matrix.dense(np.array([divisors], np.float32)))
        for spec in specs:
            matrix = checkpoint.read(spec.name)
            report.approximated = tally.add(spec.name, matrix) or report.approximated
            if spec.role is Role.VECTOR:
                matrix = matrix.widened(QuantType.F32)
            else:
                matrix = _converted(matrix, spec, target, lossy, report)
            for axis, order in spec.gguf_orders(spec.name in checkpoint.rotations):
                matrix = matrix.reordered(axis, np.array(order))
            stored = target if matrix.qtype is target.qtype else blocks.BY_QTYPE[matrix.qtype]
            writer.add(spec.gguf, stored, matrix)
            if head_copy and spec.role is Role.EMBEDDING:
                writer.add(head_copy.gguf, stored, matrix)
            done += checkpoint.tensors[spec.name].weights
            if progress:
                progress(done, total)
        report.size, report.tensors = file.tell(), len(shapes)
        report.bits_per_weight = 8 * report.size / total
        writer.finish()
        _check_absent(path, force)  # Or another program may have written there.
    return report


def _is_part_of(checkpoint: Checkpoint, path: Path) -> bool:
    """Whether writing to `path` would overwrite a file of the source.

    Beside safetensors or an ONNX graph, every file but a GGUF counts, since any may be needed.
    """
    if not path.is_file():
        return False
    if checkpoint.shards:
        return any(map(path.samefile, checkpoint.shards))
    folder = checkpoint.path if checkpoint.path.is_dir() else checkpoint.path.parent
    if not any(file.is_file() and path.samefile(file) for file in folder.iterdir()):
        return False
    with path.open("rb") as file:
        return path.suffix != ".gguf" and file.read(len(MAGIC)) != MAGIC


def _check_absent(path: Path, force: bool) -> None:
    if os.path.isfile(path) and not force:
        raise InputError(f"{path} already exists. Use --force to replace it.")


def _check_room(path: Path, least: int) -> None:
    free = shutil.disk_usage(Path(os.path.realpath(path)).parent).free
    if free < least:
        raise BonsaiError(
            f"Cannot write {path}: it needs at least {format_size(least)}, "
            f"and the disk has {format_size(free)} free."
        )


def _keys(checkpoint: Checkpoint, target: BlockLayout) -> dict[str, object]:
    keys: dict[str, object] = {
        "general.architecture": checkpoint.config.architecture,
        "general.name": checkpoint.title or checkpoint.name,
        "general.file_type": target.file_type,
        "general.quantization_version": 2,
    }
    if target is blocks.TQ2_0_G128:
        keys |= type42.OXIBONSAI_MARKERS
    keys |= {SAMPLING_KEYS[name]: value for name, value in checkpoint.sampling.items()}
    keys |= checkpoint.config.to_gguf() | _rotation_keys(checkpoint)
    if not checkpoint.config.yarn and published_yarn(checkpoint.config):
        keys[f"{checkpoint.config.architecture}.rope.scaling.type"] = "none"  # Or YaRN comes back.
    if checkpoint.headless:
        keys[HEADLESS_KEY] = True
    keys |= pooling.to_gguf(checkpoint.pooling, checkpoint.config.architecture)
    return keys | vocabulary.to_gguf(checkpoint.vocabulary, checkpoint.config.vocabulary)


def _rotation_keys(checkpoint: Checkpoint) -> dict[str, object]:
    config, rotations = checkpoint.config, checkpoint.rotations
    specs = [spec for spec in config.tensors() if spec.name in rotations]
    return hadamard.to_gguf(
        {spec.gguf: rotations[spec.name] for spec in specs},
        config.tensor(Role.EMBEDDING).gguf,
        config.tied,
        grouped_heads=any(spec.gguf_columns for spec in specs),
    )


def _converted(
    matrix: Matrix, spec: TensorSpec, target: BlockLayout, lossy: bool, report: Report
) -> Matrix:
    """Return a matrix in the target's quant type, or unchanged if its role calls for that.

    Gates and draft layers keep their type. So do an embedding or head that is not low-bit when the
    target is, and a matrix whose rows do not divide into the groups of Q4_0 or Q8_0.
    """
    name, qtype = spec.name, target.qtype
    low_bit = quantize.detect_low_bit(matrix)
    if matrix.qtype is QuantType.TERNARY and qtype is QuantType.BINARY:
        low_bit = quantize.pack_low_bit(matrix.chunks())  # A ternary layout may hold 1-bit weights.
    if low_bit and low_bit.matrix.qtype.bits <= qtype.bits:
        report.uneven_groups += low_bit.uneven_groups
        return low_bit.matrix.widened(qtype)
    if matrix.qtype is qtype:
        return matrix
    unfit = matrix.columns % qtype.group != 0
    ordinary_table = spec.role in (Role.EMBEDDING, Role.HEAD) and not low_bit
    if spec.role in (Role.GATE, Role.DRAFT) or (ordinary_table if qtype.low_bit else unfit):
        if not matrix.rounding.change:  # Else reading has changed its type already.
            report.kept.append(name)
        return matrix
    if unfit:
        raise ModelError(
            f"{name} is not {qtype.label} and cannot be made so: its rows of {matrix.columns:,} "
            f"weights do not divide into groups of {qtype.group}. Use --quant q8_0."
        )

    rounded = quantize.round_to(qtype, matrix)
    report.rounded[name] = error = Rounding.between(matrix, rounded).error
    if qtype.low_bit and not lossy:
        instead = "tq2_0_g128, since it is ternary" if low_bit else "q8_0"
        raise ModelError(
            f"{name} is not {qtype.label}: rounding would change its weights by {error:.1%} (RMS), "
            f"which ruins a model that was not trained for it. Use --quant {instead}, "
            "or pass --lossy to round anyway."
        )
    return rounded
