"""Fill-in-the-middle (FIM): the prompt that asks a model for the code at an editor's cursor.

    <|fim_prefix|>code before the cursor<|fim_suffix|>code after the cursor<|fim_middle|>

Other files come first, in the layout that Qwen's models saw whole repositories in:

    <|repo_name|>project
    <|file_sep|>name
    text of another file<|file_sep|>name
    <|fim_prefix|>...
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from bonsai_mlx.base.checks import check_text
from bonsai_mlx.base.errors import InputError
from bonsai_mlx.text.tokenizer import Tokenizer


class SourceFile(NamedTuple):
    name: str
    text: str


@dataclass(frozen=True)
class Infill:
    """A prompt for the text between `prefix` and `suffix`, with other `files` as context."""

    prefix: str
    suffix: str
    files: Sequence[SourceFile] = ()


class FimMarkers(NamedTuple):
    """One model family's spelling of the FIM tokens."""

    prefix: str
    suffix: str
    middle: str
    repo: str
    file: str


_NAMES = ("fim_prefix", "fim_suffix", "fim_middle", "repo_name", "file_sep")
_SPELLINGS = [  # Qwen's, and StarCoder's.
    FimMarkers(*map(form.format, _NAMES)) for form in ("<|{}|>", "<{}>")
]


def markers_in(tokens: Container[str]) -> FimMarkers | None:
    """The FIM tokens of a vocabulary, which need not have the two for other files."""
    known = (m for m in _SPELLINGS if all(t in tokens for t in (m.prefix, m.suffix, m.middle)))
    return next(known, None)


def render(infill: Infill, tokenizer: Tokenizer) -> str:
    """Return the prompt for `Tokenizer.encode_shielded`. No code in it can become a marker."""
    if not (markers := markers_in(tokenizer.markers)):
        raise InputError(
            "This model cannot fill in the middle of a text, because its tokenizer has no FIM "
            "tokens. Send a prompt with no suffix, or use a model such as ternary-4b."
        )

    def shielded(text: object, what: str) -> str:
        return tokenizer.shield(check_text(text, what))

    context = ""
    if infill.files:
        repo = f"{markers.repo}project\n" if markers.repo in tokenizer.markers else ""
        separator = markers.file if markers.file in tokenizer.markers else "\n\n"
        files = [shielded(f"{file.name}\n{file.text}", "A file") for file in infill.files]
        context = separator.join([repo, *files, "current\n"])  # No API names the edited file.
    prefix, suffix = shielded(infill.prefix, "The prompt"), shielded(infill.suffix, "The suffix")
    return f"{context}{markers.prefix}{prefix}{markers.suffix}{suffix}{markers.middle}"
