"""A model from any source: its config, its vocabulary, and named tensors read on demand."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.base.errors import InputError, ModelError
from bonsai_mlx.formats.fields import Fields
from bonsai_mlx.formats.hadamard import Hadamard
from bonsai_mlx.formats.matrix import Matrix, QuantType, Tensor
from bonsai_mlx.formats.quantize import detect_low_bit, round_to
from bonsai_mlx.formats.safetensors.folder import model_name
from bonsai_mlx.formats.vocabulary import Vocabulary
from bonsai_mlx.hub.local import LocalModel
from bonsai_mlx.models.architecture import Role, TensorSpec
from bonsai_mlx.models.config import Config
from bonsai_mlx.models.loading.approximation import ApproximationTally
from bonsai_mlx.models.published_shapes import published_yarn

log = logging.getLogger(__name__)

# Each sampling default's name, here and in generation_config.json, and its key in a GGUF.
SAMPLING_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}
HEADLESS_KEY = "bonsai_mlx.headless"  # If unset, a missing LM head means tied embeddings.


@dataclass(frozen=True, repr=False)
class Checkpoint:
    """An opened model, whose tensors have our names and have not yet been read."""

    path: Path
    config: Config
    vocabulary: Vocabulary
    tensors: Mapping[str, Tensor]
    sampling: Mapping[str, float] = field(default_factory=dict)
    rotations: Mapping[str, Hadamard] = field(default_factory=dict)  # By the tensor's name.
    pooling: str | None = field(default=None, kw_only=True)  # Set only for an embedding model.
    headless: bool = field(default=False, kw_only=True)  # No LM head, so it only embeds.
    title: str = field(default="", kw_only=True)  # The name in the model's own metadata.
    shards: Sequence[Path] = field(default=(), kw_only=True)  # A GGUF's files: one, unless split.
    local: LocalModel | None = field(default=None, kw_only=True)  # If it was found by its name.

    def __post_init__(self) -> None:
        if len(self.vocabulary.tokens) > self.config.vocabulary:
            raise ModelError(
                f"{self.path} has {len(self.vocabulary.tokens):,} tokens, "
                f"but an embedding of only {self.config.vocabulary:,} rows."
            )

    @property
    def name(self) -> str:
        return self.local.name if self.local else model_name(self.path)

    def named(self, role: Role, layer: int | None = None) -> list[str]:
        """The tensors that have a role, in one layer or in all."""
        return [s.name for s in self._specs.values() if s.role is role and layer in (None, s.layer)]

    @cached_property
    def _specs(self) -> dict[str, TensorSpec]:
        return {spec.name: spec for spec in self.config.tensors()}

    @cached_property
    def _tally(self) -> ApproximationTally:
        return ApproximationTally(self.tensors)

    def matrix(self, name: str) -> Matrix:
        """Read a tensor for inference. After the last tensor, log what any rounding cost."""
        matrix = self.read(name)
        if cost := self._tally.add(name, matrix):
            log.warning("%s: %s.", self.name, cost)
        return matrix

    def read(self, name: str) -> Matrix:
        """Read a tensor, refusing infinity and NaN, which would spread to every logit."""
        matrix = self.tensors[name].read()
        if not matrix.is_finite():
            raise ModelError(f"{self.path} is damaged: {name} holds infinity or NaN.")
        if (highest := self._specs[name].highest) < math.inf and matrix.floats().max() > highest:
            raise ModelError(f"{self.path} is damaged: {name} holds a value above {highest:g}.")
        return matrix

    @cached_property
    def qtype(self) -> QuantType:
        """The quant type that the layers' matrices will have, judged by reading a typical one."""
        for name in (*reversed(self.named(Role.MATRIX, 0)), *self.named(Role.MATRIX)):
            if name in self._typical_names:
                matrix = self.tensors[name].read()
                if not (low_bit := detect_low_bit(matrix)):
                    return matrix.qtype
                if low_bit.matrix.scales.any():  # Zeros alone would pass for any type.
                    return low_bit.matrix.qtype
        return QuantType.BINARY

    @cached_property
    def _typical_names(self) -> set[str]:
        """The names of the layers' matrices that are stored in the commonest quant type."""
        qtypes = {name: self.tensors[name].qtype for name in self.named(Role.MATRIX)}
        commonest = Counter(qtypes.values()).most_common(1)[0][0]
        return {name for name, qtype in qtypes.items() if qtype is commonest}

    def quantized(self, qtype: QuantType) -> "Checkpoint":
        """The same model, with its dense matrices rounded to `qtype` as they are read."""

        def rounded(name: str) -> Matrix:
            return round_to(qtype, self.read(name))

        if not self.qtype.dense:
            raise InputError(
                f"--quant is for float weights, and {self.name} is {self.qtype.label}.",
                options=["quant"],
            )
        changed = {
            name: Tensor(t.shape, qtype, qtype.label, partial(rounded, name))
            for name, t in self.tensors.items()
            if self._specs[name].role not in (Role.VECTOR, Role.GATE)
            and t.qtype.dense
            and t.shape[1] % qtype.group == 0
        }
        return replace(self, tensors={**self.tensors, **changed})

    def without_draft_layer(self) -> "Checkpoint":
        config = replace(self.config, draft_layer=False)
        tensors = {spec.name: self.tensors[spec.name] for spec in config.tensors()}
        return replace(self, config=config, tensors=tensors)

    def with_published_yarn(self, *, never_stored: bool = False) -> "Checkpoint":
        """Give a published Bonsai model its YaRN back, which converters such as OxiBonsai's drop.

        A model counts as published if it has a published shape, and 1-bit or ternary weights.
        `never_stored` says that the file's format has no place for YaRN.
        """
        if self.config.yarn or self.config.rope_divisors:
            return self
        yarn = published_yarn(self.config)
        if yarn and self.qtype.low_bit:
            log.info("%s has no YaRN settings; using the published Bonsai model's.", self.path)
            return replace(self, config=replace(self.config, yarn=yarn))
        if yarn or never_stored:
            log.warning("%s has no YaRN settings, so YaRN is off.", self.path)
        return self

    def loaded_size(self, size_of: Callable[[QuantType, int], int] = QuantType.size) -> int:
        """About how many bytes the weights will take, given a backend's `size_of`."""
        return sum(
            size_of(self.qtype if name in self._typical_names else t.qtype, t.weights)
            for name, t in self.tensors.items()
        )

    def layer_size(self) -> int:
        """About how many bytes an average layer's weights will take."""
        weights = sum(self.tensors[name].weights for name in self.named(Role.MATRIX))
        return self.qtype.size(weights // self.config.layers)

    def vector(self, name: str) -> Floats:
        return self.matrix(name).floats().T.flatten()


def sampling_defaults(fields: Fields, keys: Mapping[str, str]) -> dict[str, float]:
    """Read the model's own sampling settings, leaving out any that is out of range."""
    defaults: dict[str, float] = {}
    for name, key in keys.items():
        value = fields.find(key, float)
        highest = 1 if name.endswith("_p") else 1e6
        if value is not None and 0 <= value <= highest and (value or name != "repetition_penalty"):
            # Six digits drop float32's error, so that a GGUF and JSON give the same value.
            defaults[name] = int(value) if name == "top_k" else float(f"{value:.6g}")
    return defaults
