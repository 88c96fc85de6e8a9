"""Runs a model on a backend: spans and token ids go in, and logits come out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from bonsai_mlx.backends import arithmetic
from bonsai_mlx.backends.protocol import AnyBackend, Forward, Launch, StateStore
from bonsai_mlx.backends.state import Precision
from bonsai_mlx.backends.step import Span, Step, needs_stages
from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.base.errors import ClosedError
from bonsai_mlx.models.architecture import Role
from bonsai_mlx.models.decoder import Decoder
from bonsai_mlx.models.loading.checkpoint import Checkpoint
from bonsai_mlx.models.loading.loader import BackendLoader, Identity
from bonsai_mlx.models.mtp import DraftingDecoder

# The vision tower's rows that replace some of a step's embeddings, by their index in the step.
ImageRows = Mapping[int, Floats]
NO_ROWS: ImageRows = MappingProxyType({})


class _ImagePasses(NamedTuple):
    """The passes of a step that has an image's tokens. The last two start from given rows."""

    embed: Forward[Any, Any, Any]
    logits: Forward[Any, Any, Any]
    states: Forward[Any, Any, Any]


class Network:
    """A model whose weights are loaded on a backend. The engine runs every step through this."""

    def __init__(
        self, checkpoint: Checkpoint, backend: AnyBackend, identity: Identity | None = None
    ) -> None:
        """Load the weights. `identity`, if given, hashes each one on its way to the backend."""
        self.config = config = checkpoint.config
        self.rope = config.make_rope()
        self.model = config.load(BackendLoader(checkpoint, backend, identity))
        self._backend: AnyBackend | None = backend
        self._states_pass = self.model.first_layers(config.layers)
        self._image_passes: _ImagePasses | None = None
        if isinstance(self.model, Decoder):
            on_rows = self.model.on_given_rows(config.hidden)
            states = on_rows.first_layers(config.layers)
            self._image_passes = _ImagePasses(self.model.embed, on_rows.forward, states)
        if isinstance(self.model, DraftingDecoder):
            self.draft_passes = self.model.draft_passes()
        last = (s for s in config.tensors() if s.role is Role.VECTOR and s.layer is None)
        self._final_gain = checkpoint.vector(next(last).name)
        self._prepared_ahead: tuple[tuple[Span, ...], Launch] | None = None

    @property
    def backend(self) -> AnyBackend:
        if not (backend := self._backend):
            raise ClosedError
        return backend

    def acquire_store(self) -> StateStore:
        """Discard any step that was prepared ahead, and return the store of pages and slots.

        A prepared step refers to the store's memory, so call this anew before every use.
        """
        self._prepared_ahead = None
        return self.backend

    def close(self) -> None:
        """Let go of the weights and the backend, which frees their memory and threads."""
        self._prepared_ahead = self._backend = self._image_passes = None
        del self.model, self._states_pass
        if self.config.draft_layer:
            del self.draft_passes

    def run(self, spans: Sequence[Span], ids: Sequence[int], coming: Sequence[Span] = ()) -> Floats:
        """As `start`, but wait, and return the logits that the spans ask for."""
        return self.start(spans, ids, coming)()

    def start(
        self,
        spans: Sequence[Span],
        ids: Sequence[int],
        coming: Sequence[Span],
        rows: ImageRows = NO_ROWS,
    ) -> Callable[[], Floats]:
        """Launch a step, and return a function that waits for its logits.

        `coming` predicts the next step, which is prepared while a GPU is busy with this one. A
        wrong prediction costs nothing. A step that needs stages runs only once it is waited for,
        so nothing is prepared ahead during such a step.
        """
        if rows:
            assert self._image_passes
            step = self.step(spans, self.embed(ids, rows))
            return partial(self.run_pass, self._image_passes.logits, step, ids)
        wait = self._prepared(spans)(np.array(ids, np.int32))
        if coming and self.backend.asynchronous and not needs_stages(spans):
            self._prepared_ahead = tuple(coming), self._prepared(coming)
        return wait

    def states(
        self, spans: Sequence[Span], ids: Sequence[int], rows: ImageRows = NO_ROWS
    ) -> Floats:
        """As `run`, but return the last layer's hidden states in place of the logits."""
        if rows:
            assert self._image_passes
            step = self.step(spans, self.embed(ids, rows))
            return self.run_pass(self._image_passes.states, step, ids)
        return self.run_pass(self._states_pass, self.step(spans), ids)

    def embed(self, ids: Sequence[int], rows: ImageRows) -> Floats:
        """Return the tokens' embeddings, with an image's rows in place of its tokens'."""
        assert self._image_passes
        no_input = Step.of_rows(np.empty((len(ids), 0), np.float32))
        embeddings = self.run_pass(self._image_passes.embed, no_input, ids).astype(np.float32)
        embeddings[list(rows)] = list(rows.values())
        return embeddings

    def step(self, spans: Sequence[Span], given: Floats | None = None) -> Step:
        step = Step.of(spans, self.rope, given)
        if any(span.images for span in spans):
            return replace(step, rope_table=self.rope.multimodal(spans))
        return step

    def logits(self, states: Floats) -> Floats:
        """Apply the LM head to `states`. Only a model with a draft layer has this pass."""
        return self.run_pass(self.draft_passes.head, Step.of_rows(states), [0] * len(states))

    def normalized(self, states: Floats) -> Floats:
        """Apply the model's final norm to hidden states."""
        return arithmetic.rms_norm(states, self._final_gain, self.config.norm_epsilon)

    def run_pass(self, forward: Forward[Any, Any, Any], step: Step, ids: Sequence[int]) -> Floats:
        """Run any of the model's passes, and wait for its result."""
        self._prepared_ahead = None
        wait = self.backend.prepare(step, forward)(np.array(ids, np.int32))
        return wait()

    def warm_up(self, precision: Precision) -> None:
        """Have a GPU load its prefill and decode kernels now, so that no reply waits on them."""
        self.run([Span(0, 32, 1, (0,), precision)], [0] * 32)
        self.run([Span(32, 33, 1, (0,), precision)], [0])
        self.acquire_store().free_page(precision, 0)
        self.acquire_store().free_slot(0)

    def _prepared(self, spans: Sequence[Span]) -> Launch:
        """Return the step that was prepared ahead if it has these spans, or else prepare one."""
        ahead, self._prepared_ahead = self._prepared_ahead, None
        if ahead and ahead[0] == tuple(spans):
            return ahead[1]
        del ahead  # A prepared step holds on to the KV pools, which may be about to grow.
        return self.backend.prepare(self.step(spans), self.model.forward)
