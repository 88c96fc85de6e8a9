"""A model's config, and how it is read from config.json or GGUF keys and written to a GGUF."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

from bonsai_mlx.backends.state import StateLayout
from bonsai_mlx.base.errors import ModelError
from bonsai_mlx.formats.fields import Fields
from bonsai_mlx.formats.matrix import Tensor
from bonsai_mlx.models.architecture import LoadedModel, Loader, Role, TensorSpec
from bonsai_mlx.models.rope import Rope, Yarn, llama3_divisors

MAX_HEAD_DIM = 256
MAX_SIZE = 1 << 24
ROPE_DIVISORS = "rope_freqs.weight"  # The tensor in which a GGUF keeps `rope_divisors`.

# Attribute: (GGUF key after the architecture's prefix, config.json key).
_SIZES = {
    "layers": ("block_count", "num_hidden_layers"),
    "hidden": ("embedding_length", "hidden_size"),
    "feed_forward": ("feed_forward_length", "intermediate_size"),
    "heads": ("attention.head_count", "num_attention_heads"),
    "context": ("context_length", "max_position_embeddings"),
}

# Settings that change the forward pass, with the only value that we implement.
_FIXED: dict[str, object] = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "use_sliding_window": False,
    "partial_rotary_factor": 1,
}
_FIXED_IN_YARN: dict[str, object] = {
    "beta_fast": 32,
    "beta_slow": 1,
    "truncate": True,
    "attention_factor": None,
    "mscale_all_dim": None,
}
_FIXED_IN_GGUF: dict[str, object] = {
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_attn_factor": 1,
    "rope.scaling.yarn_beta_fast": 32,
    "rope.scaling.yarn_beta_slow": 1,
    "rope.scaling.yarn_truncate": True,
}


class TurnMarkers(NamedTuple):
    """The markers of a chat template that show where a later prompt may differ from this one."""

    turn_start: str  # The role's name follows.
    tool_result: str  # Shows that a turn in the user's role is not a question.
    before_rewritten: tuple[str, ...]  # Clients may trim or respell what a reply has after these.


@dataclass(frozen=True)
class Config(ABC):
    """A model's shape. Each architecture is a subclass, which may add fields of its own.

    Floats are rounded to float32, so that config.json and GGUF describe the same model.
    """

    architecture: str
    layers: int
    hidden: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    context: int
    tied: bool
    norm_epsilon: float
    rope_base: float
    yarn: Yarn | None = None
    # What each pair's frequency is divided by, as in Llama 3.1.
    rope_divisors: tuple[float, ...] | None = field(default=None, kw_only=True)

    # Whether there is a multi-token prediction layer. `load` then gives a DraftingDecoder.
    draft_layer: bool = field(default=False, kw_only=True)

    # The pre-tokenizer for a GGUF that names none. Set this only if all models of the architecture
    # split text alike, since a wrong guess gives wrong ids unnoticed.
    usual_pre_tokenizer: ClassVar[str | None] = None
    # For a model with recurrent state: the engine places its snapshots by these.
    turn_markers: ClassVar[TurnMarkers | None] = None

    @property
    def rope_dims(self) -> int:
        """How many of a head's first values get RoPE."""
        return self.head_dim

    @property
    @abstractmethod
    def state(self) -> StateLayout: ...

    @abstractmethod
    def tensors(self) -> Iterator[TensorSpec]:
        """List the model's tensors, in the order in which a GGUF is written."""

    @abstractmethod
    def load(self, loader: Loader) -> LoadedModel:
        """Put the weights on a backend, and return the model's passes."""

    def sampling_defaults(
        self, stored: Mapping[str, float], name: str, rotated: bool, thinking: bool | None
    ) -> Mapping[str, float]:
        """Return the model's own sampling settings, given those `stored` in its file.

        `name` and whether its weights are `rotated` tell apart models of one shape. `thinking` is
        whether the prompt leaves the reasoning open, or None if the prompt has no such tag.
        """
        return stored

    def make_rope(self) -> Rope:
        return Rope(self.rope_dims, self.rope_base, self.yarn, self.rope_divisors)

    def tensor(self, role: Role) -> TensorSpec:
        """Return the first tensor that has this role."""
        return next(spec for spec in self.tensors() if spec.role is role)

    @classmethod
    def usual_head_dim(cls, hidden: int, heads: int, shapes: Mapping[str, Sequence[int]]) -> int:
        """The head size for a file that states none. `shapes` are those of a GGUF's tensors."""
        return hidden // heads

    @staticmethod
    def usual_name(name: str) -> str | None:
        """Turn a folder's name for a tensor into the table's, or None if the tensor is unused."""
        return name

    def as_held(self, stored: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Convert a folder's tensors to the shapes and values that the table means."""
        return stored

    @classmethod
    def from_json(cls, fields: Fields) -> Self:
        """Read config.json. The vocabulary is left at 1, for the caller to take from a tensor."""
        sizes: dict[str, Any] = {name: fields.get(key, int) for name, (_, key) in _SIZES.items()}
        rope_key = "rope_scaling" if fields.values.get("rope_scaling") else "rope_parameters"
        rope = fields.section(rope_key)
        fields.require(_FIXED)
        rope.require(_FIXED)
        yarn, scaling = None, rope.find("rope_type", str) or rope.find("type", str)
        if scaling != "llama3" and _is_yarn(scaling, fields.source):
            rope.require(_FIXED_IN_YARN)
            original = rope.get("original_max_position_embeddings", int, sizes["context"])
            yarn = Yarn(_float32(rope.get("factor", float)), original)
        base = rope.find("rope_theta", float) or fields.get("rope_theta", float, 1e4)
        usual_head_dim = cls.usual_head_dim(sizes["hidden"], max(sizes["heads"], 1), {})
        config = cls(
            architecture=fields.get("model_type", str),
            kv_heads=fields.get("num_key_value_heads", int, sizes["heads"]),
            head_dim=fields.get("head_dim", int, usual_head_dim),
            vocabulary=1,
            tied=fields.get("tie_word_embeddings", bool, False),
            norm_epsilon=_float32(fields.get("rms_norm_eps", float, 1e-6)),
            rope_base=_float32(base),
            yarn=yarn,
            **sizes,
        )
        config.check(fields.source)
        if scaling == "llama3":
            divisors = llama3_divisors(rope, config.rope_base, config.head_dim, config.context)
            return replace(config, rope_divisors=divisors)
        return config

    @classmethod
    def from_gguf(cls, fields: Fields, shapes: Mapping[str, Sequence[int]]) -> Self:
        """Read a GGUF's keys. The caller sets `vocabulary` and `tied`, which only tensors show."""
        architecture = fields.get("general.architecture", str)
        # OxiBonsai's older files say "llm" in place of the architecture.
        prefix = architecture
        if "llm.block_count" in fields.values and f"{prefix}.block_count" not in fields.values:
            prefix = "llm"
        sizes: dict[str, Any] = {
            name: fields.get(f"{prefix}.{key}", int) for name, (key, _) in _SIZES.items()
        }
        yarn = None
        if _is_yarn(_gguf_scaling(fields, prefix), fields.source):
            yarn = Yarn(
                _float32(fields.get(f"{prefix}.rope.scaling.factor", float)),
                fields.get(f"{prefix}.rope.scaling.original_context_length", int, sizes["context"]),
            )
        usual_head_dim = cls.usual_head_dim(sizes["hidden"], max(sizes["heads"], 1), shapes)
        head_dim = fields.get(f"{prefix}.attention.key_length", int, usual_head_dim)
        fixed = _FIXED_IN_GGUF | {"rope.dimension_count": head_dim}
        fields.require({f"{prefix}.{key}": value for key, value in fixed.items()})
        config = cls(
            architecture=architecture,
            kv_heads=fields.get(f"{prefix}.attention.head_count_kv", int, sizes["heads"]),
            head_dim=head_dim,
            vocabulary=1,
            tied=False,
            norm_epsilon=_float32(fields.get(f"{prefix}.attention.layer_norm_rms_epsilon", float)),
            rope_base=_float32(fields.get(f"{prefix}.rope.freq_base", float, 1e4)),
            yarn=yarn,
            **sizes,
        )
        config.check(fields.source)
        return config

    def to_gguf(self) -> dict[str, object]:
        keys: dict[str, object] = {key: getattr(self, name) for name, (key, _) in _SIZES.items()}
        keys |= {
            "vocab_size": self.vocabulary,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_dim,
            "attention.value_length": self.head_dim,
            "attention.layer_norm_rms_epsilon": self.norm_epsilon,
            "rope.dimension_count": self.rope_dims,
            "rope.freq_base": self.rope_base,
        }
        if self.yarn:
            keys |= {
                "rope.scaling.type": "yarn",
                "rope.scaling.factor": self.yarn.factor,
                "rope.scaling.original_context_length": self.yarn.original_context,
            }
        return {f"{self.architecture}.{key}": value for key, value in keys.items()}

    def check(self, source: Path) -> None:
        """Raise ModelError for a shape that the kernels cannot run."""
        limits: dict[str, tuple[float, float, float]] = {
            name: (getattr(self, name), 1, MAX_SIZE) for name in (*_SIZES, "kv_heads", "vocabulary")
        }
        limits |= {
            "heads": (self.heads, 1, 4096),
            "layers": (self.layers, 1, 4096),
            "head size": (self.head_dim, 16, MAX_HEAD_DIM),
            "norm epsilon": (self.norm_epsilon, 1e-30, 1),
            "RoPE base": (self.rope_base, 2, 1e30),
        }
        if self.yarn:
            limits["YaRN factor"] = (self.yarn.factor, 1, MAX_SIZE)
            limits["YaRN's original context"] = (self.yarn.original_context, 1, MAX_SIZE)
        for pair, divisor in enumerate(self.rope_divisors or ()):
            limits[f"RoPE divisor {pair}"] = (divisor, 1e-3, 1e38)
        for name, (value, low, high) in limits.items():
            if not low <= value <= high:
                raise ModelError(f"{source}: {name} is {value}, outside {low:,} to {high:,}.")
        if self.heads % self.kv_heads:
            raise ModelError(f"{source}: {self.heads} heads cannot share {self.kv_heads} KV heads.")
        for name in ("head size", "hidden", "feed_forward"):
            if limits[name][0] % 16:
                raise ModelError(f"{source}: {name} is {limits[name][0]}, not a multiple of 16.")


def _float32(value: float) -> float:
    return struct.unpack("f", struct.pack("f", value))[0] if abs(value) < 3e38 else value


def _gguf_scaling(fields: Fields, prefix: str) -> str | None:
    """The type of RoPE scaling. As in llama.cpp, a factor without a type means linear."""
    keys = (f"{prefix}.rope.scaling.factor", f"{prefix}.rope.scale_linear")
    scaled = any(fields.find(key, float) not in (None, 0, 1) for key in keys)
    return fields.find(f"{prefix}.rope.scaling.type", str) or ("linear" if scaled else None)


def _is_yarn(scaling: str | None, source: Path) -> bool:
    """Whether the scaling is YaRN. Raises ModelError for a scaling that we lack."""
    if scaling not in (None, "none", "default", "yarn"):
        raise ModelError(
            f"{source} scales RoPE by {scaling!r}; only YaRN and Llama 3's way are supported."
        )
    return scaling == "yarn"
