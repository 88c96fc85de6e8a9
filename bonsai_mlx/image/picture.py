"""A Pillow image that remembers how it was made."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin

from bonsai_mlx.base.arrays import Floats


class Picture(Image.Image):
    """A Pillow image with the prompt, seed and other `settings`, which a PNG records as text."""

    def __init__(self, values: Floats, settings: Mapping[str, object]) -> None:
        super().__init__()
        pixels = np.rint(255 * np.clip(values / 2 + 0.5, 0, 1)).astype(np.uint8)
        self.__setstate__(Image.fromarray(pixels).__getstate__())
        self.info["settings"] = dict(settings)  # Pillow carries `info` through a pickle.

    @property
    def settings(self) -> dict[str, Any]:
        return dict(self.info["settings"])

    def save(self, fp: Any, format: str | None = None, **params: Any) -> None:
        text = PngImagePlugin.PngInfo()
        for key, value in self.settings.items():
            text.add_text(key, str(value))
        super().save(fp, format, **{"pnginfo": text, **params})

    def encoded(self, format: str = "PNG", **params: Any) -> bytes:
        """Return the bytes of a file."""
        file = io.BytesIO()
        self.save(file, format, **params)
        return file.getvalue()
