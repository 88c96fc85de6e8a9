"""What many tests share."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import bonsai_mlx
from bonsai_mlx import registry
from bonsai_mlx.engine.loading.settings import LoadSettings
from bonsai_mlx.engine.loading.startup import start_engine

TIERS = [f"cpu:{tier}" for tier in registry.cpu_tiers()]
COMMAND = [sys.executable, "-m", "bonsai_mlx"]


def need(program):
    """Skip without a program, except on Linux CI, which installs them all."""
    if not shutil.which(program):
        required = os.environ.get("CI") and sys.platform == "linux"
        (pytest.fail if required else pytest.skip)(f"needs {program}")


def token_ids(count, seed=0, vocabulary=333):
    return np.random.default_rng(seed).integers(vocabulary, size=count).tolist()


def logits(source, count=20, **options):
    return bonsai_mlx.load(source, **options).logits(token_ids(count))


def assert_same_bits(actual, expected):
    assert np.isfinite(expected).all() and np.any(expected)
    np.testing.assert_array_equal(actual.view(np.uint32), expected.view(np.uint32))


def relative_errors(found, expected):
    """For each row."""
    return np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)


def mean_kl(expected, actual):
    def log_softmax(x):
        x = x.astype(np.float64) - x.max(axis=-1, keepdims=True)
        return x - np.log(np.exp(x).sum(axis=-1, keepdims=True))

    p, q = log_softmax(expected), log_softmax(actual)
    return float((np.exp(p) * (p - q)).sum(axis=-1).mean())


def run(*arguments, variables=None, **details):
    """Run the command as a user would, and check that it shows no traceback."""
    details.setdefault("input", "")
    details.setdefault("stdout", subprocess.PIPE)
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        env=os.environ | (variables or {}),
        stderr=subprocess.PIPE,
        text=True,
        timeout=300,
        **details,
    )
    assert "Traceback" not in done.stderr and "Exception" not in done.stderr, done.stderr
    return done


ODD_VALUES = [
    None,
    True,
    -1,
    0,
    7,
    2**70,
    1e300,
    0.5,
    float("nan"),
    "",
    "x",
    "\ud800",
    [],
    [[]],
    [1],
    {},
    {"type": 1},
]


def mutated(value, rng):
    """Return JSON with one value, somewhere, swapped for one that does not belong."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        return rng.choice(ODD_VALUES)
    copy, key = (
        value.copy(),
        rng.choice(list(value) if isinstance(value, dict) else range(len(value))),
    )
    copy[key] = mutated(value[key], rng)
    return copy


_CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Le <temps> à une ville", "parameters": _CITY}


def reports_the_weather(text):
    """The demo repeats both results and both cities, but is too small to pair them reliably."""
    return sorted(text.split()) == sorted("It is sunny in Paris. It is rainy in Tokyo.".split())  # noqa: SIM905


def create_backend(name, model, threads=2):
    return registry.usable(name).create(model.config.state, registry.Resources(threads))


def in_memory(checkpoint, **options):
    """Load a checkpoint that has no file."""
    return bonsai_mlx.Model(start_engine(checkpoint, LoadSettings.parse(**options)))


def engine_of(model):
    """The engine behind a model. Tests reach past the public interface only here."""
    return model._engine


def backend_of(model):
    return engine_of(model).network.backend


def load_engine(source, **options):
    return engine_of(bonsai_mlx.load(source, **options))
