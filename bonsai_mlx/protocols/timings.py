"""How long a reply took, as llama-server's clients read it."""

from bonsai_mlx.engine.reply import Reply
from bonsai_mlx.protocols.request import Json


def prefill_seconds(reply: Reply) -> float:
    return (reply.prompt_tokens - reply.cached_tokens) / reply.prompt_tps


def decode_seconds(reply: Reply) -> float:
    """The time from the reply's first token, which prefill gave, to its last."""
    return (reply.generated_tokens - 1) / reply.generation_tps if reply.generation_tps else 0.0


def timings(reply: Reply) -> Json:
    """llama-server's `timings`. Its `prompt_n` leaves out the tokens that were cached."""
    computed = reply.prompt_tokens - reply.cached_tokens
    return {
        "cache_n": reply.cached_tokens,
        **_phase("prompt", computed, prefill_seconds(reply), reply.prompt_tps),
        **_phase("predicted", reply.generated_tokens, decode_seconds(reply), reply.generation_tps),
    }


def _phase(name: str, tokens: int, seconds: float, per_second: float) -> Json:
    return {
        f"{name}_n": tokens,
        f"{name}_ms": 1e3 * seconds,
        f"{name}_per_token_ms": 1e3 / per_second if per_second else 0.0,
        f"{name}_per_second": per_second,
    }
