"""Every option of `load` and `generate`, declared once, with its type, its check and its help.

The options are the keys of two TypedDicts, so that a user's type checker knows the keywords. The
dataclasses of checked values (`Options` and `LoadSettings`) and the commands' flags are derived
from the annotations. `--help` imports this module, so it must not import NumPy.
"""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, TypedDict, Union, get_args

from bonsai_mlx.base.checks import check_path, check_switch
from bonsai_mlx.engine import option_checks as checks
from bonsai_mlx.engine.option_checks import Check, integer, number
from bonsai_mlx.text.thinking import EFFORTS

if TYPE_CHECKING:
    from PIL.Image import Image

    from bonsai_mlx.engine.sampling.processors import LogitsProcessor
    from bonsai_mlx.text.tools.definitions import Tool

# PrismML's sampling defaults, for a model that has none of its own.
MAX_TOKENS, TEMPERATURE, TOP_K, TOP_P = 2048, 0.5, 20, 0.85
PRESETS: dict[str, dict[str, float]] = {
    "greedy": {"temperature": 0},
    "precise": {"temperature": 0.1, "top_k": 10, "top_p": 0.5},
    "balanced": {"temperature": 0.7, "top_k": 40, "top_p": 0.9},
    "creative": {"temperature": 1, "top_k": 0, "top_p": 0.95},
    "code": {"temperature": 0.2, "top_k": 10, "top_p": 0.8},
}
# The kinds of structured output. A reply has at most one.
OUTPUT_FORMS = ("schema", "regex", "grammar")

# For an option that is given, the inherited options that `Options.with_defaults` then clears.
OVERRIDES = {
    "preset": tuple(PRESETS["balanced"]),
    "reasoning_effort": ("think",),
    **dict.fromkeys(OUTPUT_FORMS, OUTPUT_FORMS),
}

QUANTS = {"q8_0": "INT8", "q4_0": "INT4"}  # Each value of `quant`, and its QuantType's name.
KV_SETTINGS = ("f16", "q8", "q4", "auto")
DRAFTS = ("lookup", "mtp", "off")  # Any other value of `draft` is a smaller model.

_Source = str | os.PathLike[str]
_MEGABYTES = number(0, 1e9)


class Option(NamedTuple):
    """What there is to know about an option, apart from its name."""

    # A check, or a list of the valid values. If None, whatever uses the value checks it.
    accepts: Check | Collection[str] | None = None
    help: str = ""  # An option that has help is also a flag of the commands.
    metavar: str | None = None
    flags: tuple[str, ...] = ()  # The flag's spellings, unless it is just --the-name.
    default: object = None
    types: tuple[Any, ...] = ()  # The members of its annotated type, filled in by `_declared_in`.


class GenerateOptions(TypedDict, total=False):
    """The keywords of `generate`. None always means "not given"."""

    max_tokens: Annotated[
        int | None,
        Option(
            integer(1),
            f"The longest reply.  [default: {MAX_TOKENS}; 32768 for a hybrid that thinks]",
            flags=("-n", "--max-tokens"),
        ),
    ]
    temperature: Annotated[
        float | None,
        Option(
            number(0, 1e6),
            f"0 is greedy.  [default: the model's, or {TEMPERATURE}]",
            flags=("--temperature", "--temp"),
        ),
    ]
    top_k: Annotated[
        int | None, Option(integer(0), f"0 is off.  [default: the model's, or {TOP_K}]")
    ]
    top_p: Annotated[
        float | None, Option(number(0, 1), f"1 is off.  [default: the model's, or {TOP_P}]")
    ]
    min_p: Annotated[
        float | None,
        Option(number(0, 1), "Drop tokens below this share of the top probability."),
    ]
    repetition_penalty: Annotated[
        float | None, Option(number(1e-3, 1e6), "For the last 64 tokens; 1 is off.")
    ]
    presence_penalty: Annotated[
        float | None, Option(number(-100, 100), "For each token that the reply has used.")
    ]
    frequency_penalty: Annotated[
        float | None, Option(number(-100, 100), "For each use of a token in the reply.")
    ]
    logit_bias: Annotated[Mapping[int, float] | None, Option(checks.logit_bias)]
    logits_processors: Annotated[Sequence["LogitsProcessor"] | None, Option(checks.processors)]
    seed: Annotated[
        int | None, Option(integer(-(2**63), 2**64), "Makes a sampled reply repeatable.")
    ]
    stop: Annotated[
        str | Sequence[str] | None,
        Option(checks.stops, "End the reply before this text. Repeatable."),
    ]
    preset: Annotated[
        str | None, Option(PRESETS, "greedy, precise, balanced, creative or code.", "NAME")
    ]
    ignore_eos: Annotated[bool | None, Option(check_switch, "Go on past the model's end token.")]
    system: Annotated[str | None, Option(checks.system, "A system message.")]
    images: Annotated[Sequence[Union[_Source, bytes, "Image"]] | None, Option(checks.images)]
    think: Annotated[
        bool | None,
        Option(
            check_switch,
            "Reason first, if the model can.  [default: the model's]",
            flags=("--think/--no-think",),
        ),
    ]
    thinking_budget: Annotated[
        int | None, Option(integer(0), "Close the reasoning after N tokens.")
    ]
    reasoning_effort: Annotated[
        str | None, Option(EFFORTS, f"{', '.join(EFFORTS)}. Rounded to the model's.", "LEVEL")
    ]
    preserve_thinking: Annotated[
        bool | None,
        Option(
            check_switch,
            "Show the model its earlier reasoning, if its template can.",
            flags=("--preserve-thinking/--no-preserve-thinking",),
        ),
    ]
    raw: Annotated[bool | None, Option(check_switch, "Continue the text, with no chat template.")]
    continue_final_message: Annotated[bool | None, Option(check_switch)]
    schema: Annotated[
        Mapping[str, Any] | type | None,
        Option(checks.schema, "Reply in this JSON Schema.", "FILE", flags=("--json-schema",)),
    ]
    regex: Annotated[
        str | re.Pattern[str] | None,
        Option(checks.regex, "Reply with text that this matches whole."),
    ]
    grammar: Annotated[
        str | os.PathLike[str] | None,
        Option(checks.grammar, "Reply in this Lark or GBNF grammar.", "FILE"),
    ]
    tools: Annotated[Sequence["Tool"] | None, Option(checks.tools)]
    # Checked later, against the tools, which may be inherited, as from a chat.
    tool_choice: Annotated[Union[str, "Tool", None], Option()]
    parallel_tool_calls: Annotated[bool | None, Option(check_switch)]
    logprobs: Annotated[
        int | None, Option(checks.logprobs, "With --json, give N alternatives for each token.")
    ]
    fingerprint: Annotated[bool | None, Option(check_switch)]


