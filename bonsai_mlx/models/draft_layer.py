"""Runs a model's own draft layer. Its keys and values lie in the model's pages."""

from collections.abc import Sequence

from bonsai_mlx.backends import arithmetic
from bonsai_mlx.backends.step import Span, Step
from bonsai_mlx.formats.matrix import Floats
from bonsai_mlx.models.loading.checkpoint import Checkpoint
from bonsai_mlx.models.network import Network


class DraftNetwork:
    def __init__(self, checkpoint: Checkpoint, network: Network) -> None:
        self.network, self._epsilon = network, checkpoint.config.norm_epsilon
        self._gain = checkpoint.vector(network.draft_passes.norm)

    def advance(self, span: Span, states: Floats, following: Sequence[int]) -> Floats:
        """From each position's normalized state and the token after it, guess the next state."""
        step = Step.of([span], self.network.rope, states)
        return self.network.run_pass(self.network.draft_passes.layer, step, following)

    def logits(self, guessed: Floats) -> Floats:
        head = self.network.draft_passes.draft_head
        return self.network.run_pass(head, Step.of_rows(guessed), [0] * len(guessed))

    def normalized(self, guessed: Floats) -> Floats:
        return arithmetic.rms_norm(guessed, self._gain, self._epsilon)
