"""The tuning cache: results of checks and timings, saved so that each is found only once."""

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from bonsai_mlx.backends.gpu.device import Device
from bonsai_mlx.backends.gpu.tuning.choices import could_be_chosen
from bonsai_mlx.backends.gpu.variant import Variant
from bonsai_mlx.base import machine
from bonsai_mlx.base.errors import BonsaiError
from bonsai_mlx.base.files import atomic_write, read_json


class TuningCache:
    """A saved JSON result, keyed by the chip, its software and the `repr` of the subject."""

    def __init__(self, backend: str, device: Device, *subject: object) -> None:
        key = repr((device.name, device.software, subject))
        digest = hashlib.sha256(key.encode()).hexdigest()[:16]
        self._path = machine.cache_folder() / f"{backend}-{digest}.json"
        self._default = device.default

    def load(self) -> Any:
        """Return the saved result, or None if it is missing or damaged."""
        try:
            return read_json(self._path)
        except BonsaiError:
            return None

    def save(self, result: object) -> None:
        with suppress(OSError, BonsaiError):  # Without a cache, the next start tunes again.
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(self._path) as file:
                file.write(json.dumps(result).encode())

    def load_variant(self) -> Variant | None:
        """Return a saved variant, or None unless the tuner could have chosen every value."""
        stored, default = self.load(), self._default
        if not isinstance(stored, dict) or stored.keys() != asdict(default).keys():
            return None
        valid = all(could_be_chosen(setting, value, default) for setting, value in stored.items())
        return Variant(**stored) if valid else None

    def save_variant(self, variant: Variant) -> None:
        self.save(asdict(variant))


def clear_tuning_cache(backend: str) -> None:
    """Delete all of one backend's results."""
    with suppress(OSError):
        for path in machine.cache_folder().glob(f"{backend}-{'[0-9a-f]' * 16}.json"):
            path.unlink()
