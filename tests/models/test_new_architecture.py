"""A new architecture is one module and a line in the registry."""

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from torch.nn import functional

import bonsai_mlx
from bonsai_mlx import registry
from bonsai_mlx.backends.state import Precision
from bonsai_mlx.convert import convert
from bonsai_mlx.models.registry import ARCHITECTURES
from tests import checkpoints
from tests.gpus import make_device, needs_gpu
from tests.helpers import assert_same_bits, engine_of, mean_kl, token_ids
from tests.models.toy import MIXER_EPSILON, ToyConfig

HEADS, KV_HEADS, LAYERS, IDS = 8, 2, 4, token_ids(70)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "toy", ToyConfig)


def write_toy(folder, size=32):
    rng = np.random.default_rng(0)

    def matrix(rows, columns):
        return (rng.integers(-1, 2, (rows, columns)) / 16).astype(np.float32)

    weights = {"lexicon": matrix(333, 128) * 2, "guesses": matrix(333, 128) * 4}
    weights["last_gain"] = rng.uniform(0.5, 1.5, 128).astype(np.float32)
    for n in range(LAYERS):
        rows, columns = (512, 256) if n % 2 else ((HEADS + 2 * KV_HEADS) * size, HEADS * size)
        weights |= {f"stages.{n}.in": matrix(rows, 128), f"stages.{n}.out": matrix(128, columns)}
        weights[f"stages.{n}.gain"] = rng.uniform(0.5, 1.5, 128).astype(np.float32)
    settings = {"model_type": "toy", "num_hidden_layers": LAYERS, "intermediate_size": 256}
    settings |= {"num_attention_heads": HEADS, "head_dim": size, "rope_scaling": None}
    checkpoints.write_side_files(
        folder, checkpoints.CONFIG | settings | {"tie_word_embeddings": False}
    )
    save_file({f"toy.{name}": w for name, w in weights.items()}, folder / "model.safetensors")
    return {name: torch.tensor(values) for name, values in weights.items()}


def in_pytorch(w, size=32):
    angles = torch.arange(len(IDS))[:, None] * 1e4 ** (-torch.arange(0, size, 2) / size)

    def with_rope(heads):
        turned = torch.complex(*heads.chunk(2, -1)) * torch.polar(torch.tensor(1.0), angles)
        return torch.cat([turned.real, turned.imag], -1)

    x = w["lexicon"][IDS]
    for n in range(LAYERS):
        normed = functional.rms_norm(x, [128], w[f"stages.{n}.gain"], [1e-6, MIXER_EPSILON][n % 2])
        wide = normed @ w[f"stages.{n}.in"].T
        if n % 2:
            mixed = functional.silu(wide[:, :256]) * wide[:, 256:]
        else:
            q, k, v = wide.view(len(IDS), -1, size).transpose(0, 1).split([HEADS, *[KV_HEADS] * 2])
            heads = functional.scaled_dot_product_attention(
                with_rope(q), with_rope(k), v, is_causal=True, enable_gqa=True
            )
            mixed = heads.transpose(0, 1).flatten(1)
        x = x + mixed @ w[f"stages.{n}.out"].T
    return (functional.rms_norm(x, [128], w["last_gain"], 1e-6) @ w["guesses"].T).numpy()


def test_it_converts_loads_and_generates_as_pytorch_would(tmp_path):
    expected = in_pytorch(write_toy(tmp_path / "toy"))
    path = convert(tmp_path / "toy", tmp_path / "toy.gguf", "pq2_0").path
    model = bonsai_mlx.load(path, backend="cpu")
    logits = model.logits(IDS)
    assert mean_kl(expected, logits) < 1e-3 < 0.5 < mean_kl(expected, logits[::-1])
    assert model.shapes["stage0.in"] == (384, 128) and model.weight("words").kind == "ternary"
    assert_same_bits(bonsai_mlx.load(tmp_path / "toy", backend="reference").logits(IDS), logits)
    assert mean_kl(expected, bonsai_mlx.load(path, backend="mlx").logits(IDS)) < 1e-3

    reply = model.generate(IDS[:60], temperature=0, max_tokens=9, ignore_eos=True)
    tokens = checkpoints.tokenizer().get_vocab_size()
    rows = model.logits(IDS[:60] + reply.token_ids)[59:-1, :tokens]
    assert reply.token_ids == rows.argmax(1).tolist()
    halves_in_a_page = LAYERS // 2 * KV_HEADS * 2 * 64 * 32
    assert engine_of(model).core.pool.size(Precision.F16) == 2 * halves_in_a_page


@needs_gpu
def test_a_gpu_checks_and_runs_it_too(tmp_path, monkeypatch):
    write_toy(tmp_path, size=64)
    device = make_device(thorough=False)
    monkeypatch.setitem(registry.BACKENDS, "metal", registry.GpuEntry("metal", lambda: device))
    assert_same_bits(*(bonsai_mlx.load(tmp_path, backend=b).logits(IDS) for b in ("metal", "cpu")))
