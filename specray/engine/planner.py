"""Prices drafts. It sees only numbers, and maximises a step's expected tokens per second.

A draft token's *survival* is the chance that it and all before it are accepted, which is what
verifying it is worth.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from specray.engine.costs import Costs

MAX_DEPTH = 8  # the draft model's passes in a step, unless a request fixes its own number
MAX_BRANCHES = 12  # outcomes that a drafter prepares for, per request
_CAUTION = 0.98  # drafts have to win by a margin, since their gain is only an estimate
_PAYBACK = 2  # a saving lies in the future, when the load may be higher or the answer over
_AHEAD_SHARE = 0.9  # of a verification's time; drafting ahead for longer would hold up the target

Floats = NDArray[np.float64]


class Load(NamedTuple):
    """A step without its drafts."""

    num_tokens: int  # one for each decoding request, and the prompts' chunks
    context: int  # of all its requests together


class Prospect(NamedTuple):
    """A request, before the draft model runs."""

    limit: int  # its longest draft
    fixed: bool  # it asked for exactly that
    free: Sequence[float]  # the chances of its best draft that costs no pass
    chance: float  # of each token from the draft model; 0 if it has none
    lag: int = 0  # tokens that the drafter would first have to read
    remaining: int = 1000  # tokens that it is expected to generate yet


class Drafting(NamedTuple):
    lengths: list[int]  # for each prospect, the tokens to order from the draft model
    seconds: float  # that they should take
    floors: list[float]  # the worth that a request's next token needs, to be drafted as its n-th


class Planner:
    def __init__(self, costs: Costs, max_step_s: float | None = None) -> None:
        self.costs = costs
        self._max_step_s = max_step_s or np.inf

    def order(self, prospects: Sequence[Prospect], load: Load, exposed: float = 1.0) -> Drafting:
        """Decide who gets the draft model, and for how many passes.

        `exposed` is the share of drafting that is not hidden behind the previous verification.
        """
        if not any(each.chance for each in prospects):
            return Drafting([0] * len(prospects), 0.0, [])
        assert self.costs.draft
        fixed = np.array([each.fixed for each in prospects])
        limits = np.array([each.limit for each in prospects])
        width = max(limits.max(), MAX_DEPTH)
        free = _survivals([each.free for each in prospects], width)
        steps = np.arange(1, width + 1)
        model = np.array([[each.chance] for each in prospects]) ** steps * (
            steps <= limits[:, None]
        )
        eligible = np.ones(len(prospects), dtype=bool)
        lengths, rate, rate_without = self._best_depth(model, free, fixed, eligible, load, exposed)

        # Reading what it has missed must pay for itself before the request ends.
        saving = (1 / rate_without - 1 / rate) * np.array([each.remaining for each in prospects])
        reading = self.reading_seconds(np.array([each.lag for each in prospects]))
        eligible = fixed | (_PAYBACK * reading * exposed <= saving)
        if lengths[~eligible].any():
            lengths, rate, _ = self._best_depth(model, free, fixed, eligible, load, exposed)
        floors = self._floors(int(np.count_nonzero(lengths)), rate, load, exposed)
        return Drafting(lengths.tolist(), self.drafting_seconds(lengths, load), floors)

    def admit(
        self, chances: Sequence[Sequence[float]], fixed: Sequence[bool], load: Load, spent_s: float
    ) -> list[int]:
        """How many tokens of each draft to verify, once drafting has taken `spent_s`."""
        survivals = _survivals(chances, max(map(len, chances)))
        return list(self._admit(survivals, np.array(fixed), load, spent_s)[0].tolist())

    def branches(self, lengths: Sequence[int], num_verified: int, load: Load) -> int:
        """How many outcomes per request a drafter can prepare for while the target verifies."""
        assert self.costs.draft
        rows = len(lengths) * np.arange(1, MAX_BRANCHES + 1)
        context = load.context / load.num_tokens * rows
        seconds = self.costs.draft(len(lengths) + num_verified, load.context)
        seconds = seconds + max(lengths) * self.costs.draft(rows, context)
        verify_s = self.costs.verify(load.num_tokens + num_verified, load.context)
        return int((seconds <= _AHEAD_SHARE * verify_s).sum())

    def token_budget(self, most: int, context: int, spent_s: float) -> int:
        """The most tokens that a step can have within `max_step_s`."""
        if self._max_step_s == np.inf:
            return most
        seconds = spent_s + self.costs.verify(np.arange(1, most + 1), context)
        return int((seconds <= self._max_step_s).sum())

    def drafting_seconds(self, lengths: NDArray[np.int64], load: Load) -> float:
        assert self.costs.draft
        rows = (lengths[:, None] > np.arange(lengths.max())).sum(axis=0)
        return float(self.costs.draft(rows, load.context / load.num_tokens * rows).sum())

    def reading_seconds(self, num_tokens: NDArray[np.int64] | int) -> Floats:
        """What catching up adds to a draft's first pass."""
        assert self.costs.draft
        return self.costs.draft(np.maximum(num_tokens, 1)) - self.costs.draft(1)

    def _best_depth(
        self,
        model: Floats,
        free: Floats,
        fixed: NDArray[np.bool_],
        eligible: NDArray[np.bool_],
        load: Load,
        exposed: float,
    ) -> tuple[NDArray[np.int64], float, float]:
        """The best lengths to order, their rate, and the rate with none but the fixed ones."""
        best_lengths, rates = np.zeros(len(model), dtype=np.int64), [0.0]
        for depth in range(MAX_DEPTH + 1 if (eligible & ~fixed).any() else 1):
            within = fixed[:, None] | (np.arange(model.shape[1]) < depth)
            drafted = model * within
            uses_model = eligible & (drafted.sum(axis=1) > (free * within).sum(axis=1))
            survivals = np.where(uses_model[:, None], drafted, free)
            guess = self.drafting_seconds(np.count_nonzero(drafted, axis=1) * uses_model, load)
            admitted, gain, verify_s = self._admit(survivals, fixed, load, guess * exposed)
            lengths = admitted * uses_model  # what would not be verified is not drafted
            seconds = verify_s + self.drafting_seconds(lengths, load) * exposed
            if gain / seconds > max(rates) and (not depth or seconds <= self._max_step_s):
                best_lengths = lengths
                rates.append(gain / seconds)
            elif depth > 1 and uses_model.any():
                break  # each further pass is worth less than this one
        return best_lengths, rates[-1], rates[1]

    def _admit(
        self, survivals: Floats, fixed: NDArray[np.bool_], load: Load, draft_s: float
    ) -> tuple[NDArray[np.int64], float, float]:
        """Take tokens by falling survival. Returns the lengths, expected tokens and verify time."""
        forced = survivals * fixed[:, None]
        optional = (survivals - forced).ravel()
        ranking = np.argsort(-optional, kind="stable")[: np.count_nonzero(optional)]
        gains = load.num_tokens + forced.sum() + np.append(0, optional[ranking].cumsum())
        sizes = load.num_tokens + np.count_nonzero(forced) + np.arange(len(gains))
        verify_s = self.costs.verify(sizes, load.context)
        rates = gains / (draft_s + verify_s)
        rates[1:] *= _CAUTION * (draft_s + verify_s[1:] <= self._max_step_s)
        count = rates.argmax()
        lengths = np.bincount(ranking[:count] // max(survivals.shape[1], 1), minlength=len(fixed))
        return lengths + np.count_nonzero(forced, axis=1), gains[count], verify_s[count]

    def _floors(self, num_drafting: int, rate: float, load: Load, exposed: float) -> list[float]:
        """A token is worth drafting if it yields more than its time would at the usual rate."""
        if not num_drafting:
            return []
        pass_s = self.drafting_seconds(np.ones(num_drafting, dtype=np.int64), load) * exposed
        depths = np.arange(MAX_DEPTH + 1)
        sizes = load.num_tokens + num_drafting * depths
        seconds = pass_s * depths + self.costs.verify(sizes, load.context)
        floors = rate * np.diff(seconds) / num_drafting
        return list(floors[seconds[1:] <= self._max_step_s].tolist())


def _survivals(chances: Sequence[Sequence[float]], width: int) -> Floats:
    """[requests, width], with zeros past each draft's end."""
    padded = np.zeros((len(chances), width))
    for row, values in zip(padded, chances, strict=True):
        if values:
            row[: len(values)] = values
    return padded.cumprod(axis=1)
