"""What it costs to run tensors whose stored type no kernel has."""

from collections.abc import Mapping
from dataclasses import dataclass

from bonsai_mlx.base.files import format_size
from bonsai_mlx.formats.matrix import Matrix, QuantType
from bonsai_mlx.formats.tensor import Tensor


@dataclass(frozen=True)
class Approximation:
    matrices: int
    layouts: list[str]  # As they are stored.
    kinds: list[str]  # The quant types that they became. This is a key of `convert --json`.
    stored_size: int | None
    size: int
    error: float  # The largest of their relative RMS errors.

    def __str__(self) -> str:
        count = f"{self.matrices} {'matrix' if self.matrices == 1 else 'matrices'}"
        before = f"{format_size(self.stored_size)} to " if self.stored_size else ""
        return (
            f"{count} of {', '.join(self.layouts)} became {', '.join(self.kinds)} "
            f"({before}{format_size(self.size)}), with an error of up to {self.error:.2%} (RMS)"
        )


class ApproximationTally:
    """Follows a model's approximated tensors as they are read, so that none is read for this."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = {name: t for name, t in tensors.items() if t.approximated}
        self._results: dict[str, tuple[QuantType, float]] = {}

    def add(self, name: str, matrix: Matrix) -> Approximation | None:
        """Return the whole cost once: when this is the last of them."""
        if name not in self._tensors or name in self._results:
            return None
        self._results[name] = matrix.qtype, matrix.rounding.error
        if len(self._results) < len(self._tensors):
            return None
        tensors, results = self._tensors, self._results
        stored = [tensor.stored_size or 0 for tensor in tensors.values()]
        return Approximation(
            matrices=len(tensors),
            layouts=sorted({tensor.layout for tensor in tensors.values()}),
            kinds=sorted({qtype.label for qtype, _ in results.values()}),
            stored_size=sum(stored) if all(stored) else None,
            size=sum(qtype.size(tensors[one].weights) for one, (qtype, _) in results.items()),
            error=max(error for _, error in results.values()),
        )
