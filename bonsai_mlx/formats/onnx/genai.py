"""Derives what config.json would say from onnxruntime-genai's genai_config.json and the graph."""

import math

import numpy as np

from bonsai_mlx.base.errors import ModelError
from bonsai_mlx.formats.fields import Fields
from bonsai_mlx.formats.matrix import QuantType
from bonsai_mlx.formats.onnx.graph import Graph, int_attributes

_SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
_TABLE_ERROR = {QuantType.F32: 1e-6, QuantType.F16: 2**-10, QuantType.BF16: 2**-7}


def derive_settings(genai: Fields, graph: Graph) -> Fields:
    model = genai.section("model")
    decoder = model.section("decoder")
    values: dict[str, object] = {key: decoder.get(key, int) for key in _SIZES}
    attributes = [attribute for node in graph.nodes for attribute in node.attribute]
    if any(a.name == "local_window_size" and a.i > 0 for a in attributes):
        raise graph.unsupported("its attention has a sliding window")
    if any(a.name in ("interleaved", "rotary_interleaved") and a.i for a in attributes):
        raise graph.unsupported("its RoPE is interleaved")
    if not any(node.op_type in ("Sigmoid", "Swish") for node in graph.nodes):
        raise _needs_config(graph, "activation")
    epsilons = {attribute.f for attribute in attributes if attribute.name == "epsilon"}
    if len(epsilons) != 1:
        raise _needs_config(graph, "norm epsilon")
    values |= {
        "model_type": model.get("type", str),
        "max_position_embeddings": model.get("context_length", int),
        "head_dim": decoder.get("head_size", int),
        "intermediate_size": _feed_forward(graph),
        "rms_norm_eps": epsilons.pop(),
        "rope_theta": _rope_base(graph, decoder.get("head_size", int)),
    }
    return Fields(values, genai.source)


def _feed_forward(graph: Graph) -> int:
    for node in graph.nodes:
        if "/down_proj/MatMul" in str(node.name) and len(node.input) > 1:
            return int_attributes(node).get("K") or graph.floats(graph.source(node.input[1])).rows
    raise _needs_config(graph, "feed-forward width")


def _rope_base(graph: Graph, head_dim: int) -> float:
    """The roundest base that gives the graph's tables of cosines and sines."""
    if not {"cos_cache", "sin_cache"} <= graph.initializers.keys():
        raise _needs_config(graph, "RoPE base")
    cosines, sines = graph.floats("cos_cache"), graph.floats("sin_cache")
    if cosines.data.shape != sines.data.shape or cosines.columns * 2 != head_dim:
        raise _needs_config(graph, "RoPE base")
    positions = 2 ** np.arange((cosines.rows - 1).bit_length())
    exponents = -2 * np.arange(cosines.columns) / head_dim
    with np.errstate(all="ignore"):
        table = cosines[positions].floats() + 1j * sines[positions].floats().astype(np.float64)
        # Each row says how many whole turns the next has made, which then refines the frequency.
        frequency = np.float64(0)
        for position, angle in zip(positions, np.angle(table[:, -1]), strict=True):
            turns = np.rint((frequency * position - angle) / math.tau)
            frequency = (angle + turns * math.tau) / position
        for digits in range(1, 9):
            base = float(f"{frequency ** (1 / exponents[-1]):.{digits}g}")
            angles = positions[:, None] * base**exponents
            # The exporter worked out its angles in float32.
            allowed = _TABLE_ERROR[cosines.qtype] + 2e-6 * angles
            if (np.abs(np.exp(1j * angles) - table) <= allowed).all():
                return base
    raise _needs_config(graph, "RoPE scaling")


def _needs_config(graph: Graph, what: str) -> ModelError:
    return ModelError(
        f"{graph.path.absolute().parent} does not say the model's {what}. "
        "Copy in config.json from the checkpoint that it was exported from."
    )
