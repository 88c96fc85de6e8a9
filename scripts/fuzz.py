"""Feed damaged input to the parsers that we wrote, and report all but a BonsaiError or a clean 4xx.

    python -m scripts.fuzz [--seconds 120] [--seed 0] [--only TARGET] [--trial N] [--keep FOLDER]

A trial depends only on its seed, target and number, so `--trial` repeats it alone.
"""

import argparse
import faulthandler
import json
import random
import resource
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import Message

from bonsai_mlx import BonsaiError
from bonsai_mlx.engine.options import Options
from bonsai_mlx.formats.images import ImageFile
from tests.formats.damage import FILES, refused
from tests.helpers import WEATHER, load_engine, mutated
from tests.image_files import exif, noise, saved
from tests.server.bodies import BODIES, assert_refused
from tests.serving import Server

MAX_SECONDS, MAX_MEMORY = 30, 4 << 30  # For one trial, and for the whole process.
EDGES = [0, 1, 2, 3, 8, 9, 42, 127, 128, 255, 2**15, 2**31 - 1, 2**31, 2**32, 2**62, -1]
_INT32 = [edge for edge in EDGES if edge < 2**31]
FRAGMENTS = [
    *(f"<{end}{tag}>".encode() for tag in ("think", "tool_call") for end in ("", "/")),
    *(b"\n", b'"', b"\\", b"{", b"}", b"[" * 2000, b"\\ud800", b"NaN", b"1e999", b"9" * 5000),
    *(b"\xff", b"\xf0\x9f", b"\0"),
]

# Makes one damaged input, saves it in the target's folder, and returns whether it was accepted.
Trial = Callable[[random.Random], bool]


def damaged(data: bytes, rng: random.Random, reach: int) -> bytes:
    """Make a few edits in the first `reach` bytes. Most keep the length, and so the offsets."""
    edited = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, size = rng.randrange(min(reach, len(edited)) or 1), rng.choice([1, 4, 8])
        match rng.randrange(10):
            case 0:
                del edited[at : at + rng.choice([size, len(edited)])]
            case 1:
                edited[at:at] = rng.choice(FRAGMENTS)
            case 2 | 3:
                source = rng.randrange(min(reach, len(data)))
                edited[at : at + size] = data[source : source + size]
            case 4 | 5:
                edited[at : at + 1] = rng.randbytes(1)
            case _:
                edited[at : at + size] = (rng.choice(EDGES) % 256**size).to_bytes(size, "little")
    return bytes(edited)


def damaged_gguf(data: bytes, rng: random.Random) -> bytes:
    """The vocabulary is most of the header, so aim at the settings and the table of tensors."""
    marks = (b"GGUF", b"token_embd", b"tokenizer.ggml", b"block_count", b"prism.", b"weight_names")
    start = rng.choice([data.index(mark) for mark in marks if mark in data])
    return data[:start] + damaged(data[start:], rng, rng.choice([700, 700, 9000]))


def damaged_safetensors(data: bytes, rng: random.Random) -> bytes:
    end = 8 + int.from_bytes(data[:8], "little")
    if rng.random() < 0.3:
        return damaged(data, rng, end)
    table = json.loads(data[8:end]) | {"__metadata__": {"format": "pt"}}
    if rng.random() < 0.2:  # Some values have rules too: signs, scales and rates of decay.
        start = end + rng.choice(list(table.values())).get("data_offsets", [0])[0]
        return data[:start] + damaged(data[start:], rng, 8)
    header = json.dumps(mutated(table, rng)).encode()
    return len(header).to_bytes(8, "little") + header + data[end:]


def damaged_json(data: bytes, rng: random.Random) -> bytes:
    return json.dumps(mutated(json.loads(data), rng)).encode()


