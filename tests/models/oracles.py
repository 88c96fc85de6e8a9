"""The models in transformers that our forward passes are compared with."""

import numpy as np
import torch
from transformers import (
    AutoModelForCausalLM,
    Qwen3_5Config,
    Qwen3_5ForCausalLM,
    Qwen3_5ForConditionalGeneration,
    Qwen3_5TextConfig,
)

from tests.helpers import token_ids
from tests.towers import IN_FOLDER

LENGTH = 150
# Dense weights differ only by the float16 cache; packed ones by int8 activations too.
TOLERANCE = {"dense": 0.002, "ternary": 0.03, "binary": 0.03}


def error(folder, ours):
    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        expected = oracle(torch.tensor([token_ids(LENGTH)])).logits[0].numpy()
    return np.linalg.norm(ours - expected) / np.linalg.norm(expected)


def unrotated(weights, rotation):
    order = np.arange(rotation.block)
    odd = np.bitwise_count(order[:, None] & order) % 2
    turned = weights.reshape(-1, rotation.block) @ np.where(odd, -1, 1) / rotation.block**0.5
    return turned.reshape(weights.shape) * rotation.signs


def twin(checkpoint):
    c = checkpoint.config
    settings = Qwen3_5TextConfig(
        vocab_size=c.vocabulary,
        hidden_size=c.hidden,
        intermediate_size=c.feed_forward,
        num_hidden_layers=c.layers,
        num_attention_heads=c.heads,
        num_key_value_heads=c.kv_heads,
        head_dim=c.head_dim,
        layer_types=["linear_attention" if r else "full_attention" for r in c.recurrent],
        linear_num_key_heads=c.key_heads,
        linear_num_value_heads=c.value_heads,
        tie_word_embeddings=c.tied,
        rope_parameters={"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    )
    model = Qwen3_5ForCausalLM(settings).eval()
    parameters = dict(model.named_parameters())
    for spec in c.tensors():
        values = checkpoint.read(spec.name).floats()
        if spec.name in checkpoint.rotations:
            values = unrotated(values, checkpoint.rotations[spec.name])
        if spec.name.endswith("_norm") and not spec.name.endswith("ssm_norm"):
            values = values - 1
        if spec.name.endswith("ssm_a"):
            values = np.log(-values)
        parameter = parameters.pop(spec.hugging_face)
        parameter.data = torch.tensor(values, dtype=torch.float32).reshape(parameter.shape)
    assert not parameters
    return model


def seeing_twin(checkpoint, config, tower, pad):
    """As `twin`, with the tower whose tensors are given by their names in an mmproj."""
    text = twin(checkpoint)
    vision = {
        "depth": config.blocks,
        "hidden_size": config.width,
        "intermediate_size": config.feed_forward,
        "num_heads": config.heads,
        "out_hidden_size": config.output,
        "num_position_embeddings": config.table_side**2,
    }
    settings = Qwen3_5Config(text_config=text.config, vision_config=vision, image_token_id=pad)
    model = Qwen3_5ForConditionalGeneration(settings).eval()
    model.model.language_model, model.lm_head = text.model, text.lm_head

    weights = {}
    for name, matrix in tower.items():
        for ours, theirs in IN_FOLDER.items():
            name = name.replace(ours, theirs)
        weights[name] = torch.tensor(matrix.floats())
    kernel = "patch_embed.proj.weight"
    frames = weights[kernel], weights.pop(f"{kernel}.1")
    weights[kernel] = torch.stack([frame.view(config.width, 3, -1) for frame in frames], dim=2)
    for name, parameter in model.model.visual.named_parameters():
        parameter.data = weights.pop(name).reshape(parameter.shape)
    assert not weights
    return model
