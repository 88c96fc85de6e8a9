"""The conversion itself: one tensor at a time, from a Checkpoint to a GGUF."""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from bonsai_mlx.base.checks import check_choice, check_path
from bonsai_mlx.base.errors import BonsaiError, InputError, ModelError
from bonsai_mlx.base.files import atomic_write, format_size
from bonsai_mlx.convert.targets import TARGETS, engines
from bonsai_mlx.convert.writer import GgufWriter
from bonsai_mlx.formats import hadamard as rotation
from bonsai_mlx.formats import pooling, quantize, vocabulary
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
from bonsai_mlx.models.published import published_yarn


@dataclass(kw_only=True)
class Report:
    """What a conversion wrote."""

    path: Path
    quant: str
    engines: list[str]  # Those that open the file.
    size: int = 0
    bits_per_weight: float = 0
    tensors: int = 0
    uneven_groups: int = 0  # Groups whose magnitudes differed by up to 2%. The largest was kept.
    kept: list[str] = field(default_factory=list)  # Matrices that were left in their own type.
    rounded: dict[str, float] = field(default_factory=dict)  # Each one's relative RMS error.
    approximated: Approximation | None = None  # What reading the source had rounded already.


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
    """Write `source` to `out`, whole or not at all. `progress` gets (weights done, total)."""
    path = check_path("out", out)
    check_choice("quant", quant, TARGETS)
    _check_absent(path, force)
    checkpoint = open_checkpoint(source, tokenizer=tokenizer, layout=layout)
    if _is_part_of(checkpoint, path):
        raise InputError(f"{path} is the source, or a part of it. Write to another file.")
    return write_gguf(checkpoint, path, quant, lossy, progress, force=force)


def write_gguf(
    checkpoint: Checkpoint,
    path: Path,
    quant: str,
    lossy: bool = False,
    progress: Callable[[int, int], None] | None = None,
    *,
    force: bool = True,
) -> Report:
    target = TARGETS[quant]
    if checkpoint.pooling and not lossy and not _pooling_keys(checkpoint):
        raise ModelError(
            f"A GGUF cannot name the pooling {checkpoint.pooling!r:.80} of {checkpoint.name}, so "
            "its embeddings would differ. Pass --lossy to convert it without its pooling."
        )
    specs, copy = list(checkpoint.config.tensors()), None
    # OxiBonsai wants a head even in a tied model.
    if target is blocks.TQ2_0_G128 and checkpoint.config.tied and not checkpoint.rotations:
        copy = replace(checkpoint.config, tied=False).tensor(Role.HEAD)
    shapes = {spec.gguf: spec.shape for spec in (*specs, copy) if spec}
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
            stored = target if matrix.qtype is target.qtype else blocks.BY_KIND[matrix.qtype]
            writer.add(spec.gguf, stored, matrix)
            if copy and spec.role is Role.EMBEDDING:
                writer.add(copy.gguf, stored, matrix)
            done += checkpoint.tensors[spec.name].weights
            if progress:
                progress(done, total)
        report.size, report.tensors = file.tell(), len(shapes)
        report.bits_per_weight = 8 * report.size / total
        writer.finish()
        _check_absent(path, force)  # Or another program may have written there.
    report.kept = [name for name in report.kept if not checkpoint.tensors[name].approximated]
    return report


def _is_part_of(checkpoint: Checkpoint, path: Path) -> bool:
    """Beside safetensors or a graph, every file but a GGUF counts: any of them may be needed."""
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
        keys[f"{checkpoint.config.architecture}.rope.scaling.type"] = "none"  # Or it is restored.
    if checkpoint.headless:
        keys[HEADLESS_KEY] = True
    keys |= _pooling_keys(checkpoint)
    return keys | vocabulary.to_gguf(checkpoint.vocabulary, checkpoint.config.vocabulary)


def _pooling_keys(checkpoint: Checkpoint) -> dict[str, object]:
    return pooling.to_gguf(checkpoint.pooling, checkpoint.config.architecture)


def _rotation_keys(checkpoint: Checkpoint) -> dict[str, object]:
    config, rotations = checkpoint.config, checkpoint.rotations
    specs = [spec for spec in config.tensors() if spec.name in rotations]
    return rotation.to_gguf(
        {spec.gguf: rotations[spec.name] for spec in specs},
        config.tensor(Role.EMBEDDING).gguf,
        config.tied,
        grouped_heads=any(spec.gguf_columns for spec in specs),
    )


def _converted(
    matrix: Matrix, spec: TensorSpec, target: BlockLayout, lossy: bool, report: Report
) -> Matrix:
    name, qtype = spec.name, target.qtype
    recognized = quantize.recognize(matrix)
    if recognized and (exact := _exactly(recognized.matrix, qtype)):
        report.uneven_groups += recognized.uneven_groups
        return exact
    if matrix.qtype is qtype:
        return matrix
    unfit = matrix.columns % qtype.group != 0
    ordinary_table = spec.role in (Role.EMBEDDING, Role.HEAD) and not recognized
    if spec.role in (Role.GATE, Role.DRAFT) or (ordinary_table if qtype.low_bit else unfit):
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
        instead = "tq2_0_g128, since it is ternary" if recognized else "q8_0"
        raise ModelError(
            f"{name} is not {qtype.label}: rounding would change its weights by {error:.1%} (RMS), "
            f"which ruins a model that was not trained for it. Use --quant {instead}, "
            "or pass --lossy to round anyway."
        )
    return rounded


def _exactly(low_bit: Matrix, qtype: QuantType) -> Matrix | None:
    return quantize.as_binary(low_bit) if qtype is QuantType.BINARY else low_bit.widened(qtype)
