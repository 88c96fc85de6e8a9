"""Reports what rounding cost the tensors whose stored type no kernel runs."""

from collections.abc import Mapping
from dataclasses import dataclass

from bonsai_mlx.base.files import format_size
from bonsai_mlx.formats.matrix import Matrix, QuantType, Tensor


@dataclass(frozen=True)
class Approximation:
    """A summary of the matrices that were rounded as they were read."""

    matrices: int
    layouts: list[str]  # As they are stored.
    kinds: list[str]  # The quant types that they became. This is a key of `convert --json`.
    stored_size: int
    size: int
    error: float  # The largest relative RMS error of any of the matrices.

    def __str__(self) -> str:
        count = f"{self.matrices} {'matrix' if self.matrices == 1 else 'matrices'}"
        sizes = f"{format_size(self.stored_size)} to {format_size(self.size)}"
        return (
            f"{count} of {', '.join(self.layouts)} became {', '.join(self.kinds)} "
            f"({sizes}), with an error of up to {self.error:.2%} (RMS)"
        )


class ApproximationTally:
    """Adds up the rounding as a model's tensors are read, so that none is read just for this."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = {name: t for name, t in tensors.items() if t.approximated}
        self._unread = set(self._tensors)
        self._rounded: dict[str, tuple[QuantType, float]] = {}  # Each result's type and error.

    def add(self, name: str, matrix: Matrix) -> Approximation | None:
        """Count a tensor that was read. After the last, return the summary, if any was rounded."""
        if name not in self._unread:
            return None
        self._unread.remove(name)
        if matrix.rounding.change:
            self._rounded[name] = matrix.qtype, matrix.rounding.error
        if self._unread or not self._rounded:
            return None
        tensors, rounded = self._tensors, self._rounded
        return Approximation(
            matrices=len(rounded),
            layouts=sorted({tensors[name].layout for name in rounded}),
            kinds=sorted({qtype.label for qtype, _ in rounded.values()}),
            stored_size=sum(tensors[name].stored_size or 0 for name in rounded),
            size=sum(qtype.size(tensors[name].weights) for name, (qtype, _) in rounded.items()),
            error=max(error for _, error in rounded.values()),
        )
