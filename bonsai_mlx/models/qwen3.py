"""The Qwen3 and Llama architectures."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from bonsai_mlx.backends.protocol import AttentionSpec
from bonsai_mlx.backends.state import StateLayout
from bonsai_mlx.models.architecture import Loader, Role, TensorSpec, in_layer, row
from bonsai_mlx.models.config import Config
from bonsai_mlx.models.decoder import Attention, Block, Decoder, FeedForward, load_ends


class Qwen3Config(Config):
    """Qwen3: every layer is attention, with norms on q and k, and a SwiGLU feed-forward."""

    has_head_norms: ClassVar[bool] = True
    usual_pre_tokenizer: ClassVar[str | None] = "qwen2"

    @classmethod
    def usual_head_dim(cls, hidden: int, heads: int, shapes: Mapping[str, Sequence[int]]) -> int:
        if queries := shapes.get("blk.0.attn_q.weight"):
            return queries[0] // heads
        return 128 if cls.has_head_norms else hidden // heads

    @property
    def state(self) -> StateLayout:
        return StateLayout(self.layers, self.kv_heads, self.head_dim)

    def tensors(self) -> Iterator[TensorSpec]:
        hidden, wide, table = self.hidden, self.feed_forward, (self.vocabulary, self.hidden)
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        q_order, k_order = self._gguf_rows(queries), self._gguf_rows(keys)
        layer = [
            row("attn_norm.weight", "input_layernorm.weight", (hidden,)),
            row("attn_q.weight", "self_attn.q_proj.weight", (queries, hidden), gguf_rows=q_order),
            row("attn_k.weight", "self_attn.k_proj.weight", (keys, hidden), gguf_rows=k_order),
            row("attn_v.weight", "self_attn.v_proj.weight", (keys, hidden)),
            row("attn_output.weight", "self_attn.o_proj.weight", (hidden, queries)),
            row("ffn_norm.weight", "post_attention_layernorm.weight", (hidden,)),
            row("ffn_gate.weight", "mlp.gate_proj.weight", (wide, hidden)),
            row("ffn_up.weight", "mlp.up_proj.weight", (wide, hidden)),
            row("ffn_down.weight", "mlp.down_proj.weight", (hidden, wide)),
        ]
        if self.has_head_norms:
            layer.append(row("attn_q_norm.weight", "self_attn.q_norm.weight", (self.head_dim,)))
            layer.append(row("attn_k_norm.weight", "self_attn.k_norm.weight", (self.head_dim,)))

        yield TensorSpec("token_embd.weight", "model.embed_tokens.weight", table, Role.EMBEDDING)
        for n in range(self.layers):
            yield from in_layer(n, f"model.layers.{n}", layer)
        yield TensorSpec("output_norm.weight", "model.norm.weight", (hidden,), Role.VECTOR)
        if not self.tied:
            yield TensorSpec("output.weight", "lm_head.weight", table, Role.HEAD)

    def load(self, loader: Loader) -> Decoder[Any, Any]:
        def layer(n: int) -> tuple[Block, Block]:
            spec = AttentionSpec(self.heads, self.kv_heads, self.head_dim, n, self.norm_epsilon)
            attention: Block = Attention.load(loader, n, spec, self.has_head_norms)
            return attention, FeedForward.load(loader, n, self.norm_epsilon)

        embedding, head = load_ends(loader, self.tied, self.norm_epsilon)
        return Decoder(embedding, [layer(n) for n in range(self.layers)], head)

    def _gguf_rows(self, rows: int) -> Sequence[int] | None:
        """The order in which a GGUF stores the rows of q or k, if it is not Hugging Face's."""
        return None


class LlamaConfig(Qwen3Config):
    """Llama, which is Qwen3 without the norms on q and k."""

    has_head_norms = False
    usual_pre_tokenizer = None

    def _gguf_rows(self, rows: int) -> Sequence[int]:
        """A Llama GGUF puts the two halves of each RoPE pair side by side in q and k."""
        size = self.head_dim
        return [n // size * size + n % size // 2 + n % 2 * size // 2 for n in range(rows)]
