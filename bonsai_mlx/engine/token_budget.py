"""How many tokens go into a step. Their number changes no bit of the result."""

from bonsai_mlx.backends.protocol import StepLimits
from bonsai_mlx.models.config import Config

_SHORTEST_CHUNK = 32  # Fewer tokens leave a GPU's cores idle, and so take about as long.


class TokenBudget:
    """The tokens that a step may hold. A token deep in its context counts as several."""

    def __init__(self, limits: StepLimits, config: Config) -> None:
        self.tokens = limits.tokens
        per_key = 2 * config.heads * config.head_dim  # For its score, and then for its value.
        self._full_step_depth = limits.attention // (per_key * limits.tokens)

    def token_cost(self, position: int) -> int:
        """What a token at this position counts as: a power of two, so that chunks fill tiles."""
        cost = 1
        while position > cost * self._full_step_depth and self.tokens > cost * _SHORTEST_CHUNK:
            cost *= 2
        return cost
