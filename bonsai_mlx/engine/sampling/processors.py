"""Logits processors: the user's own functions on each token's logits."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.base.errors import InputError

# Takes the ids so far, the prompt's included, and the next token's logits.
LogitsProcessor = Callable[[list[int], Floats], ArrayLike]

_CERTAIN = 1e30  # Stands in for infinity, and leaves room for a penalty's arithmetic.


def apply_processors(
    processors: Sequence[LogitsProcessor],
    tokens: list[int],
    logits: Floats,
    allowed: NDArray[np.bool_],
) -> Floats:
    """Run the processors in order. Each gets copies, so it may change its arguments."""
    if not np.isfinite(logits).all():  # The model is at fault, as the sampler will say.
        return logits
    for processor in processors:
        logits = _checked(processor(list(tokens), logits.copy()), len(logits))
    if not np.isfinite(logits[allowed]).any():
        raise InputError("The logits processors rule out every token that could come next.")
    return logits


def _checked(result: ArrayLike, size: int) -> Floats:
    values = np.asarray(result)
    if values.dtype.kind not in "fiu" or values.shape not in ((size,), (1, size)):
        found = f"the shape {values.shape}" if values.ndim else f"{result!r:.40}"
        raise InputError(f"A logits processor must return {size:,} numbers, but gave {found}.")
    if np.isnan(values).any():
        raise InputError("A logits processor returned NaN. To rule a token out, use -inf.")
    with np.errstate(over="ignore"):
        return np.minimum(values.reshape(size).astype(np.float32), np.float32(_CERTAIN))
