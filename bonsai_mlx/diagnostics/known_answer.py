"""What other engines are reported to generate from PrismML's published weights."""

from dataclasses import dataclass
from operator import attrgetter

from bonsai_mlx.base.errors import InputError
from bonsai_mlx.engine.engine import Engine
from bonsai_mlx.engine.options import Options
from bonsai_mlx.formats.matrix import QuantType
from bonsai_mlx.models.config import Config
from bonsai_mlx.models.loading.checkpoint import Checkpoint
from bonsai_mlx.models.published_shapes import HYBRID_SHAPES, SHAPES

_SIZES = attrgetter("architecture", "layers", "hidden", "feed_forward", "vocabulary")
_PLAIN = {"raw": True, "temperature": 0, "presence_penalty": 0, "repetition_penalty": 1}


@dataclass(frozen=True)
class KnownAnswerResult:
    """What `verify --known-answer --json` prints."""

    model: str
    passed: bool
    text: str
    token_ids: list[int]  # The prompt's too, so that a wrong tokenizer shows.
    expected_ids: list[int]


@dataclass(frozen=True)
class KnownAnswer:
    """A published model's greedy continuation of one raw prompt."""

    model: str
    config: Config
    qtype: QuantType
    prompt: str
    prompt_ids: list[int]
    answer_ids: list[int]

    def check(self, engine: Engine) -> KnownAnswerResult:
        options = Options.parse(_PLAIN | {"max_tokens": len(self.answer_ids)})
        (reply,) = engine.all_replies([engine.generation(self.prompt, options)])
        found = [*engine.tokenizer.encode(self.prompt), *reply.token_ids]
        expected = self.prompt_ids + self.answer_ids
        text = self.prompt + reply.text
        return KnownAnswerResult(self.model, found == expected, text, found, expected)


_CAPITALS = (
    "The capital of France is Paris. The capital of Japan is",
    [785, 6722, 315, 9625, 374, 12095, 13, 576, 6722, 315, 6323, 374],
    [26194, 13, 576, 6722, 315],
)
KNOWN_ANSWERS = [
    KnownAnswer(
        "Bonsai 2 4B",
        HYBRID_SHAPES["2-4b"],
        QuantType.TERNARY,
        "The capital of France is",
        [760, 6511, 314, 9338, 369],
        [11751, 13, 198, 760, 6511, 314],
    ),
    *(
        KnownAnswer(f"1-bit Bonsai {size.upper()}", config, QuantType.BINARY, *_CAPITALS)
        for size, config in SHAPES.items()
    ),
]


def known_answer(checkpoint: Checkpoint) -> KnownAnswer:
    """Find a model's known answer by its shape and quant type, since files get renamed."""
    for known in KNOWN_ANSWERS:
        if _SIZES(known.config) == _SIZES(checkpoint.config) and known.qtype is checkpoint.qtype:
            return known
    models = ", ".join(known.model for known in KNOWN_ANSWERS)
    raise InputError(
        f"No answer is known for {checkpoint.name}. There is one for each of {models}."
    )
