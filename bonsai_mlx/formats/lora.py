"""Refuses LoRA adapters, so that a base model never answers in an adapter's place."""

import re
from collections.abc import Iterable

from bonsai_mlx.base.errors import ModelError
from bonsai_mlx.formats.fields import Fields

_FILES = re.compile(
    r"adapter_config\.json|adapter_model\.(safetensors|bin)"  # PEFT
    r"|adapters\.(safetensors|npz)"  # mlx-lm
    r"|pytorch_lora_weights\.(safetensors|bin)"  # diffusers
)


def refuse_files(holder: object, names: Iterable[str]) -> None:
    """Raise if the names of a folder's or a repo's files show an adapter at its top level."""
    if found := sorted(filter(_FILES.fullmatch, names)):
        raise _refusal(holder, found)


def refuse_gguf(fields: Fields) -> None:
    """Raise if a GGUF's keys are an adapter's."""
    if fields.values.get("general.type") == "adapter" or "adapter.type" in fields.values:
        raise _refusal(fields.source.parent, [fields.source.name])


def _refusal(holder: object, names: list[str]) -> ModelError:
    return ModelError(
        f"{holder} holds a LoRA adapter ({', '.join(names)}), and adapters are not supported. "
        "Merge it into its base model first. To run the base model alone, name its GGUF file, "
        "or a folder without the adapter."
    )