class LoadOptions(TypedDict, total=False):
    """The keywords of `load`. None always means "not given"."""

    backend: Annotated[
        str | None,
        Option(
            checks.backend,
            "auto (the default), metal, cuda, vulkan, cpu, cpu:TIER, mlx or reference.",
            "NAME",
            default="auto",
        ),
    ]
    threads: Annotated[int | None, Option(checks.threads, "[default: the performance cores]")]
    context: Annotated[
        int | None,
        Option(
            integer(2),
            "[default: the model's, or what fits]",
            flags=("-c", "--context", "--max-seq-len"),
        ),
    ]
    kv: Annotated[
        str | None,
        Option(KV_SETTINGS, "KV cache: f16 (the default), q8, q4 or auto.", "TYPE", default="f16"),
    ]
    kv_memory: Annotated[
        float | None, Option(_MEGABYTES, "Memory limit for KV.  [default: what fits]", "MB")
    ]
    cache_memory: Annotated[
        float | None, Option(_MEGABYTES, "KV kept for reuse.  [default: one context]", "MB")
    ]
    prompt_cache: Annotated[
        _Source | None,
        Option(check_path, "Keep computed prompts in this folder, for later runs.", "DIR"),
    ]
    prompt_cache_size: Annotated[
        float | None,
        Option(_MEGABYTES, "The most for that folder.  [default: 10000]", "MB", default=10_000),
    ]
    draft: Annotated[
        _Source | None,
        Option(
            help="Speculation: mtp (the file's own layer), lookup, off, or a smaller MODEL.  "
            "[default: mtp if it is there, or lookup]",
            metavar="HOW",
        ),
    ]
    mmproj: Annotated[
        _Source | None,
        Option(help="The vision tower.  [default: the one beside the model]", metavar="FILE"),
    ]
    image_max_tokens: Annotated[
        int | None,
        Option(integer(8, 16_384), "The most tokens for one image.  [default: 1024]", default=1024),
    ]
    models_dir: Annotated[
        _Source | None, Option(check_path, "Also find models by name in this folder.", "DIR")
    ]
    quant: Annotated[
        str | None, Option(QUANTS, "Round float weights while loading: q8_0 or q4_0.", "TYPE")
    ]
    tokenizer: Annotated[
        _Source | None, Option(help="A tokenizer.json, for a model that has none.", metavar="FILE")
    ]
    layout: Annotated[
        str | None,
        Option(
            help="What GGUF type 42 means, if the file leaves it open: "
            "q2_0, q2_0_legacy, tq2_0_g128.",
            metavar="NAME",
        ),
    ]


def _declared_in(keywords: type) -> dict[str, Option]:
    """Return the options of a TypedDict, by name."""
    options = {}
    for name, annotation in keywords.__annotations__.items():
        union, option = get_args(annotation)
        options[name] = option._replace(types=get_args(union))
    return options


GENERATE_OPTIONS = _declared_in(GenerateOptions)
LOAD_OPTIONS = _declared_in(LoadOptions)
