"""The tensors of an ONNX export, under Hugging Face's names."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from bonsai_mlx.formats.matrix import Matrix, Tensor
from bonsai_mlx.formats.onnx.graph import Graph, inputs
from bonsai_mlx.formats.onnx.quantized import QuantizedNode, codes_name

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_RENAMES = {
    r"\.attn\.": ".self_attn.",
    r"(_norm)\.layernorm": r"\1",
    r"layers\.\d+\.final_norm_layernorm": "norm",
    r"\.MatMul\w*$": ".weight",
}
_QUANTIZED_OPS = ("MatMulNBits", "GatherBlockQuantized")
_FUSED = re.compile(r"(qkv|gate_up)_proj")


def data_files(path: Path) -> set[str]:
    """The files that hold a graph's larger tensors, relative to its folder."""
    entries = (
        entry for stored in Graph(path).initializers.values() for entry in stored.external_data
    )
    return {str(entry.value) for entry in entries if entry.key == "location"}


class OnnxTensors:
    """Finds an export's weights by the names of the nodes that use them."""

    def __init__(self, path: Path) -> None:
        self.graph = Graph(path)
        self._consumers: dict[str, onnx.NodeProto] = {}  # The node that uses each matrix.
        for node in self.graph.nodes:
            name = _hf_name(str(node.name))
            looks_up_tokens = node.op_type == "Gather" and inputs(node)[1] == "input_ids"
            if node.op_type == "GatherBlockQuantized" or (
                looks_up_tokens and _EMBEDDING not in self.graph.initializers
            ):
                self._consumers[_EMBEDDING] = node
            elif node.op_type == "MatMulNBits" or (
                node.op_type == "MatMul" and (name == _HEAD or "_proj." in name)
            ):
                self._consumers[name] = node

    @property
    def tied(self) -> bool:
        """Whether the head and the embedding read one stored tensor."""
        return _HEAD not in self._consumers or self._source(_HEAD) == self._source(_EMBEDDING)

    def tensors(
        self, *, hidden: int, queries: int, keys: int, feed_forward: int
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield each tensor with its name, cutting fused matrices apart.

        `queries`, `keys` and `feed_forward` count the rows of a fused matrix's parts.
        """
        for name, stored in self.graph.initializers.items():
            # Biases are yielded so that they are refused later, and not silently dropped.
            if name.endswith(("layernorm.weight", ".Add.bias")) or name == _EMBEDDING:
                qtype, read = self.graph.floats(name).qtype, partial(self.graph.floats, name)
                yield _hf_name(name), Tensor(tuple(stored.dims), qtype, qtype.label, read)
        values = queries + keys
        cuts = {
            "qkv": {"q": slice(queries), "k": slice(queries, values), "v": slice(values, None)},
            "gate_up": {"gate": slice(feed_forward), "up": slice(feed_forward, None)},
        }
        for name, node in self._consumers.items():
            if name == _HEAD and self.tied:
                continue
            parts = {name: slice(None)}
            if fused := _FUSED.search(name):
                parts = {name.replace(fused[1], new): rows for new, rows in cuts[fused[1]].items()}
            quantized = (
                QuantizedNode(self.graph, node, hidden) if node.op_type in _QUANTIZED_OPS else None
            )
            for part, rows in parts.items():
                yield part, quantized.tensor(rows) if quantized else self._dense(node, rows)

    def _source(self, name: str) -> str:
        if not (node := self._consumers.get(name)):
            return name
        if node.op_type in _QUANTIZED_OPS:
            return codes_name(self.graph, node)
        return self.graph.source(inputs(node)[1 if node.op_type == "MatMul" else 0])

    def _dense(self, node: onnx.NodeProto, rows: slice) -> Tensor:
        transposed = node.op_type == "MatMul"  # MatMul's weights are [columns, rows].
        name = inputs(node)[1 if transposed else 0]
        if producer := self.graph.producers.get(name):
            name, transposed = inputs(producer)[0], not transposed
            if producer.op_type != "Transpose" or name in self.graph.producers:
                raise self.graph.unsupported(
                    f"{node.name} takes its weights from {producer.op_type}"
                )

        def view() -> Matrix:
            values = self.graph.floats(name).data
            return Matrix.dense(values.T if transposed else values)[rows]

        def read() -> Matrix:
            return Matrix.dense(np.ascontiguousarray(view().data))

        matrix = view()
        return Tensor((matrix.rows, matrix.columns), matrix.qtype, matrix.qtype.label, read)


def _hf_name(name: str) -> str:
    name = name.strip("/").replace("/", ".")
    for pattern, replacement in _RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name
