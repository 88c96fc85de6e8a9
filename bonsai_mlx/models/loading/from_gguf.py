"""Opens a GGUF file as a Checkpoint."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from pathlib import Path

import numpy as np

from bonsai_mlx.base.errors import ModelError
from bonsai_mlx.formats import hadamard, lora, pooling, vocabulary
from bonsai_mlx.formats.fields import Fields
from bonsai_mlx.formats.gguf.header import read_shards
from bonsai_mlx.formats.gguf.tensors import GgufTensors
from bonsai_mlx.formats.matrix import Matrix, Tensor
from bonsai_mlx.models.architecture import Role, TensorSpec
from bonsai_mlx.models.config import ROPE_DIVISORS, Config
from bonsai_mlx.models.loading import tensor_matching
from bonsai_mlx.models.loading.checkpoint import (
    HEADLESS_KEY,
    SAMPLING_KEYS,
    Checkpoint,
    sampling_defaults,
)
from bonsai_mlx.models.loading.vision_formats import MMPROJ_ARCHITECTURE
from bonsai_mlx.models.registry import find_architecture

_TITLE_PARTS = ("name", "basename", "version", "finetune")


def read(path: Path, *, tokenizer: Path | None = None, layout: str | None = None) -> Checkpoint:
    shards = read_shards(path)
    path, fields, key = shards[0].path, shards[0].fields, attrgetter("gguf")
    lora.refuse_gguf(fields)
    model_type = fields.get("general.architecture", str)
    if model_type == MMPROJ_ARCHITECTURE:
        raise tower_is_no_model(path)
    architecture = find_architecture(model_type, path)
    if fields.find(f"{model_type}.expert_count", int):
        raise ModelError(f"{path} holds a mixture of experts, which bonsai-mlx does not support.")
    file = GgufTensors(shards, layout)
    stored = file.tensors()

    config = architecture.from_gguf(fields, {name: t.shape for name, t in stored.items()})
    if divisors := stored.pop(ROPE_DIVISORS, None):
        config = _with_divisors(config, divisors, path)
    config = tensor_matching.with_vocabulary(config, stored, key, path)
    embedding, head = (config.tensor(role).gguf for role in (Role.EMBEDDING, Role.HEAD))
    # OxiBonsai needs a head even in a tied model, and gets a copy of the embedding.
    if head in stored and not hadamard.in_gguf(fields) and file.are_equal(head, embedding):
        del stored[head]
    config = replace(config, tied=head not in stored)

    if config.draft_layer:
        config, stored = tensor_matching.with_draft_layer(
            config, stored, key, f"blk.{config.layers}."
        )
    rotated = hadamard.from_gguf(fields, stored, embedding, config.tied)
    rotations = tensor_matching.select_rotations(config, rotated, key, path)
    tensors = tensor_matching.select_tensors(config, _unstacked(config, stored, file), key, path)
    for spec in config.tensors():
        for axis, order in spec.gguf_orders(spec.name in rotations):
            tensor = tensors[spec.name]
            tensors[spec.name] = replace(tensor, read=partial(_read_reordered, tensor, axis, order))
    names = (fields.values.get(f"general.{part}") for part in _TITLE_PARTS)
    title = " ".join(name for name in names if isinstance(name, str))
    checkpoint = Checkpoint(
        path,
        config,
        _vocabulary(fields, tokenizer, config),
        tensors,
        sampling_defaults(fields, SAMPLING_KEYS),
        rotations,
        pooling=pooling.from_gguf(fields, config.architecture),
        headless=fields.get(HEADLESS_KEY, bool, False),
        title=title,
        shards=[shard.file.path for shard in shards],
    )
    if fields.values.get(f"{config.architecture}.rope.scaling.type") == "none":
        return checkpoint
    return checkpoint.with_published_yarn(never_stored="llm.block_count" in fields.values)


def tower_is_no_model(source: object) -> ModelError:
    return ModelError(
        f"{source} is an mmproj file: the vision tower that goes beside a language model. "
        "Give --model the language model, and --mmproj this file."
    )


def _with_divisors(config: Config, divisors: Tensor, path: Path) -> Config:
    """Add the RoPE frequency divisors, which a GGUF stores as a tensor, to the config."""
    if divisors.shape != (config.rope_dims // 2,):
        raise ModelError(
            f"{path}: {ROPE_DIVISORS} has shape {list(divisors.shape)}, "
            f"but the model's settings imply {[config.rope_dims // 2]}."
        )
    return replace(config, rope_divisors=tuple(divisors.read().floats()[0].tolist()))


def _unstacked(config: Config, stored: dict[str, Tensor], file: GgufTensors) -> dict[str, Tensor]:
    """Cut apart the matrices that llama.cpp stacks by rows into one tensor.

    A stack of the wrong shape stays whole, for `select_tensors` to refuse.
    """
    stacks: defaultdict[str, dict[int, TensorSpec]] = defaultdict(dict)
    for spec in config.tensors():
        if spec.gguf_stack and spec.gguf not in stored:
            stacks[spec.gguf_stack[0]][spec.gguf_stack[1]] = spec
    stored = dict(stored)
    for name, places in stacks.items():
        parts, first = [spec for _, spec in sorted(places.items())], 0
        shape = sum(spec.shape[0] for spec in parts), parts[0].shape[1]
        if name in stored and stored[name].shape == shape:
            del stored[name]
            for spec in parts:
                stored[spec.gguf] = file.rows(name, first, spec.shape[0])
                first += spec.shape[0]
    return stored


def _read_reordered(tensor: Tensor, axis: int, order: Sequence[int]) -> Matrix:
    return tensor.read().reordered(axis, np.argsort(order))


def _vocabulary(fields: Fields, tokenizer: Path | None, config: Config) -> vocabulary.Vocabulary:
    if tokenizer is None and "tokenizer.ggml.tokens" in fields.values:
        return vocabulary.from_gguf(fields, config.usual_pre_tokenizer)
    beside = fields.source.with_name("tokenizer.json")
    if tokenizer is None and not beside.exists():
        raise ModelError(
            f"{fields.source} holds no tokenizer. Put the model's tokenizer.json beside it, "
            "or name that file with --tokenizer."
        )
    return vocabulary.from_json(tokenizer or beside, config.vocabulary)
