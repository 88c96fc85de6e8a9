"""The decoder that Qwen3 and Qwen3.5 share, written once for every backend."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Generic, Protocol, Self

import numpy as np

from bonsai_mlx.backends.protocol import Array, AttentionSpec, Forward, Input, Ops, Weight
from bonsai_mlx.backends.state import Precision
from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.models.architecture import AttentionInputs, Loader


class Block(Protocol):
    """Half of a layer, with its norm and its residual connection."""

    def __call__(self, ops: Ops[Any, Any, Any], x: Any) -> Any:
        """Return x plus this block's contribution."""


def balanced_gains(q: Floats, k: Floats, rope_dims: int) -> tuple[Floats, Floats]:
    """Return gains for the norms on q and k that give the same scores, and quantize better.

    Qwen3's keys have outliers where k's gain is large. Dividing that gain by any factor and
    multiplying q's by it changes no score, if both values of a RoPE pair get the same factor.
    Rounding errs least when the two gains are equally large.
    """
    partners = np.arange(len(q))
    partners[:rope_dims] = np.roll(partners[:rope_dims], rope_dims // 2)
    squares = np.square([q, k], dtype=np.float64) + 2.0**-20  # A gain may be zero.
    q_power, k_power = squares + squares[:, partners]
    factors = np.sqrt(np.sqrt(k_power / q_power)).astype(np.float32)
    return q * factors, k / factors


@dataclass(frozen=True, eq=False)
class HeadNorms(Generic[Array]):
    """The gains of the norms on each head's query and key."""

    names: tuple[str, str]
    gains: tuple[Array, Array]
    balanced: tuple[Array, Array]  # For a quantized KV cache.

    @classmethod
    def load(cls, loader: Loader, attn: str, rope_dims: int) -> Self:
        names = f"{attn}_q_norm", f"{attn}_k_norm"
        q, k = map(loader.floats, names)
        gains, balanced = (
            (loader.constant(q_gain), loader.constant(k_gain))
            for q_gain, k_gain in ((q, k), balanced_gains(q, k, rope_dims))
        )
        return cls(names, gains, balanced)

    def gains_for(self, precision: Precision) -> tuple[Array, Array]:
        return self.balanced if precision.quantized else self.gains


@dataclass(frozen=True, eq=False)
class Attention(Generic[Array, Weight]):
    """Grouped-query attention, with optional norms on each head's query and key."""

    spec: AttentionSpec
    norm: Array
    qkv: Weight
    head_norms: HeadNorms[Array] | None
    output: Weight

    @classmethod
    def load(cls, loader: Loader, layer: int, spec: AttentionSpec, head_norms: bool = True) -> Self:
        attn = f"blk.{layer}.attn"
        return cls(
            spec,
            loader.vector(f"{attn}_norm"),
            loader.matrix(f"{attn}_q", f"{attn}_k", f"{attn}_v"),
            HeadNorms.load(loader, attn, spec.rope_dims) if head_norms else None,
            loader.matrix(f"{attn}_output"),
        )

    def project(self, ops: Ops[Array, Input, Weight], x: Array) -> Array:
        """Return each token's queries, keys and values, side by side."""
        return ops.linear(ops.rms_norm(x, self.norm, self.spec.epsilon), self.qkv)

    def __call__(self, ops: Ops[Array, Input, Weight], x: Array) -> Array:
        gains = self.head_norms.gains_for(ops.precision) if self.head_norms else None
        attended = ops.attend(self.project(ops, x), self.spec, gains)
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
    given_width: int = field(default=0, kw_only=True)  # See `on_given_rows`.

    def embed(self, ops: Ops[Array, Input, Weight]) -> Array:
        return ops.given(self.given_width) if self.given_width else ops.embed(self.embedding)

    def on_given_rows(self, width: int) -> Self:
        """Return the same decoder, but taking `Step.given` in place of the tokens' embeddings."""
        return replace(self, given_width=width)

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
            AttentionInputs(
                partial(projected, n, mixer),
                mixer.spec,
                mixer.head_norms.names if mixer.head_norms else None,
            )
            for n, (mixer, _) in enumerate(self.layers)
            if isinstance(mixer, Attention)
        ]

    def hidden(self, depth: int, ops: Ops[Array, Input, Weight]) -> Array:
        """Return every token's hidden state after `depth` layers."""
        x = self.embed(ops)
        for mixer, feed_forward in self.layers[:depth]:
            x = feed_forward(ops, mixer(ops, x))
        return x
