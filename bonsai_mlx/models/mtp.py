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
        epsilon, (left, right) = self.config.norm_epsilon, self.projections
        x = ops.linear(ops.rms_norm(tokens, self.token_norm, epsilon), left)
        x = ops.linear(ops.rms_norm(states, self.state_norm, epsilon), right, add=x)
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
            draft_head=lambda ops: draft_head(ops, ops.given(hidden)),
            norm=f"blk.{draft.config.layers}.nextn.shared_head_norm",
        )
