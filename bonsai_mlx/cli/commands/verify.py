"""`bonsai-mlx verify`: check that the backends give the same logits."""

from dataclasses import replace
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

import click

from bonsai_mlx.base.errors import BonsaiError
from bonsai_mlx.cli.flags import completion, options
from bonsai_mlx.cli.flags.arguments import refuse_model_as_prompt
from bonsai_mlx.cli.flags.settings import on_command_line
from bonsai_mlx.cli.terminal import console

if TYPE_CHECKING:
    from bonsai_mlx.engine.loading.settings import LoadSettings

_SMALL = 100_000_000  # With this many weights, the reference takes a few seconds a token.


@click.command("verify")
@click.argument("prompt", default="What is the capital of France?")
@options.for_comparing
@click.option(
    "--backend",
    "names",
    multiple=True,
    metavar="NAME",
    shell_complete=completion.backends,
    help="Compare these. Repeat it, or use commas.",
)
@click.option("--reference", is_flag=True, help="Run the reference too, however large the model.")
@click.option("-n", "--max-tokens", default=16, metavar="N")
@click.option("--raw", is_flag=True, help="Continue the text, with no chat template.")
@click.option(
    "--known-answer",
    "known",
    is_flag=True,
    help="Instead, compare a published model's tokens with those that other engines give.",
)
@options.as_json
def command(
    prompt: str,
    names: tuple[str, ...],
    reference: bool,
    max_tokens: int,
    raw: bool,
    known: bool,
    as_json: bool,
    **given: Any,
) -> None:
    """Check that every backend gives the same logits, byte for byte.

    It decodes greedily on any GPU and on every CPU tier here, and on the reference if the model is
    small. It exits with 1 if any of them differ.
    """
    from bonsai_mlx.engine.loading.backend_selection import same_bits_backends
    from bonsai_mlx.engine.loading.startup import open_model, start_engine

    refuse_model_as_prompt(prompt)
    greedy = {"max_tokens": max_tokens, "temperature": 0, "raw": raw, "fingerprint": True}
    reply_options = options.reply_options(greedy)
    named = options.backend_list(names)
    loading = options.load_settings(options.for_comparing.pick(given))
    if known:
        if reference or len(named) > 1 or any(map(on_command_line, ("prompt", "max_tokens"))):
            raise click.UsageError("--known-answer has its own prompt, and runs on one backend.")
        _check_known_answer(replace(loading, backend=named[0]) if named else loading, as_json)
        return
    checkpoint = open_model(loading)
    backends = named or same_bits_backends(checkpoint)
    small = sum(tensor.weights for tensor in checkpoint.tensors.values()) <= _SMALL
    if reference or (small and not names):
        backends.append("reference")
    if len(backends) < 2:
        raise BonsaiError("There are not two backends to compare. Add --reference or a --backend.")

    replies = []
    for backend in backends:
        console.note(f"Running {backend}", dim=True)
        engine = start_engine(checkpoint, replace(loading, backend=backend))
        replies += engine.all_replies([engine.generation(prompt, reply_options)])
        del engine  # So that two engines are never in memory together.
    first = replies[0]
    odd = next((reply for reply in replies if reply.logits_sha256 != first.logits_sha256), None)
    if as_json:
        hashes = {reply.backend: reply.logits_sha256 for reply in replies}
        console.write_json({"identical": not odd, "text": first.text, "logits_sha256": hashes})
    else:
        console.write(f"{first.text}\n")
        console.write_table((reply.backend, reply.logits_sha256) for reply in replies)
    if odd:
        pairs = enumerate(zip_longest(first.token_ids, odd.token_ids), 1)
        differing = [number for number, (ours, theirs) in pairs if ours != theirs]
        text = f"differs from token {differing[0]}" if differing else "is the same"
        raise BonsaiError(
            f"The logits of {odd.backend} differ from those of {first.backend}; the text {text}."
        )
    if not as_json:
        console.write(f"\nIdentical: {first.generated_tokens} tokens on {len(replies)} backends.")


def _check_known_answer(loading: "LoadSettings", as_json: bool) -> None:
    from bonsai_mlx.diagnostics.known_answer import known_answer
    from bonsai_mlx.engine.loading.startup import open_model, start_engine

    checkpoint = open_model(loading)
    outcome = known_answer(checkpoint).check(start_engine(checkpoint, loading))
    if as_json:
        console.write_json(outcome)
    else:
        console.write(outcome.text)
    if not outcome.passed:
        raise BonsaiError(
            f"{outcome.model} is known to give the tokens {outcome.expected_ids}, but "
            f"{checkpoint.name} gave {outcome.token_ids}. Unless it is another model of that "
            "shape, download it again; if that changes nothing, please report a bug."
        )
    if not as_json:
        console.write(f"\nThat is the known answer of {outcome.model}.")
