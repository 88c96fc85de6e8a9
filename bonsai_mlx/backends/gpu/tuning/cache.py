"""What was found out about a GPU, kept in the cache folder so that it is found out only once."""

import hashlib
import json
from contextlib import suppress
from typing import Any

from bonsai_mlx.backends.gpu.device import Device
from bonsai_mlx.base import machine
from bonsai_mlx.base.errors import BonsaiError
from bonsai_mlx.base.files import atomic_write, read_json


class TuningCache:
    """One answer, for one chip and its software, and a question that `repr` can spell."""

    def __init__(self, backend: str, device: Device, *question: object) -> None:
        key = repr((device.name, device.software, question))
        digest = hashlib.sha256(key.encode()).hexdigest()[:16]
        self._path = machine.cache_folder() / f"{backend}-{digest}.json"

    def recall(self) -> Any:
        try:
            return read_json(self._path)
        except BonsaiError:
            return None

    def keep(self, answer: object) -> None:
        with suppress(OSError, BonsaiError):  # Without a cache, the next start asks again.
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(self._path) as file:
                file.write(json.dumps(answer).encode())


def forget(backend: str) -> None:
    with suppress(OSError):
        for path in machine.cache_folder().glob(f"{backend}-{'[0-9a-f]' * 16}.json"):
            path.unlink()
