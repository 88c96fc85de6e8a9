"""Runs a model's MTP layer, and turns its predicted hidden states into draft logits.

In a small model the LM head is up to a quarter of the weights, and reading the head would be most
of a draft token's cost. So drafts can use a *shortlist*: a reduced vocabulary. BPE numbers its
tokens in the order of their merges, so the first are the commonest, and the markers come last. The
model checks each draft over the whole vocabulary, so the shortlist changes no reply.
"""

from collections.abc import Callable, Sequence

import numpy as np

from bonsai_mlx.backends import arithmetic
from bonsai_mlx.backends.step import Span, Step
from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.formats.matrix import QuantType
from bonsai_mlx.models.architecture import Role
from bonsai_mlx.models.decoder import Head
from bonsai_mlx.models.loading.checkpoint import Checkpoint
from bonsai_mlx.models.loading.loader import BackendLoader
from bonsai_mlx.models.network import NO_ROWS, ImageRows, Network

FIRST_TOKENS = 49_152  # A fifth of Qwen3.5's, and 95 to 99% of English prose and of code.
LAST_TOKENS = 512
_LEAST_SHARE = 0.1  # Of the weights. A smaller LM head is not worth the shortlist's misses.
# Text that the shortlist often misses, such as Chinese, is drafted from the whole vocabulary.
_WINDOW, _MOST_MISSED = 64, 1 / 3


def shortlist_size(checkpoint: Checkpoint, size_of: Callable[[QuantType, int], int]) -> int:
    """Bytes that the shortlist's copy of its rows takes, or 0 if the model gets no shortlist."""
    config, listed = checkpoint.config, FIRST_TOKENS + LAST_TOKENS
    if not config.draft_layer or config.vocabulary <= 2 * listed:
        return 0
    head = checkpoint.tensors[_head_name(checkpoint)]
    share = head.weights / sum(tensor.weights for tensor in checkpoint.tensors.values())
    return size_of(head.qtype, listed * config.hidden) if share >= _LEAST_SHARE else 0


def _head_name(checkpoint: Checkpoint) -> str:
    return checkpoint.config.tensor(Role.EMBEDDING if checkpoint.config.tied else Role.HEAD).name


class DraftNetwork:
    """Runs a model's MTP layer, whose keys and values share the model's pages."""

    def __init__(self, checkpoint: Checkpoint, network: Network) -> None:
        self.network, self._epsilon = network, checkpoint.config.norm_epsilon
        self._gain = checkpoint.vector(network.draft_passes.norm)
        if shortlist_size(checkpoint, QuantType.size):
            config, output = checkpoint.config, _head_name(checkpoint)
            loader = BackendLoader(checkpoint, network.backend)
            gain = loader.vector(network.draft_passes.norm)
            last = np.arange(config.vocabulary - LAST_TOKENS, config.vocabulary)
            self._shortlist = np.concatenate([np.arange(FIRST_TOKENS), last])
            head = Head(self._epsilon, gain, loader.rows(output, self._shortlist))
            network.draft_passes = network.draft_passes._replace(  # `close` then frees the head.
                shortlist_head=lambda ops: head(ops, ops.given(config.hidden))
            )

    def advance(
        self, span: Span, states: Floats, following: Sequence[int], rows: ImageRows = NO_ROWS
    ) -> Floats:
        """Predict the next hidden states from normalized states and the tokens after them."""
        network, passes = self.network, self.network.draft_passes
        if not rows:
            return network.run_pass(passes.layer, network.step([span], states), following)
        of_tokens, of_states, predict = passes.layer_parts
        x = network.run_pass(of_tokens, Step.of_rows(network.embed(following, rows)), following)
        x = x + network.run_pass(of_states, Step.of_rows(states), following)
        return network.run_pass(predict, network.step([span], x), following)

    def logits(self, predicted: Floats, tokens: Sequence[int]) -> Floats:
        """Draft logits for the token after `tokens`. A shortlist leaves other tokens at -inf."""
        network, step = self.network, Step.of_rows(predicted)
        passes, size, recent = network.draft_passes, network.config.vocabulary, tokens[-_WINDOW:]
        misses = sum(FIRST_TOKENS <= token < size - LAST_TOKENS for token in recent)
        if not passes.shortlist_head or misses > _MOST_MISSED * len(recent):
            return network.run_pass(passes.draft_head, step, [0])
        logits = np.full((1, size), -np.inf, np.float32)
        logits[:, self._shortlist] = network.run_pass(passes.shortlist_head, step, [0])
        return logits

    def normalized(self, predicted: Floats) -> Floats:
        """Normalize predicted states, so that `advance` can draft a further token from them."""
        return arithmetic.rms_norm(predicted, self._gain, self._epsilon)
