"""Tiny image models in the published layout, and the same weights in diffusers.

The tensors' names and shapes are ours, and the oracle's strict loading is what checks them.
"""

import json
import math
from functools import cache

import ml_dtypes
import mlx.core as mx
import numpy as np
from safetensors.numpy import save_file

from bonsai_mlx.image.decoder import VaeConfig
from bonsai_mlx.models.flux2 import Flux2Config
from tests import checkpoints

BLOCKS, TEXT, WEIGHTS = (
    "transformer-packed-mflux",
    "text_encoder-mlx-4bit",
    "diffusion_pytorch_model.safetensors",
)
ENCODER = checkpoints.CONFIG | {
    "num_hidden_layers": 28,  # transformers normalizes the last layer's states.
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "rope_theta": 1e6,
    "rope_scaling": None,
}
TRANSFORMER = {
    "num_attention_heads": 2,
    "num_layers": 2,
    "num_single_layers": 2,
    "joint_attention_dim": 3 * ENCODER["hidden_size"],
    "guidance_embeds": False,
}
VAE = {"block_out_channels": [32, 64, 64, 96]}
UNREAD = [5, 100, 201]  # Channels for which the ternary transformer has only zeros.


def bfloat16(values):
    return np.asarray(values).astype(ml_dtypes.bfloat16)


def _drawn(shapes, rng):
    """Gains above 1 sharpen attention, so that a wrong position shows."""

    def draw(name, shape):
        if len(shape) > 1:
            return rng.normal(size=shape) / math.sqrt(math.prod(shape[1:]))
        if name.endswith(("bias", "mean")):
            return rng.normal(size=shape) / 5
        return rng.uniform(0.5, 1.5, shape) + 0.5 * ("attn" in name) + 2 * ("var" in name)

    return {name: bfloat16(draw(name, shape)) for name, shape in shapes.items()}


def packed(name, codes, scales, biases, bits):
    """Return the three tensors that a file has, and the one that they stand for."""
    words = codes.reshape(len(codes), -1, 32 // bits) << np.arange(0, 32, bits)
    module, values = name.removesuffix("weight"), codes.reshape(*scales.shape, -1)
    values = values * scales.astype("f4")[..., None] + biases.astype("f4")[..., None]
    stored = {
        name: words.sum(-1).astype("u4"),
        module + "scales": scales,
        module + "biases": biases,
    }
    return stored, values.reshape(codes.shape).astype("f4")


def _transformer(bits, rng):
    plain = _drawn(Flux2Config(*list(TRANSFORMER.values())[:4]).shapes(), rng)
    plain["proj_out.weight"][:, UNREAD] = 0
    stored = dict(plain)
    for name, weight in plain.items():
        if "blocks" in name and weight.ndim == 2:
            rows, columns = weight.shape
            scales = bfloat16(rng.uniform(1, 2, (rows, columns // 128)) / math.sqrt(columns))
            codes = rng.integers(bits + 1, size=weight.shape)
            codes[:, UNREAD] = 1
            tensors, plain[name] = packed(name, codes, scales, bfloat16(scales * -bits / 2), bits)
            stored |= tensors
    return stored, plain


@cache
def _encoder():
    """MLX's own quantizer gives scales of either sign, and biases that are free."""
    plain, stored = checkpoints.random_weights("dense", ENCODER), {}
    for name, weight in plain.items():
        stored[name] = bfloat16(weight)
        if weight.ndim == 2:
            words, scales, biases = map(np.array, mx.quantize(mx.array(weight), 64, 4))
            codes = (words[..., None] >> np.arange(0, 32, 4) & 15).reshape(weight.shape)
            tensors, plain[name] = packed(name, codes, bfloat16(scales), bfloat16(biases), 4)
            stored |= tensors
    return stored, plain


def write_pack(folder, bits=2):
    """Return each part's weights as floats."""
    rng = np.random.default_rng(bits)
    blocks, plain_blocks = _transformer(bits, rng)
    vae = _drawn(VaeConfig(tuple(VAE["block_out_channels"])).shapes(), rng)
    vae["decoder.conv_out.weight"] *= bfloat16(0.5)  # Or many pixels would be clipped.
    packing = {"format": "mlx-packed-affine", "bits": bits, "group_size": 128}
    files = {
        "model_index.json": {"_class_name": "Flux2KleinPipeline"},
        f"{BLOCKS}/config.json": TRANSFORMER,
        f"{BLOCKS}/quantization_config.json": packing,
        f"{BLOCKS}/{WEIGHTS}": blocks,
        f"{TEXT}/config.json": ENCODER | {"quantization": {"bits": 4, "group_size": 64}},
        f"{TEXT}/model.safetensors": _encoder()[0],
        "vae/config.json": VAE,
        f"vae/{WEIGHTS}": vae | {"bn.num_batches_tracked": np.array(7)},
        "tokenizer/tokenizer.json": json.loads(checkpoints.tokenizer().to_str()),
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".json"):
            (folder / name).write_text(json.dumps(content))
        else:
            save_file(content, folder / name)
    return _encoder()[1], plain_blocks, vae


def oracle(weights):
    """Return a function from a request to diffusers' last latents, and its picture."""
    import diffusers
    import torch
    import transformers

    settings = {key: value for key, value in ENCODER.items() if key != "model_type"}
    encoder = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**settings))
    transformer = diffusers.Flux2Transformer2DModel(**TRANSFORMER)
    vae = diffusers.AutoencoderKLFlux2(**VAE)
    for module, tensors in zip((encoder, transformer, vae), weights, strict=True):
        state = {name: torch.tensor(values.astype("f4")) for name, values in tensors.items()}
        missing, unexpected = module.eval().load_state_dict(state, strict=False)
        assert not unexpected
        assert all(
            name.startswith(("lm_head", "encoder.", "quant_conv", "bn.num")) for name in missing
        )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=checkpoints.tokenizer(),
        pad_token="<|endoftext|>",
        chat_template=(checkpoints.ROOT / "tests/template.jinja").read_text(),
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3, use_dynamic_shifting=True)
    pipeline = diffusers.Flux2KleinPipeline(scheduler, vae, encoder, tokenizer, transformer, True)
    pipeline.set_progress_bar_config(disable=True)

    def paint(prompt, seed, steps, width, height):
        noise = mx.random.normal((1, 128, height // 16, width // 16), key=mx.random.key(seed))
        seen = {}
        (picture,) = pipeline(
            prompt=prompt,
            latents=torch.tensor(np.array(noise)),
            guidance_scale=1,
            num_inference_steps=steps,
            width=width,
            height=height,
            callback_on_step_end=lambda *given: seen.update(given[-1]) or {},
        ).images
        return seen["latents"].numpy().reshape(height // 16, width // 16, 128), picture

    return paint


def decibels(a, b):
    """The peak signal-to-noise ratio of two pictures."""
    return 10 * math.log10(255**2 / max(np.mean((np.asarray(a, float) - np.asarray(b)) ** 2), 1e-9))


def relative_error(found, expected):
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
