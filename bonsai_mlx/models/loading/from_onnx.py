"""Opens an ONNX export, with its config.json or genai_config.json, as a Checkpoint."""

from dataclasses import replace
from pathlib import Path

from bonsai_mlx.base.errors import ModelError
from bonsai_mlx.formats.fields import Fields
from bonsai_mlx.formats.onnx.genai import derive_settings
from bonsai_mlx.formats.onnx.tensors import OnnxTensors
from bonsai_mlx.models.loading import from_folder
from bonsai_mlx.models.loading.checkpoint import SAMPLING_KEYS, Checkpoint, sampling_defaults
from bonsai_mlx.models.registry import find_architecture


def read(path: Path, *, tokenizer: Path | None = None) -> Checkpoint:
    export, beside = OnnxTensors(path), path.absolute().parent
    genai = Fields.read(beside / "genai_config.json", optional=True)
    # A folder from onnxruntime-genai stands alone: a config.json above it may be another model's.
    folders = [beside] if genai.values else [beside, beside.parent]
    folder = next((folder for folder in folders if (folder / "config.json").exists()), None)
    if folder:
        settings = from_folder.read_settings(folder)
    elif genai.values:
        find_architecture(genai.section("model").get("type", str), genai.source)
        settings = derive_settings(genai, export.graph)
    else:
        raise ModelError(
            f"{beside} has no config.json or genai_config.json for {path.name}. "
            "Copy in config.json from the checkpoint that it was exported from."
        )

    # The graph says whether the model is tied, since a quantizer may round the head alone.
    config = replace(from_folder.read_config(settings), tied=export.tied)
    stored = export.tensors(
        hidden=config.hidden,
        queries=config.heads * config.head_dim,
        keys=config.kv_heads * config.head_dim,
        feed_forward=config.feed_forward,
    )
    checkpoint = from_folder.assemble(path, config, settings, dict(stored), tokenizer)
    return checkpoint if folder else _with_generation_settings(checkpoint, genai)


def _with_generation_settings(checkpoint: Checkpoint, genai: Fields) -> Checkpoint:
    """Add the end tokens and sampling defaults that genai_config.json holds."""
    vocabulary, search = checkpoint.vocabulary, genai.section("search")
    listed = genai.section("model").token_ids("eos_token_id", len(vocabulary.tokens))
    ends = vocabulary.end_ids + listed
    # Without do_sample, the numbers beside it are the exporter's fillers, not the model's.
    keys = {name: name for name in SAMPLING_KEYS if search.find("do_sample", bool)}
    return replace(
        checkpoint,
        vocabulary=replace(vocabulary, end_ids=list(dict.fromkeys(ends))),
        sampling={**sampling_defaults(search, keys), **checkpoint.sampling},
    )
