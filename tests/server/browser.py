"""Headless Chromium, and a server whose model says what a test tells it to."""

import json
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

from bonsai_mlx.engine.engine import Engine
from tests.checkpoints import ROOT
from tests.isolation import only_loopback
from tests.serving import Server, eventually, patched

LAN_NAME = "bonsai.test"  # Resolves to loopback, but is no secure context for the browser.
# The first two start a costly renderer for each new profile. The list replaces Playwright's own, so
# the rest are those of its entries that matter here.
UNWANTED = (
    "WebUIOmniboxPopup", "WebUIOmniboxAimPopup", "AimEnabled", "MediaRouter", "OptimizationHints",
    "NetworkTimeServiceQuerying", "PreconnectToSearch", "HttpsUpgrades",
    "HttpsFirstBalancedModeAutoEnable", "PaintHolding",
)  # fmt: skip
FLAGS = [
    f"--disable-features={','.join(UNWANTED)}",
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    f"--host-resolver-rules=MAP {LAN_NAME} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def chromium(home):
    from playwright.sync_api import sync_playwright  # The server imports this file too.

    variables = {"PATH": os.environ["PATH"], "HOME": str(home), "LANG": "C.UTF-8"}
    with only_loopback(), sync_playwright() as playwright:
        program = shutil.which("chromium")
        with playwright.chromium.launch(executable_path=program, args=FLAGS, env=variables) as made:
            yield made


class Actor(Server):
    """The demo model, which speaks for itself unless it has been given its next reply."""

    def __init__(self, folder, *flags):
        self._folder = folder
        code = f"import sys; sys.path.insert(0, {str(ROOT)!r})\n"
        code += f"from tests.server.browser import act; act({str(folder)!r})"
        super().__init__("--draft", "off", "--threads", 1, *flags, command=patched(code))

    def will_say(self, *parts):
        """After each part but the last, it waits for `go_on`."""
        (self._folder / "gate").write_text("")
        (self._folder / "script").write_text(json.dumps(parts))

    def go_on(self):
        with (self._folder / "gate").open("a") as gate:
            gate.write(".")

    def forget(self):
        """Drop the script, and see that no reply still waits at the gate."""
        (self._folder / "script").unlink(missing_ok=True)
        (self._folder / "gate").write_text("." * 100)
        self.ask("/v1/completions", {"prompt": "Hi", "max_tokens": 1})

    @property
    def heard(self):
        """The messages and options of the latest request."""
        return json.loads((self._folder / "heard").read_text())


def act(place):
    """In the server."""
    make = Engine.generation
    script, gate, heard = (Path(place, name) for name in ("script", "gate", "heard"))

    def generation(engine, prompt, options):
        made = make(engine, prompt, options)
        heard.write_text(json.dumps({"messages": prompt, **options.given()}))
        if script.exists():
            chosen = tokens(engine.tokenizer, json.loads(script.read_text()))
            made.sampler.sample = lambda *_: next(chosen)
        return made

    def tokens(tokenizer, parts):
        for n, part in enumerate(parts):
            eventually(lambda n=n: len(gate.read_text()) >= n)
            yield from tokenizer.encode(part)
        yield min(tokenizer.end_ids)

    Engine.generation = generation