def damaged_onnx(data: bytes, rng: random.Random) -> bytes:
    """Edits of bytes seldom get past protobuf, so most change one field of a valid message."""
    if rng.random() < 0.2:
        return damaged(data, rng, len(data))
    model = onnx.ModelProto.FromString(data)
    fields = list(_fields(model))
    message, name, value = rng.choice(fields)
    others = [other for _, same, other in fields if same == name and type(other) is type(value)]
    if isinstance(value, Message) or rng.random() < 0.2:
        message.ClearField(name)
    elif isinstance(value, bytes):
        setattr(message, name, damaged(value, rng, len(value)) if value else b"x")
    elif isinstance(value, str):
        setattr(message, name, rng.choice([*others, "", "-1", "9" * 30, "x"]))
    elif isinstance(value, int | float):
        setattr(message, name, rng.choice(others if name in ("type", "data_location") else _INT32))
    elif isinstance(value[0], int):
        value[rng.randrange(len(value))] = rng.choice(_INT32)
    else:
        del value[rng.randrange(len(value))]
    return model.SerializeToString()


def _fields(message: Message) -> Iterator[tuple[Any, str, Any]]:
    for described, value in message.ListFields():
        yield message, described.name, value
        if described.message_type:
            for child in [value] if isinstance(value, Message) else value:
                yield from _fields(child)


@contextmanager
def model_file(
    name: str, damage: Callable[[bytes, random.Random], bytes], folder: Path
) -> Iterator[Trial]:
    source, path = FILES[name](folder)
    good = path.read_bytes()

    def trial(rng: random.Random) -> bool:
        data = damage(good, rng)
        path.unlink()  # An earlier trial's model may still map the old file.
        path.write_bytes(data)
        return not refused(source)

    yield trial


@contextmanager
def replies(folder: Path) -> Iterator[Trial]:
    """No reply is refused, so one counts as accepted if it still makes a call."""
    engine = load_engine("demo", backend="cpu", threads=1)

    def parsed(pieces: list[bytes], options: Options) -> tuple[str, str, str]:
        parser = engine.prompts.build("Hi", options)[1].parser
        parts = [parser.feed(piece) for piece in pieces] + [parser.feed(b"", last=True)]
        calls = [[call.name, call.arguments] for part in parts for call in part.tool_calls]
        text, reasoning = "".join(p.text for p in parts), "".join(p.reasoning for p in parts)
        return text, reasoning, json.dumps(calls, allow_nan=False)

    def trial(rng: random.Random) -> bool:
        call = {"name": WEATHER["name"], "arguments": {"city": "Oslo", "days": [1]}}
        inside = json.dumps(mutated(call, rng) if rng.random() < 0.5 else call)
        data = f"<think>\nHm.\n</think>\n\nÉh bien.\n<tool_call>\n{inside}\n</tool_call>".encode()
        for _ in range(rng.randrange(3)):
            at = rng.randrange(len(data))
            data = data[:at] + rng.choice(FRAGMENTS) + data[at + rng.randrange(3) :]
        data = damaged(data, rng, len(data)) if rng.random() < 0.3 else data
        (folder / "reply").write_bytes(data)
        stop, size = rng.choice([None, "bien", "\n<", "}\n"]), rng.randint(1, 9)
        options = Options.parse({"tools": [WEATHER], "think": rng.random() < 0.8, "stop": stop})
        whole = parsed([data], options)
        pieces = [data[at : at + size] for at in range(0, len(data), size)]
        assert parsed(pieces, options) == whole, "the way that the bytes were cut matters"
        return whole[2] != "[]"

    yield trial


@contextmanager
def images(folder: Path) -> Iterator[Trial]:
    kinds = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
    files = [saved(noise(9, 7), kind, exif=exif(6)) for kind in kinds]

    def trial(rng: random.Random) -> bool:
        data = damaged(rng.choice(files), rng, rng.choice([60, 1000]))
        (folder / "image").write_bytes(data)
        assert ImageFile(data).pixels(64, 32).shape == (32, 64, 3)
        return True

    with warnings.catch_warnings(action="ignore"):  # Pillow warns of damaged metadata.
        yield trial


