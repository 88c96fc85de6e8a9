"""A small vision tower as an mmproj, an MLX pack and a Hugging Face folder, by none of our code."""

import json

import gguf
import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

from bonsai_mlx.formats.matrix import QuantType
from bonsai_mlx.models.vision_config import VisionConfig
from tests import checkpoints
from tests.hybrids import Hybrid
from tests.random_vision import random_tower

SEEING = checkpoints.ROOT / "tests" / "toy_vision.gguf"
CONFIG = VisionConfig(blocks=1, width=64, feed_forward=80, heads=2, output=128, table_side=3)
KERNEL = "v.patch_embd.weight"
IN_FOLDER = {
    "v.blk.": "blocks.",
    ".ln": ".norm",
    "attn_qkv": "attn.qkv",
    "attn_out": "attn.proj",
    "ffn_up": "mlp.linear_fc1",
    "ffn_down": "mlp.linear_fc2",
    "v.patch_embd": "patch_embed.proj",
    "v.position_embd": "pos_embed",
    "v.post_ln": "merger.norm",
    "mm.0": "merger.linear_fc1",
    "mm.2": "merger.linear_fc2",
}


def weights(seed=0, config=CONFIG):
    """By their names and shapes in an mmproj. Each is exact in every float type."""
    arrays = {}
    for name, matrix in random_tower(config, QuantType.F32, seed).items():
        values = np.round(matrix.data * 128).clip(-255, 255) / 128
        kernel = name.startswith(KERNEL)
        arrays[name] = values.reshape(-1, 3, 16, 16) if kernel else values.squeeze()
    return arrays


def is_matrix(name, values):
    return values.ndim == 2 and "position" not in name


def write_mmproj(path, tensors=None, layout="F32", config=CONFIG, **keys):
    """`keys`, which follow `clip.`, change or, with None, remove keys."""
    writer, kind = gguf.GGUFWriter(path, "clip"), gguf.GGMLQuantizationType[layout]
    usual = {
        "projector_type": "qwen3vl_merger",
        "vision.block_count": config.blocks,
        "vision.embedding_length": config.width,
        "vision.feed_forward_length": config.feed_forward,
        "vision.attention.head_count": config.heads,
        "vision.attention.layer_norm_epsilon": 1e-6,
        "vision.projection_dim": config.output,
        "vision.patch_size": 16,
        "vision.image_size": 16 * config.table_side,
        "vision.image_mean": [0.5] * 3,
        "vision.image_std": [0.5] * 3,
        "vision.is_deepstack_layers": [False] * config.blocks,
    }
    for key, value in (usual | keys).items():
        if value is not None:
            writer.add_key_value(f"clip.{key}", value, gguf.GGUFValueType.get_type(value))
    for name, values in (tensors or weights(config=config)).items():
        if not is_matrix(name, values):
            writer.add_tensor(name, values)
        elif values.shape[1] % gguf.GGML_QUANT_SIZES[kind][0]:
            writer.add_tensor(name, values.astype(np.float16))
        else:
            writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
    checkpoints.finish(writer)
    return path


def write_folder(folder, tensors=None, *, mlx=False, edit=None, **vision):
    """A hybrid with a tower. `edit` may change the settings and tensors before they are written."""
    Hybrid().write_pack(folder) if mlx else Hybrid().write_folder(folder, "model.language_model.")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|image_pad|>"])
    tokenizer.save(str(folder / "tokenizer.json"))

    tower, stored = dict(tensors or weights()), load_file(folder / "model.safetensors")
    kernels = np.stack([tower[KERNEL], tower.pop(f"{KERNEL}.1")], axis=2)
    tower[KERNEL] = kernels.transpose(0, 2, 3, 4, 1) if mlx else kernels
    prefix, dtype = ("vision_tower.", np.float16) if mlx else ("model.visual.", np.float32)
    for name, values in tower.items():
        for ours, theirs in IN_FOLDER.items():
            name = name.replace(ours, theirs)
        stored[prefix + name] = values.astype(dtype, order="C")

    settings = json.loads((folder / "config.json").read_text())
    settings["vision_config"] = {
        "depth": CONFIG.blocks,
        "hidden_size": CONFIG.width,
        "intermediate_size": CONFIG.feed_forward,
        "num_heads": CONFIG.heads,
        "out_hidden_size": CONFIG.output,
        "patch_size": 16,
        "num_position_embeddings": CONFIG.table_side**2,
    } | vision
    if edit:
        edit(settings, stored)
    (folder / "config.json").write_text(json.dumps(settings))
    save_file(stored, folder / "model.safetensors")
    return folder
