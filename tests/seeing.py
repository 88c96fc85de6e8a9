"""A random hybrid that takes images, as the two files that a user would have."""

from dataclasses import replace

import gguf
import numpy as np

from bonsai_mlx.convert.converter import write_gguf
from bonsai_mlx.formats.vocabulary import CONTROL
from bonsai_mlx.models.loading.vision_checkpoint import tensor_specs
from bonsai_mlx.models.loading.vision_formats import mmproj_keys
from bonsai_mlx.models.vision_config import VisionConfig
from tests import checkpoints
from tests.random_hybrid import CONFIG, random_hybrid, tokens

MARKERS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
TOWER = VisionConfig(1, width=64, feed_forward=64, heads=1, output=CONFIG.hidden, table_side=6)
# Goes before a template for text, and spells out each message's parts as Qwen3.5's templates do.
SPELL_PARTS = """
{%- set spelled = namespace(messages=[]) %}
{%- for message in messages %}
    {%- set content %}
        {{- message.content if message.content is string }}
        {%- for part in message.content if part is mapping %}
            {{- '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' }}
            {{- part.text if part.type == 'text' }}
        {%- endfor %}
    {%- endset %}
    {%- set spelled.messages = spelled.messages + [dict(message, content=content)] %}
{%- endfor %}
{%- set messages = spelled.messages -%}
"""
TEMPLATE = SPELL_PARTS + (checkpoints.ROOT / "tests/hybrid_template.jinja").read_text()


def vocabulary(template=TEMPLATE):
    plain = tokens()
    types = [*plain.types, *[CONTROL] * len(MARKERS)]
    return replace(plain, tokens=[*plain.tokens, *MARKERS], types=types, chat_template=template)


def write_model(folder):
    """Write a model, and its tower beside it. Return the model's path."""
    own, path = vocabulary(), folder / "seeing.gguf"
    write_gguf(replace(random_hybrid(vocabulary=len(own.tokens)), vocabulary=own), path, "pq2_0")
    write_tower(folder / "seeing-mmproj-F32.gguf")
    return path


def write_tower(path, seed=0):
    rng, keys = np.random.default_rng(seed), mmproj_keys(TOWER)
    writer = gguf.GGUFWriter(path, keys.pop("general.architecture"))
    for key, value in keys.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for spec in tensor_specs(TOWER):
        writer.add_tensor(spec.name, rng.normal(0, 0.2, spec.shape).astype(np.float32))
    checkpoints.finish(writer)
    return path
