"""Qwen3.5, the hybrid: most layers are Gated DeltaNets, and the rest have gated attention."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Self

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
from bonsai_mlx.models.architecture import DraftPasses, Loader, Role, TensorSpec
from bonsai_mlx.models.config import Config
from bonsai_mlx.models.decoder import Attention, Block, Decoder, FeedForward, Head, load_ends

Row = tuple[str, str, tuple[int, ...]]  # Within a layer: GGUF's name, Hugging Face's, and shape.


@dataclass(frozen=True, kw_only=True)
class Qwen35Config(Config):
    recurrent: tuple[bool, ...] = ()  # For each layer, whether it is a DeltaNet.
    key_heads: int = 1
    value_heads: int = 1
    unrotated: int = 0  # A head's last values, which RoPE leaves alone.
    # Value heads are held in Hugging Face's order, unless a rotation has fixed them in GGUF's.
    cyclic_heads: bool = False

    usual_pre_tokenizer: ClassVar[str | None] = "qwen35"

    @property
    def rotary(self) -> int:
        return self.head_dim - self.unrotated

    @property
    def state(self) -> StateLayout:
        parts = sum(self.recurrent[: self.layers])
        recurrence = Recurrence(parts, self.key_heads, self.value_heads) if parts else None
        caches = self.layers - parts + self.draft_layer
        return StateLayout(caches, self.kv_heads, self.head_dim, recurrence)

    def tensors(self) -> Iterator[TensorSpec]:
        hidden, table = self.hidden, (self.vocabulary, self.hidden)
        yield TensorSpec("token_embd.weight", "model.embed_tokens.weight", table, Role.EMBEDDING)
        for n in range(self.layers):
            mixer = self._delta_net_rows() if self.recurrent[n] else self._attention_rows()
            yield from _specs(n, f"model.layers.{n}", mixer + self._common_rows())
        if self.draft_layer:
            rows = self._attention_rows() + self._common_rows()
            yield from _specs(self.layers, "mtp.layers.0", rows)
            yield from _specs(self.layers, "mtp", self._draft_rows())
        yield TensorSpec("output_norm.weight", "model.norm.weight", (hidden,), Role.VECTOR)
        if not self.tied:
            yield TensorSpec("output.weight", "lm_head.weight", table, Role.HEAD)

    def load(self, loader: Loader) -> "Qwen35[Any, Any]":
        epsilon = self.norm_epsilon

        def layer(n: int) -> tuple[Block, Block]:
            mixer: Block
            parts = sum(self.recurrent[:n])
            if n < self.layers and self.recurrent[n]:
                delta = DeltaSpec(
                    self.key_heads, self.value_heads, parts, epsilon, self.cyclic_heads
                )
                mixer = DeltaNet.load(loader, n, delta)
            else:
                shape = self.heads, self.kv_heads, self.head_dim
                spec = AttentionSpec(*shape, n - parts, epsilon, self.unrotated, gated=True)
                mixer = Attention.load(loader, n, spec)
            return mixer, FeedForward.load(loader, n, epsilon, "post_attention_norm")

        embedding, head = load_ends(loader, self.tied, epsilon)
        layers = [layer(n) for n in range(self.layers + self.draft_layer)]
        draft = DraftLayer.load(loader, self, layers.pop()) if self.draft_layer else None
        return Qwen35(embedding, layers, head, draft)

    def _common_rows(self) -> list[Row]:
        hidden, wide = self.hidden, self.feed_forward
        return [
            ("attn_norm.weight", "input_layernorm.weight", (hidden,)),
            ("post_attention_norm.weight", "post_attention_layernorm.weight", (hidden,)),
            ("ffn_gate.weight", "mlp.gate_proj.weight", (wide, hidden)),
            ("ffn_up.weight", "mlp.up_proj.weight", (wide, hidden)),
            ("ffn_down.weight", "mlp.down_proj.weight", (hidden, wide)),
        ]

    def _attention_rows(self) -> list[Row]:
        hidden, size = self.hidden, self.head_dim
        return [
            ("attn_q.weight", "self_attn.q_proj.weight", (2 * self.heads * size, hidden)),
            ("attn_k.weight", "self_attn.k_proj.weight", (self.kv_heads * size, hidden)),
            ("attn_v.weight", "self_attn.v_proj.weight", (self.kv_heads * size, hidden)),
            ("attn_output.weight", "self_attn.o_proj.weight", (hidden, self.heads * size)),
            ("attn_q_norm.weight", "self_attn.q_norm.weight", (size,)),
            ("attn_k_norm.weight", "self_attn.k_norm.weight", (size,)),
        ]

    def _delta_net_rows(self) -> list[Row]:
        hidden, heads = self.hidden, self.value_heads
        channels, values = (2 * self.key_heads + heads) * DELTA_HEAD, heads * DELTA_HEAD
        return [
            ("attn_qkv.weight", "linear_attn.in_proj_qkv.weight", (channels, hidden)),
            ("attn_gate.weight", "linear_attn.in_proj_z.weight", (values, hidden)),
            ("ssm_alpha.weight", "linear_attn.in_proj_a.weight", (heads, hidden)),
            ("ssm_beta.weight", "linear_attn.in_proj_b.weight", (heads, hidden)),
            ("ssm_conv1d.weight", "linear_attn.conv1d.weight", (channels, TAPS)),
            ("ssm_a", "linear_attn.A_log", (heads,)),
            ("ssm_dt.bias", "linear_attn.dt_bias", (heads,)),
            ("ssm_norm.weight", "linear_attn.norm.weight", (DELTA_HEAD,)),
            ("ssm_out.weight", "linear_attn.out_proj.weight", (hidden, values)),
        ]

    def _draft_rows(self) -> list[Row]:
        hidden = self.hidden
        return [
            ("nextn.eh_proj.weight", "fc.weight", (hidden, 2 * hidden)),
            ("nextn.enorm.weight", "pre_fc_norm_embedding.weight", (hidden,)),
            ("nextn.hnorm.weight", "pre_fc_norm_hidden.weight", (hidden,)),
            ("nextn.shared_head_norm.weight", "norm.weight", (hidden,)),
        ]


def _specs(layer: int, prefix: str, rows: list[Row]) -> Iterator[TensorSpec]:
    for gguf, hugging_face, shape in rows:
        role = Role.MATRIX if len(shape) == 2 and "conv" not in gguf else Role.VECTOR
        yield TensorSpec(f"blk.{layer}.{gguf}", f"{prefix}.{hugging_face}", shape, role, layer)


@dataclass(frozen=True, eq=False)
class DeltaNet(Generic[Array, Weight]):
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


@dataclass(frozen=True, eq=False)
class DraftLayer(Generic[Array, Weight]):
    """Multi-token prediction: an attention layer over a state and the token that followed it."""

    config: Config
    token_norm: Array
    state_norm: Array
    projections: tuple[Weight, Weight]
    blocks: tuple[Block, Block]
    head_norm: Array

    @classmethod
    def load(cls, loader: Loader, config: Config, blocks: tuple[Block, Block]) -> Self:
        own = f"blk.{config.layers}.nextn"
        token, state, head = (loader.vector(f"{own}.{x}norm") for x in ("e", "h", "shared_head_"))
        return cls(config, token, state, loader.halves(f"{own}.eh_proj"), blocks, head)

    def __call__(self, ops: Ops[Array, Input, Weight], tokens: Array, states: Array) -> Array:
        epsilon, (left, right) = self.config.norm_epsilon, self.projections
        x = ops.linear(ops.rms_norm(tokens, self.token_norm, epsilon), left)
        x = ops.linear(ops.rms_norm(states, self.state_norm, epsilon), right, add=x)
        attention, feed_forward = self.blocks
        result: Array = feed_forward(ops, ops.select_outputs(attention(ops, x)))
        return result


@dataclass(frozen=True, eq=False)
class Qwen35(Decoder[Array, Weight]):
    draft: DraftLayer[Array, Weight] | None

    def draft_passes(self) -> DraftPasses:
        draft = self.draft
        assert draft
        hidden, head = (
            draft.config.hidden,
            Head(self.head.epsilon, draft.head_norm, self.head.weight),
        )
        return DraftPasses(
            head=lambda ops: self.head(ops, ops.given(hidden)),
            layer=lambda ops: draft(ops, ops.embed(self.embedding), ops.given(hidden)),
            draft_head=lambda ops: head(ops, ops.given(hidden)),
            norm=f"blk.{draft.config.layers}.nextn.shared_head_norm",
        )
