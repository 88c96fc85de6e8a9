"""The decoder that Qwen3 and Qwen3.5 share, written once for every backend."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Protocol, Self

from bonsai_mlx.backends.protocol import Array, AttentionSpec, Forward, Input, Ops, Weight
from bonsai_mlx.models.architecture import AttentionInputs, Loader


class Block(Protocol):
    """Half of a layer, with its norm and its residual connection."""

    def __call__(self, ops: Ops[Any, Any, Any], x: Any) -> Any:
        """Return x plus this block's contribution."""


@dataclass(frozen=True, eq=False)
class Attention(Generic[Array, Weight]):
    """Grouped-query attention, with optional norms on each head's query and key."""

    spec: AttentionSpec
    norm: Array
    qkv: Weight
    head_norms: tuple[Array, Array] | None
    head_norm_names: tuple[str, str] | None
    output: Weight

    @classmethod
    def load(cls, loader: Loader, layer: int, spec: AttentionSpec, head_norms: bool = True) -> Self:
        attn = f"blk.{layer}.attn"
        names = (f"{attn}_q_norm", f"{attn}_k_norm") if head_norms else None
        return cls(
            spec,
            loader.vector(f"{attn}_norm"),
            loader.matrix(f"{attn}_q", f"{attn}_k", f"{attn}_v"),
            (loader.vector(names[0]), loader.vector(names[1])) if names else None,
            names,
            loader.matrix(f"{attn}_output"),
        )

    def project(self, ops: Ops[Array, Input, Weight], x: Array) -> Array:
        """Return each token's queries, keys and values, side by side."""
        return ops.linear(ops.rms_norm(x, self.norm, self.spec.epsilon), self.qkv)

    def __call__(self, ops: Ops[Array, Input, Weight], x: Array) -> Array:
        attended = ops.attend(self.project(ops, x), self.spec, self.head_norms)
        return ops.linear(attended, self.output, add=x)


@dataclass(frozen=True, eq=False)
class FeedForward(Generic[Array, Weight]):
    """The SwiGLU feed-forward network."""

    epsilon: float
    norm: Array
    gate_up: Weight
    down: Weight

    @classmethod
    def load(cls, loader: Loader, layer: int, epsilon: float, norm: str = "ffn_norm") -> Self:
        ffn = f"blk.{layer}.ffn"
        return cls(
            epsilon,
            loader.vector(f"blk.{layer}.{norm}"),
            loader.matrix(f"{ffn}_gate", f"{ffn}_up"),
            loader.matrix(f"{ffn}_down"),
        )

    def __call__(self, ops: Ops[Array, Input, Weight], x: Array) -> Array:
        hidden = ops.swiglu(ops.rms_norm(x, self.norm, self.epsilon), self.gate_up)
        return ops.linear(hidden, self.down, add=x)


@dataclass(frozen=True, eq=False)
class Head(Generic[Array, Weight]):
    """The final norm and the projection to logits."""

    epsilon: float
    norm: Array
    weight: Weight

    def __call__(self, ops: Ops[Array, Input, Weight], x: Array) -> Array:
        return ops.linear(ops.rms_norm(x, self.norm, self.epsilon), self.weight)


def load_ends(loader: Loader, tied: bool, epsilon: float) -> tuple[Any, Head[Any, Any]]:
    """Load the embedding table and the head.

    Call this before loading the layers: these are the largest tensors, and each is in memory twice
    for a moment.
    """
    embedding = loader.matrix("token_embd")
    weight = embedding if tied else loader.matrix("output")
    return embedding, Head(epsilon, loader.vector("output_norm"), weight)


@dataclass(frozen=True, eq=False)
class Decoder(Generic[Array, Weight]):
    """A decoder-only transformer: the embedding, the layers and the head."""

    embedding: Weight
    layers: Sequence[tuple[Block, Block]]  # Each layer's attention or DeltaNet, then its MLP.
    head: Head[Array, Weight]

    def forward(self, ops: Ops[Array, Input, Weight]) -> Array:
        """Return logits [outputs, vocabulary] for the step that `ops` is bound to."""
        mixer, feed_forward = self.layers[-1]
        x = mixer(ops, self.hidden(len(self.layers) - 1, ops))
        x = feed_forward(ops, ops.select_outputs(x))  # The other rows are no longer needed.
        return self.head(ops, x)

    def first_layers(self, count: int) -> Forward[Array, Any, Weight]:
        return lambda ops: ops.select_outputs(self.hidden(count, ops))

    def attention_inputs(self) -> list[AttentionInputs]:
        def projected(n: int, mixer: Attention[Array, Weight], ops: Ops[Any, Any, Any]) -> Array:
            return mixer.project(ops, self.hidden(n, ops))

        return [
            AttentionInputs(partial(projected, n, mixer), mixer.spec, mixer.head_norm_names)
            for n, (mixer, _) in enumerate(self.layers)
            if isinstance(mixer, Attention)
        ]

    def hidden(self, depth: int, ops: Ops[Array, Input, Weight]) -> Array:
        """Return every token's hidden state after `depth` layers."""
        x: Array = ops.embed(self.embedding)
        for mixer, feed_forward in self.layers[:depth]:
            x = feed_forward(ops, mixer(ops, x))
        return x
