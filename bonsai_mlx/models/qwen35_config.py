"""Qwen3.5's config, and how config.json, GGUF keys and folders of tensors spell it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path
from typing import ClassVar, Self

import numpy as np

from bonsai_mlx.backends.state import DELTA_HEAD, TAPS
from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.base.errors import ModelError
from bonsai_mlx.formats import hadamard
from bonsai_mlx.formats.fields import Fields
from bonsai_mlx.formats.matrix import Matrix, QuantType, Tensor
from bonsai_mlx.models import qwen35_chat
from bonsai_mlx.models.config import Config
from bonsai_mlx.models.rope import DECIMAL_CONTEXT

_NAME = "qwen35"
_USUAL_INTERVAL = 4  # Every fourth layer has attention.
_PREFIXES = {"model.language_model.": "model.", "language_model.": ""}
_VISION = ("model.visual.", "vision_tower.")


@dataclass(frozen=True, kw_only=True)
class HybridConfig(Config):
    """The settings of a model that mixes DeltaNet layers with attention layers."""

    recurrent: tuple[bool, ...] = ()  # For each layer, whether it is a DeltaNet.
    key_heads: int = 1
    value_heads: int = 1
    non_rope_dims: int = 0  # How many of a head's last values get no RoPE.
    # Value heads are held in Hugging Face's order, unless a rotation has fixed them in GGUF's.
    cyclic_heads: bool = False

    usual_pre_tokenizer: ClassVar[str | None] = "qwen35"
    turn_markers = qwen35_chat.TURN_MARKERS
    sampling_defaults = qwen35_chat.sampling_defaults

    @property
    def rope_dims(self) -> int:
        return self.head_dim - self.non_rope_dims

    @classmethod
    def usual_head_dim(cls, hidden: int, heads: int, shapes: Mapping[str, Sequence[int]]) -> int:
        return 256

    @classmethod
    def from_json(cls, fields: Fields) -> Self:
        text = fields.section("text_config") if "text_config" in fields.values else fields
        text.require({"attn_output_gate": True, "linear_conv_kernel_dim": TAPS})
        text.require({"linear_key_head_dim": DELTA_HEAD, "linear_value_head_dim": DELTA_HEAD})
        if text.find("output_gate_type", str) != "silu":  # Two names for a DeltaNet's gate.
            text.require({"output_gate_type": "swish"})
        key, rope = "partial_rotary_factor", text.section("rope_parameters")
        share = rope.get(key, float, text.get(key, float, 0.25))
        rest = {key: None, "rope_parameters": {**rope.values, key: None}, "model_type": _NAME}
        config = super().from_json(Fields({**text.values, **rest}, fields.source))
        types = text.items("layer_types", str, [])
        if others := set(types) - {"full_attention", "linear_attention"}:
            raise ModelError(f"{fields.source} has {min(others)!r:.40} layers: not supported.")
        config = replace(
            config,
            tied=config.tied or fields.get("tie_word_embeddings", bool, False),
            recurrent=tuple(name == "linear_attention" for name in types),
            key_heads=text.get("linear_num_key_heads", int),
            value_heads=text.get("linear_num_value_heads", int),
            non_rope_dims=config.head_dim - int(config.head_dim * share if 0 < share <= 1 else 0),
        )
        interval = text.get("full_attention_interval", int, _USUAL_INTERVAL)
        return config._completed(interval, fields.source)

    @classmethod
    def from_gguf(cls, fields: Fields, shapes: Mapping[str, Sequence[int]]) -> Self:
        ssm, rope_key = f"{_NAME}.ssm", f"{_NAME}.rope.dimension_count"
        keys, heads = (fields.get(f"{ssm}.{key}", int) for key in ("group_count", "time_step_rank"))
        sizes = {"conv_kernel": TAPS, "state_size": DELTA_HEAD, "inner_size": heads * DELTA_HEAD}
        fields.require({f"{ssm}.{key}": size for key, size in sizes.items()})
        drafts = fields.get(f"{_NAME}.nextn_predict_layers", int, 0)
        if drafts not in (0, 1):
            raise ModelError(f"{fields.source} has {drafts} draft layers; only one is supported.")
        config = super().from_gguf(Fields({**fields.values, rope_key: None}, fields.source), shapes)
        layers = config.layers - drafts
        # A rotated matrix's columns keep their order, and the heads that feed them must follow.
        rotated = fields.items(f"{hadamard.PREFIX}weight_names", str, [])
        fixed = any(name.endswith("ssm_out.weight") for name in rotated)
        grouped = keys in (1, heads) or fields.get(hadamard.GROUPED_HEADS, bool, False)
        config = replace(
            config,
            layers=layers,
            draft_layer=bool(drafts),
            recurrent=tuple(fields.items(f"{_NAME}.attention.recurrent_layers", bool, [])[:layers]),
            key_heads=keys,
            value_heads=heads,
            non_rope_dims=config.head_dim - fields.get(rope_key, int, config.head_dim),
            cyclic_heads=fixed and not grouped,
        )
        interval = fields.get(f"{_NAME}.full_attention_interval", int, _USUAL_INTERVAL)
        return config._completed(interval, fields.source)

    def to_gguf(self) -> dict[str, object]:
        pairs, recurrent = self.rope_dims // 2, self.recurrent[: self.layers]
        keys: dict[str, object] = {
            "block_count": self.layers + int(self.draft_layer),
            "rope.dimension_sections": [*(len(range(axis, pairs, 3)) for axis in range(3)), 0],
            "ssm.conv_kernel": TAPS,
            "ssm.state_size": DELTA_HEAD,
            "ssm.group_count": self.key_heads,
            "ssm.time_step_rank": self.value_heads,
            "ssm.inner_size": self.value_heads * DELTA_HEAD,
        }
        interval = (*recurrent, False).index(False) + 1
        if recurrent == recurrent_layers(interval, self.layers):
            keys["full_attention_interval"] = interval
        else:
            draft = [False] if self.draft_layer else []
            keys["attention.recurrent_layers"] = [*recurrent, *draft]
        if self.draft_layer:
            keys["nextn_predict_layers"] = 1
        return super().to_gguf() | {f"{_NAME}.{key}": value for key, value in keys.items()}

    @staticmethod
    def usual_name(name: str) -> str | None:
        for prefix, usual in _PREFIXES.items():
            if name.startswith(prefix):
                name = usual + name.removeprefix(prefix)
        return None if name.startswith(_VISION) else name

    def as_held(self, stored: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Convert Hugging Face's or MLX's tensors to a GGUF's conventions.

        Hugging Face stores most gains minus one, and MLX does not. The only sign of which wrote a
        folder is the order of the convolution's axes.
        """
        less_one = not any(t.shape[1:] == (TAPS, 1) for t in stored.values())
        # An MLX pack's draft layer may be a copy of Hugging Face's. A wrong guess only costs speed.
        sample = stored.get("mtp.pre_fc_norm_embedding.weight")
        draft_less_one = less_one or bool(sample and np.median(sample.read().floats()) < 0.1)
        held = dict(stored)
        for name, tensor in stored.items():
            shifted = draft_less_one if name.startswith("mtp.") else less_one
            if name.endswith("conv1d.weight") and tensor.shape[1:] in ((1, TAPS), (TAPS, 1)):
                held[name] = _mapped(tensor, lambda x: x.reshape(-1, TAPS), (tensor.shape[0], TAPS))
            elif name.endswith("A_log"):
                held[name] = _mapped(tensor, _decay_rates, tensor.shape)
            elif shifted and "norm" in name and "linear_attn" not in name:
                held[name] = _mapped(tensor, lambda x: x + 1, tensor.shape)
        return held

    def _completed(self, interval: int, source: Path) -> Self:
        """Check the config. If the file did not list the layers' types, `interval` gives them."""
        self.check(source)
        keys, heads, listed = self.key_heads, self.value_heads, len(self.recurrent)
        shared = 0 < keys <= heads <= 4096 and heads % keys == 0
        dims = self.rope_dims
        for supported, what in (
            (interval > 0, f"attention every {interval} layers"),
            (listed in (0, self.layers), f"{listed} layer types for {self.layers} layers"),
            (shared, f"{heads} value heads for {keys} key heads"),
            (dims in range(2, self.head_dim + 1, 2), f"RoPE on {dims} values a head"),
            (not self.rope_divisors, "Llama 3's RoPE scaling"),
        ):
            if not supported:
                raise ModelError(f"{source} has {what}, which is not supported.")
        return replace(self, recurrent=self.recurrent or recurrent_layers(interval, self.layers))


def recurrent_layers(interval: int, layers: int) -> tuple[bool, ...]:
    """Which layers are DeltaNets, if each `interval`-th has attention."""
    return tuple((n + 1) % interval != 0 for n in range(layers))


def _mapped(tensor: Tensor, change: Callable[[Floats], Floats], shape: tuple[int, ...]) -> Tensor:
    """Return a tensor whose values go through `change` when they are read."""

    def read() -> Matrix:
        with np.errstate(all="ignore"):  # The Checkpoint refuses what is not finite.
            return Matrix.dense(change(tensor.read().floats()))

    return replace(tensor, shape=shape, qtype=QuantType.F32, read=read)


def _decay_rates(logarithms: Floats) -> Floats:
    """Return -exp(logarithms) without libm, whose last bits differ between systems."""
    powers = np.clip(logarithms, -200, 200).ravel().tolist()
    return np.array([[-float(Decimal(x).exp(DECIMAL_CONTEXT)) for x in powers]]).astype(np.float32)
