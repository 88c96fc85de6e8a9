"""Multi-token prediction (MTP): an extra layer that guesses the token after next."""

from dataclasses import dataclass
from typing import Generic, Self

from bonsai_mlx.backends.protocol import Array, Input, Ops, Weight
from bonsai_mlx.models.architecture import DraftPasses, Loader
from bonsai_mlx.models.config import Config
from bonsai_mlx.models.decoder import Block, Decoder, Head


@dataclass(frozen=True, eq=False)
class DraftLayer(Generic[Array, Weight]):
    """The MTP layer: attention and a feed-forward over a hidden state and the next token."""

    config: Config
    token_norm: Array
    state_norm: Array
    projections: tuple[Weight, Weight]
    blocks: tuple[Block, Block]
    head_norm: Array

    @classmethod
    def load(cls, loader: Loader, config: Config, blocks: tuple[Block, Block]) -> Self:
        nextn = f"blk.{config.layers}.nextn"
        token, state = loader.vector(f"{nextn}.enorm"), loader.vector(f"{nextn}.hnorm")
        head = loader.vector(f"{nextn}.shared_head_norm")
        return cls(config, token, state, loader.halves(f"{nextn}.eh_proj"), blocks, head)

    def __call__(self, ops: Ops[Array, Input, Weight], tokens: Array, states: Array) -> Array:
        return self.predict(ops, self.project_states(ops, states, self.project_tokens(ops, tokens)))

    def project_tokens(self, ops: Ops[Array, Input, Weight], tokens: Array) -> Array:
        normalized = ops.rms_norm(tokens, self.token_norm, self.config.norm_epsilon)
        return ops.linear(normalized, self.projections[0])

    def project_states(
        self, ops: Ops[Array, Input, Weight], states: Array, add: Array | None = None
    ) -> Array:
        normalized = ops.rms_norm(states, self.state_norm, self.config.norm_epsilon)
        return ops.linear(normalized, self.projections[1], add=add)

    def predict(self, ops: Ops[Array, Input, Weight], x: Array) -> Array:
        attention, feed_forward = self.blocks
        result: Array = feed_forward(ops, ops.select_outputs(attention(ops, x)))
        return result


@dataclass(frozen=True, eq=False)
class DraftingDecoder(Decoder[Array, Weight]):
    """A decoder with an MTP layer, which shares its embedding and its head's matrix."""

    draft: DraftLayer[Array, Weight]

    def draft_passes(self) -> DraftPasses:
        draft, hidden = self.draft, self.draft.config.hidden
        draft_head = Head(self.head.epsilon, draft.head_norm, self.head.weight)
        return DraftPasses(
            head=lambda ops: self.head(ops, ops.given(hidden)),
            layer=lambda ops: draft(ops, ops.embed(self.embedding), ops.given(hidden)),
            layer_parts=(
                lambda ops: draft.project_tokens(ops, ops.given(hidden)),
                lambda ops: draft.project_states(ops, ops.given(hidden)),
                lambda ops: draft.predict(ops, ops.given(hidden)),
            ),
            draft_head=lambda ops: draft_head(ops, ops.given(hidden)),
            norm=f"blk.{draft.config.layers}.nextn.shared_head_norm",
        )
