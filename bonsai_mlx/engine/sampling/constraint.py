"""Constrained decoding: which tokens a grammar allows next."""

from collections.abc import Iterable
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from bonsai_mlx.base.errors import InputError
from bonsai_mlx.text.thinking import THINK
from bonsai_mlx.text.tokenizer import Tokenizer
from bonsai_mlx.text.tools.syntax import ToolSyntax

if TYPE_CHECKING:
    from llguidance import LLMatcher


class Constraint:
    """A reply's position in its grammar. The reasoning, which comes first, is not constrained."""

    def __init__(
        self, matcher: "LLMatcher", tokenizer: Tokenizer, syntax: ToolSyntax, form: str
    ) -> None:
        self._matcher, self._tokenizer, self._syntax, self._form = matcher, tokenizer, syntax, form
        self.verbatim = form != "schema"  # Whether even white space counts.
        self.begun = False
        self._check()
        self._initial_matcher = matcher.deep_copy()

    def allowed(self, *, thinking: bool, may_think: bool) -> NDArray[np.bool_]:
        """Return the mask of the tokens that may come next."""
        if thinking:  # The reply may not end before its answer has begun.
            mask = np.ones(self._tokenizer.size, bool)
            mask[self._tokenizer.end_ids] = False
            return mask
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        mask = np.unpackbits(bits, count=self._tokenizer.size, bitorder="little").view(bool)
        if may_think:
            mask[self._tokenizer.markers[THINK]] = True
        return mask

    def allowed_among(self, best: Iterable[int], needed: int) -> NDArray[np.bool_] | None:
        """Return a mask of the first `needed` allowed tokens of `best`, or None if too few.

        Where a user's grammar allows most tokens, its whole mask may take milliseconds, while a
        few tries find all the tokens that the sampler will look at.
        """
        if self._form != "grammar" or not self.begun:
            return None
        passing = (token for token in best if self._matcher.validate_tokens([token]))
        if len(found := list(islice(passing, needed))) < needed:
            return None
        mask = np.zeros(self._tokenizer.size, bool)
        mask[found] = True
        return mask

    def advance(self, token: int) -> None:
        self.begun = True
        self._matcher.consume_token(token)
        self._check()

    def open_call(self) -> None:
        """Catch up with an opening tag that was written as part of the reasoning."""
        for token in self._tokenizer.encode(self._syntax.opening):
            self.advance(token)

    def allows_call(self, call: str) -> bool:
        """Check a finished call. A call with no opening tag was sampled as free text."""
        opening, closing, tokenizer = self._syntax.opening, self._syntax.closing, self._tokenizer
        inside = call.removeprefix(opening).removesuffix(closing)
        if not call.startswith(opening):
            inside = f"\n{inside.strip()}\n"
        tokens = [*tokenizer.encode(opening), *tokenizer.spell(inside), *tokenizer.encode(closing)]
        return self._initial_matcher.deep_copy().try_consume_tokens(tokens) == len(tokens)

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().splitlines()[0][:300]
            reason = reason.replace("NoExtensionBias", "no text can go on to fit it.")
            raise InputError(f"The {self._form} cannot be enforced: {reason}")
