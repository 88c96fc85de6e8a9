"""Build, check and time `cuda` or `vulkan` on a machine with a card, in under ten minutes.

python -m scripts.check_card [--vulkan] [PATH/TO/llama-bench] [STAGE ...]

The script uses this Python, which must have the project's dependencies and the backend's extra, and
needs no network. The build stage always runs. Stages go on after a failure, and each has a
deadline; together they make 590 seconds.
"""

import hashlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

ROOT = Path(__file__).parents[1]
FILES = Path(tempfile.gettempdir(), "bonsai-check-card")
MODELS = [(size, quant) for size in ("1.7b", "8b") for quant in ("q1_0_g128", "q2_0")]
MODELS += [("2-2b", "q2_0"), ("2-9b", "q2_0")]  # Hybrids, with the least and the largest block.
TOWERS = {"2B": (24, 1024, 4096, 16, 2048), "27B": (27, 1152, 4304, 16, 5120)}  # As VisionConfig.
TOWER_SIDES = (16, 32)  # Of the images, in tokens. Only the first is compared with `cpu`.
_ONLY_WITH_CUDA = ("sanitizer", "threads")
_SANITIZERS = ("memcheck", "racecheck")
# Each step is a list of (sequence, new tokens): prefill, decode, a draft, and batches.
STEPS = [[(0, 100)], [(0, 1)], [(0, 1)], [(0, 4)], [(n, 3) for n in range(12)], [(0, 1), (1, 1)]]


def python(*arguments: object) -> None:
    subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, check=True)


def build(bench: str, gpu: str) -> None:
    python("-m", "pip", "install", "--quiet", "--no-build-isolation", "--no-deps", "-e", ".")
    python("-c", "import bonsai_mlx.backends.cpu._native")  # The install passes without it.


def doctor(bench: str, gpu: str) -> None:
    python("-m", "bonsai_mlx", "doctor")


def kernels(bench: str, gpu: str) -> None:
    """Check the backend's own kernels and the Mac's, in every variant."""
    from bonsai_mlx import registry
    from bonsai_mlx.backends.gpu.tuning.choices import variants_to_check
    from bonsai_mlx.backends.gpu.tuning.report import subjects
    from bonsai_mlx.backends.gpu.variant import Variant

    entry = registry.usable(gpu)
    assert isinstance(entry, registry.GpuEntry)
    faults = []
    for label, check, varied in subjects(entry.device):
        for default in (entry.device.default, Variant()):
            for variant in variants_to_check(default, varied):
                if fault := check.first_fault(variant):
                    faults.append(f"{label}: {fault.reason} in {variant}")
    python("-m", "bonsai_mlx", "verify", "-m", "demo", "--backend", f"{gpu},cpu")  # Replays steps.
    sys.exit("\n".join(faults[:12]) or 0)


def sanitizer(bench: str, gpu: str) -> None:
    program = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    if not os.path.exists(program):
        sys.exit("This stage needs compute-sanitizer, from NVIDIA's CUDA Toolkit.")
    flags = ["--error-exitcode=1", "--print-limit=5", "--report-api-errors=no"]
    stage = [sys.executable, "-m", "scripts.check_card", "--within", "kernels", bench, gpu]
    tools = [subprocess.Popen([program, f"--tool={t}", *flags, *stage]) for t in _SANITIZERS]
    sys.exit(max(abs(tool.wait()) for tool in tools))


def hashes(bench: str, gpu: str) -> None:
    from bonsai_mlx.backends.state import Precision, pages_for
    from bonsai_mlx.backends.step import Span
    from bonsai_mlx.base.machine import thread_count
    from bonsai_mlx.engine.loading.backend_selection import load_network
    from bonsai_mlx.models.loading.opening import open_checkpoint
    from bonsai_mlx.registry import Resources

    resources = Resources(thread_count(None), tuple(Precision))
    for size, quant in MODELS:
        checkpoint = open_checkpoint(_file(size, quant))
        pair = [load_network(checkpoint, name, resources) for name in (gpu, "cpu")]
        for precision in Precision:
            lengths = [0] * 12
            for step in STEPS:
                spans = []
                for n, count in step:
                    start, lengths[n] = lengths[n], lengths[n] + count
                    pages = tuple(range(2 * n, 2 * n + pages_for(lengths[n])))
                    spans.append(Span(start, lengths[n], min(count, 4), pages, precision, n))
                ids = [(7 * at + 1) % 333 for span in spans for at in range(span.start, span.stop)]
                if len({network.run(spans, ids).tobytes() for network in pair}) > 1:
                    sys.exit(
                        f"{size} {quant}: {gpu} differs from cpu in {precision.label} in {step}"
                    )
        variant = vars(pair[0].backend)["variant"]
        print(f"{size} {quant}: the same logits in each precision, with {variant}", flush=True)
        tiles = variant.gemm or not variant.matrix_unit  # The tuner may refuse Vulkan's.
        if not (tiles and variant.attention_units and variant.replay):
            sys.exit("The model had to do without int8 instructions or replay.")


