"""Qwen3.5, the hybrid: most layers are Gated DeltaNets, and the rest have gated attention."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path
from typing import Any, ClassVar, Generic, Self

import numpy as np

from bonsai_mlx.backends.protocol import (
    Array,
    AttentionSpec,
    DeltaSpec,
    DeltaWeights,
    Input,
    Ops,
    Weight,
)
from bonsai_mlx.backends.state import DELTA_HEAD, TAPS, Recurrence, StateLayout
from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.base.errors import ModelError
from bonsai_mlx.formats import hadamard
from bonsai_mlx.formats.fields import Fields
from bonsai_mlx.formats.matrix import Matrix, QuantType, Tensor
from bonsai_mlx.models import qwen35_chat
from bonsai_mlx.models.architecture import Loader, Role, TensorSpec, in_layer, row
from bonsai_mlx.models.config import Config
from bonsai_mlx.models.decoder import Attention, Block, Decoder, FeedForward, load_ends
from bonsai_mlx.models.mtp import DraftingDecoder, DraftLayer
from bonsai_mlx.models.rope import DECIMAL_CONTEXT

_NAME = "qwen35"
_USUAL_INTERVAL = 4  # Every fourth layer has attention.
_PREFIXES = {"model.language_model.": "model.", "language_model.": ""}
_VISION = ("model.visual.", "vision_tower.")


@dataclass(frozen=True, eq=False)
class DeltaNet(Generic[Array, Weight]):
    """A Gated DeltaNet block: linear attention, with a recurrent state in place of a KV cache."""

    spec: DeltaSpec
    norm: Array
    qkvz: Weight
    gates: Weight  # Never rotated, and often dense.
    weights: DeltaWeights[Array]
    output: Weight

    @classmethod
    def load(cls, loader: Loader, layer: int, spec: DeltaSpec) -> Self:
        attn, ssm = f"blk.{layer}.attn", f"blk.{layer}.ssm"
        small = (loader.vector(f"{ssm}_{name}") for name in ("conv1d", "a", "dt.bias", "norm"))
        return cls(
            spec,
            loader.vector(f"{attn}_norm"),
            loader.matrix(f"{attn}_qkv", f"{attn}_gate"),
            loader.matrix(f"{ssm}_alpha", f"{ssm}_beta"),
            DeltaWeights(*small),
            loader.matrix(f"{ssm}_out"),
        )

    def __call__(self, ops: Ops[Array, Input, Weight], x: Array) -> Array:
        normalized = ops.rms_norm(x, self.norm, self.spec.epsilon)
        qkvz, gates = ops.linear(normalized, self.qkvz), ops.linear(normalized, self.gates)
        return ops.linear(ops.delta_net(qkvz, gates, self.spec, self.weights), self.output, add=x)


@dataclass(frozen=True, kw_only=True)
class Qwen35Config(Config):
    """Qwen3.5's layers and tensors, followed by how config.json, GGUFs and folders spell them."""

    recurrent: tuple[bool, ...] = ()  # For each layer, whether it is a DeltaNet.
    key_heads: int = 1
    value_heads: int = 1
    non_rope_dims: int = 0  # How many of a head's last values get no RoPE.
    # Whether value heads stay in a GGUF's order, because a rotated ssm_out cannot be reordered.
    cyclic_heads: bool = False

    usual_pre_tokenizer: ClassVar[str | None] = "qwen35"
    turn_markers = qwen35_chat.TURN_MARKERS
    sampling_defaults = qwen35_chat.sampling_defaults

    @property
    def rope_dims(self) -> int:
        return self.head_dim - self.non_rope_dims

    @property
    def state(self) -> StateLayout:
        deltas = sum(self.recurrent[: self.layers])
        recurrence = Recurrence(deltas, self.key_heads, self.value_heads) if deltas else None
        kv_layers = self.layers - deltas + int(self.draft_layer)
        return StateLayout(kv_layers, self.kv_heads, self.head_dim, recurrence)

    def load(self, loader: Loader) -> Decoder[Any, Any]:
        embedding, head = load_ends(loader, self.tied, self.norm_epsilon)
        layers = [self._load_layer(loader, n) for n in range(self.layers)]
        if not self.draft_layer:
            return Decoder(embedding, layers, head)
        blocks = self._load_layer(loader, self.layers)
        return DraftingDecoder(embedding, layers, head, DraftLayer.load(loader, self, blocks))

    def _load_layer(self, loader: Loader, n: int) -> tuple[Block, Block]:
        epsilon, delta_nets = self.norm_epsilon, sum(self.recurrent[:n])
        mixer: Block
        if n < self.layers and self.recurrent[n]:
            heads = self.key_heads, self.value_heads
            delta = DeltaSpec(*heads, delta_nets, epsilon, self.cyclic_heads)
            mixer = DeltaNet.load(loader, n, delta)
        else:
            shape = self.heads, self.kv_heads, self.head_dim
            spec = AttentionSpec(*shape, n - delta_nets, epsilon, self.non_rope_dims, gated=True)
            mixer = Attention.load(loader, n, spec)
        return mixer, FeedForward.load(loader, n, epsilon, "post_attention_norm")

    def tensors(self) -> Iterator[TensorSpec]:
        hidden, table = self.hidden, (self.vocabulary, self.hidden)
        yield TensorSpec("token_embd.weight", "model.embed_tokens.weight", table, Role.EMBEDDING)
        for n in range(self.layers):
            mixer = self._delta_net_specs(n) if self.recurrent[n] else self._attention_specs()
            yield from in_layer(n, f"model.layers.{n}", mixer + self._common_specs())
        if self.draft_layer:
            rows = self._attention_specs() + self._common_specs()
            yield from in_layer(self.layers, "mtp.layers.0", rows, Role.DRAFT)
            yield from in_layer(self.layers, "mtp", self._draft_specs(), Role.DRAFT)
        yield TensorSpec("output_norm.weight", "model.norm.weight", (hidden,), Role.VECTOR)
        if not self.tied:
            yield TensorSpec("output.weight", "lm_head.weight", table, Role.HEAD)

    def _common_specs(self) -> list[TensorSpec]:
        hidden, wide = self.hidden, self.feed_forward
        return [
            row("attn_norm.weight", "input_layernorm.weight", (hidden,)),
            row("post_attention_norm.weight", "post_attention_layernorm.weight", (hidden,)),
            row("ffn_gate.weight", "mlp.gate_proj.weight", (wide, hidden)),
            row("ffn_up.weight", "mlp.up_proj.weight", (wide, hidden)),
            row("ffn_down.weight", "mlp.down_proj.weight", (hidden, wide)),
        ]

    def _attention_specs(self) -> list[TensorSpec]:
        hidden, size = self.hidden, self.head_dim
        return [
            row("attn_q.weight", "self_attn.q_proj.weight", (2 * self.heads * size, hidden)),
            row("attn_k.weight", "self_attn.k_proj.weight", (self.kv_heads * size, hidden)),
            row("attn_v.weight", "self_attn.v_proj.weight", (self.kv_heads * size, hidden)),
            row("attn_output.weight", "self_attn.o_proj.weight", (hidden, self.heads * size)),
            row("attn_q_norm.weight", "self_attn.q_norm.weight", (size,)),
            row("attn_k_norm.weight", "self_attn.k_norm.weight", (size,)),
        ]

    def _delta_net_specs(self, layer: int) -> list[TensorSpec]:
        hidden, keys, heads = self.hidden, 2 * self.key_heads, self.value_heads
        channels, values = (keys + heads) * DELTA_HEAD, heads * DELTA_HEAD
        order = self._gguf_heads()
        after_keys = [*range(keys), *(keys + head for head in order)] if order else None
        qkvz, gates = f"blk.{layer}.attn_qkv_gate.weight", f"blk.{layer}.ssm_beta_alpha.weight"
        qkv = {"gguf_rows": after_keys, "gguf_stack": (qkvz, 0)}
        z = {"gguf_rows": order, "gguf_stack": (qkvz, 1)}
        beta = {"role": Role.GATE, "gguf_rows": order, "gguf_stack": (gates, 0)}
        alpha = beta | {"gguf_stack": (gates, 1)}
        taps = {"role": Role.VECTOR, "gguf_rows": after_keys}
        rows = [
            row("attn_qkv.weight", "in_proj_qkv.weight", (channels, hidden), **qkv),
            row("attn_gate.weight", "in_proj_z.weight", (values, hidden), **z),
            row("ssm_alpha.weight", "in_proj_a.weight", (heads, hidden), **alpha),
            row("ssm_beta.weight", "in_proj_b.weight", (heads, hidden), **beta),
            row("ssm_conv1d.weight", "conv1d.weight", (channels, TAPS), **taps),
            row("ssm_a", "A_log", (heads,), gguf_columns=order, highest=0),
            row("ssm_dt.bias", "dt_bias", (heads,), gguf_columns=order),
            row("ssm_norm.weight", "norm.weight", (DELTA_HEAD,)),
            row("ssm_out.weight", "out_proj.weight", (hidden, values), gguf_columns=order),
        ]
        return [spec._replace(hugging_face=f"linear_attn.{spec.hugging_face}") for spec in rows]

    def _gguf_heads(self) -> list[int] | None:
        """The order of the value heads in a GGUF, or None if we hold them in that order.

        Hugging Face groups value heads by their key head, and a GGUF cycles through the key heads.
        """
        keys, each = self.key_heads, self.value_heads // self.key_heads
        if self.cyclic_heads or 1 in (keys, each):
            return None
        return [head % keys * each + head // keys for head in range(self.value_heads)]

    def _draft_specs(self) -> list[TensorSpec]:
        hidden = self.hidden
        return [
            row("nextn.eh_proj.weight", "fc.weight", (hidden, 2 * hidden)),
            row("nextn.enorm.weight", "pre_fc_norm_embedding.weight", (hidden,)),
            row("nextn.hnorm.weight", "pre_fc_norm_hidden.weight", (hidden,)),
            row("nextn.shared_head_norm.weight", "norm.weight", (hidden,)),
        ]

    @classmethod
    def usual_head_dim(cls, hidden: int, heads: int, shapes: Mapping[str, Sequence[int]]) -> int:
        return 256

    @classmethod
    def from_json(cls, fields: Fields) -> Self:
        text = fields.section("text_config") if "text_config" in fields.values else fields
        text.require({"attn_output_gate": True, "linear_conv_kernel_dim": TAPS})
        text.require({"linear_key_head_dim": DELTA_HEAD, "linear_value_head_dim": DELTA_HEAD})
        if text.find("output_gate_type", str) != "silu":  # silu and swish are one function.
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
        return config._with_layer_types(interval, fields.source)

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
        out_is_rotated = any(name.endswith("ssm_out.weight") for name in rotated)
        grouped = keys in (1, heads) or fields.get(hadamard.GROUPED_HEADS, bool, False)
        config = replace(
            config,
            layers=layers,
            draft_layer=bool(drafts),
            recurrent=tuple(fields.items(f"{_NAME}.attention.recurrent_layers", bool, [])[:layers]),
            key_heads=keys,
            value_heads=heads,
            non_rope_dims=config.head_dim - fields.get(rope_key, int, config.head_dim),
            cyclic_heads=out_is_rotated and not grouped,
        )
        interval = fields.get(f"{_NAME}.full_attention_interval", int, _USUAL_INTERVAL)
        return config._with_layer_types(interval, fields.source)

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

        Hugging Face stores most norm gains minus one, and MLX does not. The only sign of who wrote
        a folder is the order of the convolution's axes.
        """
        minus_one = not any(t.shape[1:] == (TAPS, 1) for t in stored.values())
        # An MLX folder's draft layer may keep Hugging Face's gains. A wrong guess only costs speed.
        sample = stored.get("mtp.pre_fc_norm_embedding.weight")
        draft_minus_one = minus_one or bool(sample and np.median(sample.read().floats()) < 0.1)
        held = dict(stored)
        for name, tensor in stored.items():
            add_one = draft_minus_one if name.startswith("mtp.") else minus_one
            if name.endswith("conv1d.weight") and tensor.shape[1:] in ((1, TAPS), (TAPS, 1)):
                held[name] = _mapped(tensor, lambda x: x.reshape(-1, TAPS), (tensor.shape[0], TAPS))
            elif name.endswith("A_log"):
                held[name] = _mapped(tensor, _decay_rates, tensor.shape)
            elif add_one and "norm" in name and "linear_attn" not in name:
                held[name] = _mapped(tensor, lambda x: x + 1, tensor.shape)
        return held

    def _with_layer_types(self, interval: int, source: Path) -> Self:
        """Check the config. If the file did not list the layers' types, `interval` gives them."""
        self.check(source)
        keys, heads, listed = self.key_heads, self.value_heads, len(self.recurrent)
        heads_divide = 0 < keys <= heads <= 4096 and heads % keys == 0
        dims = self.rope_dims
        for supported, what in (
            (interval > 0, f"attention every {interval} layers"),
            (listed in (0, self.layers), f"{listed} layer types for {self.layers} layers"),
            (heads_divide, f"{heads} value heads for {keys} key heads"),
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
