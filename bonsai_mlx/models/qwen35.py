"""Qwen3.5, the hybrid: most layers are Gated DeltaNets, and the rest have gated attention."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Generic, Self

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
from bonsai_mlx.models.architecture import Loader, Role, TensorSpec, in_layer, row
from bonsai_mlx.models.decoder import Attention, Block, Decoder, FeedForward, load_ends
from bonsai_mlx.models.mtp import DraftingDecoder, DraftLayer
from bonsai_mlx.models.qwen35_config import HybridConfig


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


class Qwen35Config(HybridConfig):
    """Qwen3.5's tensors and layers. `HybridConfig` reads and writes its settings."""

    @property
    def state(self) -> StateLayout:
        parts = sum(self.recurrent[: self.layers])
        recurrence = Recurrence(parts, self.key_heads, self.value_heads) if parts else None
        caches = self.layers - parts + int(self.draft_layer)
        return StateLayout(caches, self.kv_heads, self.head_dim, recurrence)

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
            mixer = self._delta_net_rows(n) if self.recurrent[n] else self._attention_rows()
            yield from in_layer(n, f"model.layers.{n}", mixer + self._common_rows())
        if self.draft_layer:
            rows = self._attention_rows() + self._common_rows()
            yield from in_layer(self.layers, "mtp.layers.0", rows, Role.DRAFT)
            yield from in_layer(self.layers, "mtp", self._draft_rows(), Role.DRAFT)
        yield TensorSpec("output_norm.weight", "model.norm.weight", (hidden,), Role.VECTOR)
        if not self.tied:
            yield TensorSpec("output.weight", "lm_head.weight", table, Role.HEAD)

    def _common_rows(self) -> list[TensorSpec]:
        hidden, wide = self.hidden, self.feed_forward
        return [
            row("attn_norm.weight", "input_layernorm.weight", (hidden,)),
            row("post_attention_norm.weight", "post_attention_layernorm.weight", (hidden,)),
            row("ffn_gate.weight", "mlp.gate_proj.weight", (wide, hidden)),
            row("ffn_up.weight", "mlp.up_proj.weight", (wide, hidden)),
            row("ffn_down.weight", "mlp.down_proj.weight", (hidden, wide)),
        ]

    def _attention_rows(self) -> list[TensorSpec]:
        hidden, size = self.hidden, self.head_dim
        return [
            row("attn_q.weight", "self_attn.q_proj.weight", (2 * self.heads * size, hidden)),
            row("attn_k.weight", "self_attn.k_proj.weight", (self.kv_heads * size, hidden)),
            row("attn_v.weight", "self_attn.v_proj.weight", (self.kv_heads * size, hidden)),
            row("attn_output.weight", "self_attn.o_proj.weight", (hidden, self.heads * size)),
            row("attn_q_norm.weight", "self_attn.q_norm.weight", (size,)),
            row("attn_k_norm.weight", "self_attn.k_norm.weight", (size,)),
        ]

    def _delta_net_rows(self, layer: int) -> list[TensorSpec]:
        hidden, keys, heads = self.hidden, 2 * self.key_heads, self.value_heads
        channels, values = (keys + heads) * DELTA_HEAD, heads * DELTA_HEAD
        order = self._gguf_heads()
        after_keys = [*range(keys), *(keys + head for head in order)] if order else None
        wide, gates = f"blk.{layer}.attn_qkv_gate.weight", f"blk.{layer}.ssm_beta_alpha.weight"
        qkv = {"gguf_rows": after_keys, "gguf_stack": (wide, 0)}
        z = {"gguf_rows": order, "gguf_stack": (wide, 1)}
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

    def _draft_rows(self) -> list[TensorSpec]:
        hidden = self.hidden
        return [
            row("nextn.eh_proj.weight", "fc.weight", (hidden, 2 * hidden)),
            row("nextn.enorm.weight", "pre_fc_norm_embedding.weight", (hidden,)),
            row("nextn.hnorm.weight", "pre_fc_norm_hidden.weight", (hidden,)),
            row("nextn.shared_head_norm.weight", "norm.weight", (hidden,)),
        ]
