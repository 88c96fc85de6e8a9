"""Builds driver.c, and stands it in for the C extension beneath the real CPU backend."""

import fcntl
import hashlib
import struct
import subprocess
import sys
from itertools import chain, cycle
from pathlib import Path

import numpy as np

from bonsai_mlx.backends.cpu.recorder import QTYPES

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "bonsai_mlx/backends/cpu/csrc"
BUILDS = HERE.parents[1] / "build/tests"
SOURCES = [HERE / "driver.c", *(p for p in sorted(CSRC.rglob("*.c")) if p.name != "module.c")]
ZIG = [sys.executable, "-m", "ziglang", "cc"]
FLAGS = ["-std=c11", "-Wall", "-Werror", "-ffp-contract=off", "-fno-math-errno", f"-I{CSRC}"]

# As in csrc/costs.h, and such that each method is chosen: alone, or for what strips leave over.
COSTS = {
    "lookups": np.float32([4, 40, 40, 32, 320, 320, 999, 999]),
    "shared lookups": np.float32([40, 4, 20, 320, 32, 160, 999, 999]),
    "dots": np.float32([40, 40, 4, 320, 320, 32, 999, 999]),
    "strips and lookups": np.float32([4, 40, 40, 32, 320, 320, 1, 2]),
    "strips and dots": np.float32([40, 40, 4, 320, 320, 32, 1, 20]),
}


def build(compiler):
    """Compile the driver, unless these very sources have been compiled this way before."""
    texts = [path.read_text() for path in [*SOURCES, *sorted(CSRC.rglob("*.h")), *HERE.glob("*.h")]]
    folder = BUILDS / hashlib.sha256(repr([compiler, FLAGS, texts]).encode()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Tests run in several processes.
        if not (folder / "driver").exists():
            subprocess.check_call(
                [*compiler, *FLAGS, *SOURCES, "-lm", "-lpthread", "-o", folder / "driver"]
            )
    return folder / "driver"


class Remote:
    """The functions of `_native`, each run in a fresh driver process."""

    def __init__(self, *command):
        self.command = command
        # The steps take turns with the kernels. The first has the driver measure.
        self._costs = chain([np.zeros(8, np.float32)], cycle(COSTS.values()))

    def tiers(self):
        return subprocess.check_output(self.command, text=True).split()

    def device(self, tier, threads):
        return [tier, str(threads)]

    def program(self, ops, capacity):
        return ops

    def pack(self, device, qtype, codes, scales, panels):
        rows, columns = len(codes), codes.shape[1] * list(QTYPES)[qtype].group
        self._call(device, [0, qtype, rows, columns, codes.copy(), scales.copy(), panels])

    def run(self, device, ops, ids, positions, first_pages, outputs, rope_table, pages, *rest):
        given, spans, slots = rest or (None, None, ())
        job = [1, next(self._costs), len(ids), len(outputs)]
        job += [ids, positions, first_pages, outputs, rope_table]
        job += [len(pages), *pages, given, spans, len(slots), *slots, len(ops)]
        for *fields, epsilon in ops:
            job += [*fields, int(np.float32(epsilon).view(np.uint32))]
        self._call(device, job)

    def _call(self, device, job):
        arrays = list({id(item): item for item in job if isinstance(item, np.ndarray)}.values())
        numbers = {id(array): n for n, array in enumerate(arrays, 1)}
        words = [numbers.get(id(item), item) or 0 for item in job]
        message = struct.pack("<Q", len(arrays))
        message += b"".join(struct.pack("<Q", a.nbytes) + a.tobytes() for a in arrays)
        message += struct.pack(f"<{len(words)}Q", *words)
        done = subprocess.run([*self.command, *device], input=message, capture_output=True)
        assert done.returncode == 0 and not done.stderr, done.stderr.decode()
        at = 0
        for array in arrays:
            array.flat = np.frombuffer(done.stdout, array.dtype, array.size, at)
            at += array.nbytes
