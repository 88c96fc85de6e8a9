"""Where a chat's later prompts are likely to part from this one, for a hybrid's snapshots."""

from itertools import pairwise

from bonsai_mlx.backends.state import MAX_PENDING
from bonsai_mlx.text.thinking import THINK_END
from bonsai_mlx.text.tokenizer import Tokenizer


def boundaries(tokenizer: Tokenizer, ids: list[int]) -> list[int]:
    """After the system prompt, and after the last question, whose reasoning the next may drop.

    They lie a little way into the next turn, so that its opening tokens are pending.
    """
    opening, result = (tokenizer.markers.get(tag) for tag in ("<|im_start|>", "<tool_response>"))
    turns = [at for at, token in enumerate(ids) if token == opening]

    def is_from(role: bytes, at: int) -> bool:
        start = ids[at + 1 : at + MAX_PENDING]
        return result not in start and b"".join(map(tokenizer.token_bytes, start)).startswith(role)

    first = [following for at, following in pairwise(turns[:2]) if is_from(b"system", at)]
    answers = [following for at, following in pairwise(turns) if is_from(b"user", at)]
    return [at + MAX_PENDING for at in first + answers[-1:]]


def snapshot_tokens(tokenizer: Tokenizer) -> set[int]:
    """What follows these in a reply may come back trimmed, or spelled anew."""
    return {
        tokenizer.markers[tag] for tag in (THINK_END, "<tool_call>") if tag in tokenizer.markers
    }
