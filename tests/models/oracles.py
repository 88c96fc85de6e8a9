"""The models in transformers that our forward passes are compared with."""

import numpy as np
import torch
from transformers import AutoModelForCausalLM, Qwen3_5ForCausalLM, Qwen3_5TextConfig

from tests.helpers import token_ids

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
