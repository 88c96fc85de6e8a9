"""What all drafters share: the choice of how many tokens to draft.

A draft is a proposal for the next tokens, which one step checks. A drafted token is accepted only
if the sampler draws the same token, so drafts never change a reply. Each draft gets the length that
promises the most tokens a second, by the request's rate of acceptance and by the measured times of
steps and proposals. So drafts that do not pay stop.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from bonsai_mlx.base.arrays import Floats

DRAFT_LENGTHS = (1, 2, 3, 7)  # With the token before it, the longest fits MAX_PENDING.

_DECAY = 0.8  # The share of a running average that each new sample leaves standing.
_MARGIN = 1.1  # A draft must promise this much more speed, since the promise is an estimate.
_FORGIVENESS = 0.001  # How far each plain step moves a ratio back to its first estimate.
_PROBE_SHARE = 0.01  # The most time spent on proposals made only to measure acceptance.


class StepLoad(NamedTuple):
    """The drafts that a decode step has taken on so far."""

    tokens: float  # How many tokens the step is expected to yield.
    drafted: int = 0
    seconds: float = 0  # Spent on proposing.

    def plus(self, length: int, drafter: "Drafter") -> "StepLoad":
        """Add a draft. Its nth token is accepted only if all before it are."""
        gained = sum(drafter.acceptance**n for n in range(1, length + 1))
        seconds = self.seconds + length * drafter.cost.seconds_per_token
        return StepLoad(self.tokens + gained, self.drafted + length, seconds)


class StepCosts:
    """Measured times of decode steps with a given batch size, by their drafts' total length."""

    def __init__(self, requests: int) -> None:
        self._requests = requests
        self.plain = 0.0  # Seconds for a step without drafts.
        # Other steps' times are relative to that, so that they hold as the context grows.
        self._ratios = {0: 1.0}

    def record(self, drafted: int, seconds: float) -> None:
        if not drafted:
            self.plain = _blend(self.plain or seconds, seconds)
            for length, ratio in self._ratios.items():  # Or a slow step would bar it for good.
                self._ratios[length] -= _FORGIVENESS * max(ratio - self._first_estimate(length), 0)
        elif self.plain:
            ratio = min(seconds / self.plain, 1 + drafted / self._requests)
            self._ratios[drafted] = _blend(self._ratio(drafted), ratio)

    def best_length(self, load: StepLoad, drafter: "Drafter", limit: int) -> int:
        """Return the draft length, up to `limit`, that promises the most tokens a second."""

        def speed(length: int) -> float:
            after = load.plus(length, drafter)
            rate = after.tokens / (self._ratio(after.drafted) + after.seconds / self.plain)
            return rate if length else rate * _MARGIN ** (1 / self._requests)

        return max((n for n in (0, *DRAFT_LENGTHS) if n <= limit), key=speed) if self.plain else 0

    def _ratio(self, drafted: int) -> float:
        return self._ratios.get(drafted, self._first_estimate(drafted))

    def _first_estimate(self, drafted: int) -> float:
        """Return a hopeful ratio for a length not yet measured, or it would never be tried."""
        return 1 + 0.3 * drafted / self._requests


def _blend(average: float, sample: float) -> float:
    return _DECAY * average + (1 - _DECAY) * sample


@dataclass
class DraftCost:
    """What proposals cost. A model's requests share this, so only the first pays to find out."""

    seconds_per_token: float = 0
    seconds_to_read: float = 0  # For each token that the drafter has yet to catch up on.
    idle_steps: int = 0  # Steps since the last proposal.

    def record(self, seconds: float) -> None:
        """Take a sample. A faster one counts in full, since the first is slowed by cold caches."""
        self.seconds_per_token = min(_blend(self.seconds_per_token or seconds, seconds), seconds)


class Drafter(ABC):
    """Proposes tokens for one request, and learns how often they are accepted."""

    caught_up = 0  # Tokens that the drafter has read already.
    acceptance = 0.5  # The running estimate of the chance that a proposed token is right.
    window = 5  # About how many outcomes `acceptance` remembers.
    wants_states = False

    def __init__(self, cost: DraftCost | None = None) -> None:
        self.cost = cost or DraftCost()
        self._proposal: list[int] = []
        self._proposed_at = self._outcomes = 0

    @abstractmethod
    def propose(self, tokens: list[int], count: int) -> list[int]:
        """Return up to `count` tokens that may follow."""

    def observe(self, states: Floats) -> None:  # noqa: B027
        """Take the last layer's states of the positions just computed, if `wants_states`."""

    def draft(self, tokens: list[int], costs: StepCosts, load: StepLoad, limit: int) -> list[int]:
        """Return the draft for the next step: as many tokens as pay, and at most `limit`."""
        self._update_acceptance(tokens[self._proposed_at :][: len(self._proposal)])
        cost, length = self.cost, costs.best_length(load, self, limit)
        # When no draft pays, now and then one token is proposed but not sent to the step. Without
        # such probes, the acceptance could never rise again.
        probe = cost.seconds_per_token + (len(tokens) - self.caught_up) * cost.seconds_to_read
        if length or probe <= _PROBE_SHARE * costs.plain * cost.idle_steps:
            self._proposal, cost.idle_steps = self.propose(tokens, max(length, 1)), 0
        else:
            self._proposal, cost.idle_steps = [], cost.idle_steps + 1
        self._proposed_at = len(tokens)
        return self._proposal[:length]

    def _update_acceptance(self, actual: list[int]) -> None:
        """Compare the last proposal with the tokens that came, up to its first wrong token."""
        for proposed, token in zip(self._proposal, actual, strict=False):
            self._outcomes += 1
            weight = self._outcomes + (self.window + 1) // 2  # The first estimate is half a window.
            right = float(proposed == token)
            self.acceptance += (right - self.acceptance) / min(weight, self.window)
            if not right:
                break
