import errno
import fcntl
import os
import signal
from functools import cache

import pytest

import bonsai_mlx
from bonsai_mlx.backends import arithmetic
from bonsai_mlx.backends.state import StateLayout
from tests import checkpoints, mesa


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="add the slow tests, as CI does")


def pytest_collection_modifyitems(config, items):
    if not config.option.slow:
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    """Keep the developer's own settings, .env and caches out of the tests."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts deaf to it.
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("BONSAI_")]:
            patch.delenv(name)
        patch.setenv("BONSAI_CACHE", str(tmp_path_factory.mktemp("cache")))
        for name, value in mesa.LAVAPIPE.items():  # A process reads these only once.
            patch.setenv(name, value)
        patch.setenv("OLLAMA_MODELS", str(tmp_path_factory.mktemp("ollama")))
        patch.chdir(tmp_path_factory.mktemp("cwd"))
        yield


@pytest.fixture(scope="session")
def demo():
    return bonsai_mlx.load("demo", backend="cpu")


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """Return a function that makes, once, the checkpoint folder of a family of weights."""

    @cache
    def make(family="ternary", **changes):
        return checkpoints.write_folder(tmp_path_factory.mktemp(family), family, **changes)

    return make


@pytest.fixture
def no_locks(monkeypatch):
    """As on some network disks."""

    def unsupported(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", unsupported)


@pytest.fixture
def ran(record_property):
    """Call with a tier's name once it has matched the reference, for the closing report."""
    return lambda tier: record_property("tier", tier)


def pytest_terminal_summary(terminalreporter):
    passed = terminalreporter.stats.get("passed", [])
    if tiers := {tier for report in passed for _, tier in report.user_properties}:
        terminalreporter.write_line(f"Same bits as the reference: {', '.join(sorted(tiers))}")


@pytest.fixture(scope="session")
def root(tmp_path_factory):
    """Where the scenarios keep their models."""
    return tmp_path_factory.mktemp("scenarios")


@pytest.fixture
def unrounded(monkeypatch):
    """Neither int8 activations nor a float16 cache."""

    def product(x, integers, scales):
        return x @ (integers * scales[..., None]).reshape(len(integers), -1).T

    def float_page(state, precision, empty_page=StateLayout.empty_page):
        page = empty_page(state, precision)
        return page._replace(codes=page.codes.astype("float32"))

    monkeypatch.setattr(arithmetic, "packed_product", product)
    monkeypatch.setattr(arithmetic, "encode_kv", lambda x, precision: (x, x[:0, ..., 0]))
    monkeypatch.setattr(StateLayout, "empty_page", float_page)
