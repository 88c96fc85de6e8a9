"""A package imports only from itself and from the layers below its own."""

import ast

from tests.checkpoints import ROOT

LAYERS = [
    {"__main__"},
    {"cli"},
    {"__init__", "batch", "diagnostics", "server"},
    {"protocols"},
    {"api", "convert"},
    {"image"},
    {"engine"},
    {"models", "text"},
    {"registry"},
    {"metal"},
    {"backends", "hub"},
    {"formats"},
    {"base"},
]
DEPTHS = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def imported(source):
    """The parts of the package that this source imports. A name of the root's own is the root."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "a relative import"
            start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for top, part, *_ in (f"{start}{name.name}.".split(".") for name in node.names):
                if top == "bonsai_mlx":
                    yield part if part in DEPTHS else "__init__"


def upward(own, source):
    return [used for used in imported(source) if used != own and DEPTHS[used] <= DEPTHS[own]]


def test_imports_point_down():
    found = {}
    for top in ("bonsai_mlx", "metal", "convert"):
        for path in (ROOT / top).rglob("*.py"):
            own = path.relative_to(ROOT / top).parts[0] if top == "bonsai_mlx" else top
            found[path] = upward(own.removesuffix(".py"), path.read_text())
    assert len(found) > 100 and {path: names for path, names in found.items() if names} == {}


def test_each_way_to_import_upward_or_sideways_is_noticed():
    lines = (
        "import bonsai_mlx.api\nfrom bonsai_mlx import load\ndef f(): from bonsai_mlx import text"
    )
    assert upward("models", lines) == ["api", "__init__", "text"]
