"""The tensors of an ONNX export, under Hugging Face's names."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from bonsai_mlx.formats.matrix import Matrix
from bonsai_mlx.formats.onnx.graph import Graph, inputs, integers
from bonsai_mlx.formats.onnx.packed import PackedNode, codes_name
from bonsai_mlx.formats.tensor import Tensor

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_RENAMES = {
    r"\.attn\.": ".self_attn.",
    r"(_norm)\.layernorm": r"\1",
    r"layers\.\d+\.final_norm_layernorm": "norm",
    r"\.MatMul\w*$": ".weight",
}
_PACKED = ("MatMulNBits", "GatherBlockQuantized")
_FUSED = re.compile(r"(qkv|gate_up)_proj")


def data_files(path: Path) -> set[str]:
    """The files that hold a graph's larger tensors, relative to its folder."""
    entries = (entry for stored in Graph(path).stored.values() for entry in stored.external_data)
    return {str(entry.value) for entry in entries if entry.key == "location"}


class Export:
    def __init__(self, path: Path) -> None:
        self.graph = Graph(path)
        self._users: dict[str, onnx.NodeProto] = {}  # The node that uses each matrix.
        for node in self.graph.nodes:
            name = _hf_name(str(node.name))
            looks_up_tokens = node.op_type == "Gather" and inputs(node)[1] == "input_ids"
            if node.op_type == "GatherBlockQuantized" or (
                looks_up_tokens and _EMBEDDING not in self.graph.stored
            ):
                self._users[_EMBEDDING] = node
            elif node.op_type == "MatMulNBits" or (
                node.op_type == "MatMul" and (name == _HEAD or "_proj." in name)
            ):
                self._users[name] = node

    @property
    def like_bonsai(self) -> bool:
        """Whether it is laid out as Bonsai's exports are: no matrix fused, transposed or of 8 bits.

        These are read without rounding, and are tied if config.json says so.
        """
        return all(
            node.op_type in _PACKED
            and integers(node).get("bits", 4) <= 4
            and not _FUSED.search(name)
            for name, node in self._users.items()
            if name != _HEAD
        )

    @property
    def tied(self) -> bool:
        """Whether the head and the embedding read one stored tensor."""
        return _HEAD not in self._users or self._source(_HEAD) == self._source(_EMBEDDING)

    def tensors(
        self, *, hidden: int, queries: int, keys: int, feed_forward: int, tied: bool
    ) -> Iterator[tuple[str, Tensor]]:
        """`queries`, `keys` and `feed_forward` count the rows of a fused matrix's parts."""
        unrounded = self.like_bonsai
        for name, stored in self.graph.stored.items():
            # We have no use for a bias, but a model that has one must not open without it.
            if name.endswith(("layernorm.weight", ".Add.bias")) or name == _EMBEDDING:
                qtype, read = self.graph.floats(name).qtype, partial(self.graph.floats, name)
                yield _hf_name(name), Tensor(tuple(stored.dims), qtype, qtype.label, read)
        values = queries + keys
        cuts = {
            "qkv": {"q": slice(queries), "k": slice(queries, values), "v": slice(values, None)},
            "gate_up": {"gate": slice(feed_forward), "up": slice(feed_forward, None)},
        }
        for name, node in self._users.items():
            if tied and name == _HEAD:
                continue
            parts = {name: slice(None)}
            if fused := _FUSED.search(name):
                parts = {name.replace(fused[1], new): rows for new, rows in cuts[fused[1]].items()}
            packed = PackedNode(self.graph, node, hidden) if node.op_type in _PACKED else None
            for part, rows in parts.items():
                if packed:
                    yield part, packed.tensor(rows, unrounded=unrounded)
                else:
                    yield part, self._dense(node, rows)

    def _source(self, name: str) -> str:
        if not (node := self._users.get(name)):
            return name
        if node.op_type in _PACKED:
            return codes_name(self.graph, node)
        return self.graph.source(inputs(node)[node.op_type == "MatMul"])

    def _dense(self, node: onnx.NodeProto, rows: slice) -> Tensor:
        transposed = node.op_type == "MatMul"  # It takes [columns, rows].
        name = inputs(node)[transposed]
        if maker := self.graph.makers.get(name):
            name, transposed = inputs(maker)[0], not transposed
            if maker.op_type != "Transpose" or name in self.graph.makers:
                raise self.graph.unsupported(f"{node.name} takes its weights from {maker.op_type}")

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
