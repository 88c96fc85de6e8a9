"""An ONNX file's nodes and initializers, which are its stored tensors. The graph is never run."""

import math
import re
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from bonsai_mlx.base.arrays import Bytes
from bonsai_mlx.base.errors import ModelError
from bonsai_mlx.formats.matrix import Matrix
from bonsai_mlx.formats.model_file import ModelFile, inside, wrong_format

NIBBLES = (onnx.TensorProto.INT4, onnx.TensorProto.UINT4)
_DTYPES: dict[int, Any] = {
    onnx.TensorProto.FLOAT: np.float32,
    onnx.TensorProto.FLOAT16: np.float16,
    onnx.TensorProto.BFLOAT16: np.uint16,
    onnx.TensorProto.UINT8: np.uint8,
    **dict.fromkeys(NIBBLES, np.uint8),
}


def int_attributes(node: onnx.NodeProto) -> dict[str, int]:
    """A node's attributes, each read as a whole number."""
    return {attribute.name: attribute.i for attribute in node.attribute}


def inputs(node: onnx.NodeProto) -> list[str]:
    """A node's input names, padded with empty names, which is how ONNX spells an absent input."""
    return [*map(str, node.input), *[""] * 9]


class Graph:
    """A parsed ONNX graph. Tensors in external data files are mapped on demand."""

    def __init__(self, path: Path) -> None:
        try:
            file = ModelFile.at(path)
            model = onnx.load_model_from_string(file.bytes(0, file.size).tobytes())
        except DecodeError:
            raise wrong_format(path, "an ONNX graph", "it is damaged or cut short") from None
        self.path, self.nodes = path, model.graph.node
        self.initializers = {str(tensor.name): tensor for tensor in model.graph.initializer}
        self._open = cache(ModelFile.at)  # Each data file as it was when it was first used.
        self.producers = {str(output): node for node in self.nodes for output in node.output}

    def source(self, name: str) -> str:
        """The initializer that a value is reshaped, transposed or widened from."""
        for _ in range(16):  # Bounded, since a damaged graph may have a cycle.
            if producer := self.producers.get(name):
                name = next(n for n in inputs(producer) if not n.startswith("unpack_lut"))
        return name

    def floats(self, name: str) -> Matrix:
        values = self.array(name)
        if values.dtype == np.uint8:
            raise self.damaged(f"{name} should hold floats")
        return Matrix.dense(values.reshape(-1, values.shape[-1]))

    def array(self, name: str) -> NDArray[Any]:
        """An initializer's values. Those of a 4-bit type come flat, two to a byte."""
        stored = self.initializers.get(name)
        if not stored or min(stored.dims, default=0) < 1:
            raise self.damaged(f"it lacks a usable tensor {name!r}")
        if stored.data_type not in _DTYPES:
            names = {number: label for label, number in onnx.TensorProto.DataType.items()}
            raise self.unsupported(f"{name} has type {names.get(stored.data_type, 'UNDEFINED')}")
        dtype, shape = np.dtype(_DTYPES[stored.data_type]), tuple(stored.dims)
        if stored.data_type in NIBBLES:
            shape = (-(-math.prod(shape) // 2),)
        size = math.prod(shape) * dtype.itemsize
        if stored.data_location == onnx.TensorProto.EXTERNAL:
            raw = self._external(stored, size)
        elif stored.raw_data:
            raw = np.frombuffer(stored.raw_data, np.uint8)
        else:  # The narrow types keep their bits in int32_data.
            bits = np.array(stored.int32_data, np.int32).astype(f"u{dtype.itemsize}")
            raw = (np.array(stored.float_data, dtype) if stored.float_data else bits).view(np.uint8)
        if len(raw) != size or len(stored.dims) > 4:
            raise self.damaged(f"the shape of {name} does not match its size")
        return np.reshape(raw.view(dtype), shape)

    def damaged(self, what: str) -> ModelError:
        return ModelError(f"{self.path} is damaged: {what}.")

    def unsupported(self, what: str) -> ModelError:
        return ModelError(
            f"{self.path}: {what}, which is not supported. "
            "Use the checkpoint that it was exported from."
        )

    def _external(self, stored: onnx.TensorProto, size: int) -> Bytes:
        place = {entry.key: str(entry.value) for entry in stored.external_data}
        offset = place.get("offset", "0")
        if not re.fullmatch("[0-9]{1,18}", offset) or place.get("length", str(size)) != str(size):
            raise self.damaged(f"{stored.name} has no valid offset and length")
        path = inside(self.path.parent, place.get("location", ""), self.path)
        return self._open(path).bytes(int(offset), size)