@contextmanager
def requests(folder: Path) -> Iterator[Trial]:
    def trial(rng: random.Random) -> bool:
        path = rng.choice(list(BODIES))
        body = BODIES[path] | ({"stream": rng.random() < 0.3} if "stream" in BODIES[path] else {})
        if rng.random() < 0.2:  # A field from another protocol.
            body |= [rng.choice(list(rng.choice(list(BODIES.values())).items()))]
        for _ in range(rng.choice([1, 1, 2])):
            body = mutated(body, rng)
        data = json.dumps(body).encode()
        data = damaged(data, rng, len(data)) if rng.random() < 0.2 else data
        (folder / "request").write_bytes(f"{path}\n".encode() + data)
        logged = len(server.log)
        status, answer, _ = server.ask(path, data)
        news = server.log[logged:]  # A stream has its 200 before it fails.
        assert "Internal error" not in news and "Traceback" not in news, news
        if status != 200:
            assert_refused(path, status, answer)
        return status == 200

    server = Server("-n", 3, "--backend", "cpu", "--threads", 1)
    with server.process:
        try:
            yield trial
        finally:
            server.process.kill()


TARGETS = {
    "gguf": partial(model_file, "q2_0", damaged_gguf),
    "safetensors": partial(model_file, "safetensors", damaged_safetensors),
    "mlx": partial(model_file, "mlx", damaged_safetensors),
    "hybrid": partial(model_file, "hybrid", damaged_gguf),
    "pack": partial(model_file, "pack", damaged_safetensors),
    "pack-settings": partial(model_file, "pack settings", damaged_json),
    "onnx": partial(model_file, "onnx", damaged_onnx),
    "images": images,
    "replies": replies,
    "requests": requests,
}


class Hang(BaseException):
    """Not an Exception, so that the code under test cannot take it for bad input."""


@dataclass
class Report:
    outcomes: Counter[bool] = field(default_factory=Counter)  # By whether it was accepted.
    faults: dict[str, str] = field(default_factory=dict)  # The first at each place.


def fuzz(target: str, seed: int, trials: Iterable[int], folder: Path) -> Report:
    def hang(*_: object) -> None:
        raise Hang(f"no end after {MAX_SECONDS} seconds")

    report, handler = Report(), signal.signal(signal.SIGALRM, hang)
    with TARGETS[target](folder) as trial:
        for number in trials:
            (folder / "trial").write_text(str(number))  # For a crash, which reports nothing.
            signal.alarm(MAX_SECONDS)
            try:
                report.outcomes[trial(random.Random(f"{seed} {target} {number}"))] += 1
            except BonsaiError:
                report.outcomes[False] += 1
            except (Exception, Hang) as error:
                frames = traceback.extract_tb(error.__traceback__)
                frame = frames[-2 if isinstance(error, Hang) else -1]
                place = f"{type(error).__name__} at {frame.filename}:{frame.lineno}"
                if isinstance(error, AssertionError):  # One check finds many faults.
                    place += " " + str(error).partition("Internal error")[2].partition("\n")[0]
                report.faults.setdefault(place, f"--trial {number}: {error!s:.300}")
            finally:
                signal.alarm(0)
    signal.signal(signal.SIGALRM, handler)
    return report


def for_seconds(seconds: float) -> Iterator[int]:
    end = time.monotonic() + seconds
    yield from takewhile(lambda _: time.monotonic() < end, count())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=120, help="for all targets together")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=TARGETS, action="append")
    parser.add_argument("--trial", type=int, help="run just this one")
    parser.add_argument("--keep", type=Path, help="leave each target's last input in this folder")
    given = parser.parse_args()
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY, MAX_MEMORY))

    targets, failed = given.only or list(TARGETS), False
    with tempfile.TemporaryDirectory() as scratch:
        for target in targets:
            (folder := Path(given.keep or scratch) / target).mkdir(parents=True, exist_ok=True)
            timed = for_seconds(given.seconds / len(targets))
            report = fuzz(
                target, given.seed, timed if given.trial is None else [given.trial], folder
            )
            print(f"{target}: {report.outcomes[True]:,} accepted, {report.outcomes[False]:,} not")
            for place, fault in report.faults.items():
                print(f"  {place}\n    --seed {given.seed} --only {target} {fault}")
            failed |= bool(report.faults)
            sys.stdout.flush()
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