def towers(bench: str, gpu: str) -> None:
    """Compare vision towers' rows with `cpu`'s, and time them, on random Q8_0 weights."""
    from bonsai_mlx import registry
    from bonsai_mlx.backends.state import StateLayout
    from bonsai_mlx.base.machine import thread_count
    from bonsai_mlx.models.vision_config import VisionConfig
    from bonsai_mlx.models.vision_tower import VisionTower
    from tests.random_vision import encoded, random_pixels, random_tower

    state, resources = StateLayout(1, 1, 64), registry.Resources(thread_count(None))
    card, cpu = (registry.usable(name).create(state, resources) for name in (gpu, "cpu"))
    images = [random_pixels(side, side) for side in TOWER_SIDES]
    for name, sizes in TOWERS.items():
        config = VisionConfig(*sizes)
        one = random_tower(replace(config, blocks=1))  # All blocks share their weights, for speed.
        tensors = {
            k.replace("blk.0", f"blk.{n}"): one[k] for n in range(config.blocks) for k in one
        }
        rows = [encoded(each.encoder_ops(), tensors, images[0], config) for each in (card, cpu)]
        ours, expected = (hashlib.sha256(each.tobytes()).hexdigest()[:16] for each in rows)
        if ours != expected:
            sys.exit(f"The {name}'s tower: {gpu} gives {ours}, and cpu gives {expected}.")
        print(f"The {name}'s tower: the same rows, {ours}", flush=True)
        tower = VisionTower(config, tensors.__getitem__, card.encoder_ops())
        list(tower.encode(images[0]))  # This loads the weights.
        for side, pixels in zip(TOWER_SIDES, images, strict=True):
            start = time.perf_counter()
            list(tower.encode(pixels))
            print(f"{side * side:,} tokens: {time.perf_counter() - start:.3f} s", flush=True)


def speed(bench: str, gpu: str) -> None:
    for size, quant in MODELS:
        print(size, quant, flush=True)
        _compare(_file(size, quant), bench, "--backend", gpu, "--rounds", 2)


def depth(bench: str, gpu: str) -> None:
    """Time q8 and q4 against f16 through a long prompt, with heads of 128 and of 256."""
    for size, quant in (MODELS[0], MODELS[-2]):
        print(size, quant, flush=True)
        python("-m", "scripts.kv_speed", _file(size, quant), "--backend", gpu)


def threads(bench: str, gpu: str) -> None:
    for count in (n for n in (1, 2, 4, 8, 16) if n <= len(os.sched_getaffinity(0))):
        print(f"{count} threads", flush=True)
        sizes = ("--prefill", 64, "--decode", 16, "--rounds", 1)
        _compare(_file(*MODELS[0]), bench, "--backend", "cpu", "--threads", count, *sizes)


def _compare(model: Path, bench: str, *flags: object) -> None:
    python("scripts/compare.py", model, *([bench] if bench else []), *flags)


def _file(size: str, quant: str) -> Path:
    """Random weights in a published shape, with the demo's tokenizer, which llama.cpp opens too."""
    from bonsai_mlx.convert.converter import write_gguf
    from bonsai_mlx.convert.targets import TARGETS
    from bonsai_mlx.models.loading.opening import open_checkpoint
    from bonsai_mlx.models.loading.synthetic import published_checkpoint

    if not (path := FILES / f"{size}-{quant}.gguf").exists():
        FILES.mkdir(exist_ok=True)
        model = published_checkpoint(size, size, TARGETS[quant].qtype)
        write_gguf(replace(model, vocabulary=open_checkpoint("demo").vocabulary), path, quant)
    return path


STAGES: dict[str, tuple[Callable[[str, str], None], int]] = {
    stage.__name__: (stage, seconds)
    for stage, seconds in [
        (build, 70),
        (kernels, 40),
        (hashes, 110),
        (towers, 40),
        (speed, 90),
        (depth, 50),
        (sanitizer, 90),
        (doctor, 60),
        (threads, 40),
    ]
}


def _passes(name: str, bench: str, gpu: str) -> bool:
    command = [sys.executable, "-m", "scripts.check_card", "--within", name, bench, gpu]
    with subprocess.Popen(command, cwd=ROOT, start_new_session=True) as process:
        try:
            return process.wait(STAGES[name][1]) == 0
        except subprocess.TimeoutExpired:
            print("Out of time.")
            return False
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)


def main(arguments: list[str]) -> None:
    if arguments[:1] == ["--within"]:
        return STAGES[arguments[1]][0](*arguments[2:])
    gpu = "vulkan" if "--vulkan" in arguments else "cuda"
    arguments = [word for word in arguments if word != "--vulkan"]
    stages = [name for name in STAGES if gpu == "cuda" or name not in _ONLY_WITH_CUDA]
    bench = next((os.path.abspath(word) for word in arguments if word not in STAGES), "")
    if bench and not os.access(bench, os.X_OK):
        sys.exit(f"{bench} is neither a program nor one of the stages: {', '.join(STAGES)}.")
    failed = []
    for name in dict.fromkeys(["build", *([w for w in arguments if w in STAGES] or stages)]):
        print(f"\n== {name}", flush=True)
        start, passed = time.perf_counter(), _passes(name, bench, gpu)
        print(f"== {name}: {'ok' if passed else 'FAILED'} in {time.perf_counter() - start:.0f} s")
        if not passed:
            failed.append(name)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main(sys.argv[1:])
