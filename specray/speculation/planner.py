"""Prices drafts. It sees only numbers, and maximises a step's expected tokens per second.

A draft token's *survival* is the chance that it and its ancestors are accepted, which is what
verifying it is worth.
"""

from bisect import bisect_right
from collections.abc import Sequence
from operator import itemgetter

import numpy as np
from numpy.typing import ArrayLike, NDArray

from specray.engine.sizing import count_logit_rows
from specray.engine.speculator import Load
from specray.speculation.costs import Costs

MAX_BRANCHES = 12  # outcomes that a drafter prepares for, per request
MARGIN = 0.98  # drafts have to win by a margin, since their gain is only an estimate
# Drafts must also add this many times as large a share of tokens as of time. The time is certain,
# but tokens for a few requests of a batch may save no pass, since the others still need theirs.
MIN_RETURN = 1.2
_AHEAD_SHARE = 0.9  # of a verification's time; drafting ahead for longer would hold up the target

Floats = NDArray[np.float64]


class Planner:
    def __init__(
        self, costs: Costs, max_step_s: float | None = None, verifies_trees: bool = True
    ) -> None:
        self.costs = costs
        self.max_step_s = max_step_s or np.inf
        self.verifies_trees = verifies_trees

    def choose_lengths(
        self,
        survivals: Sequence[Sequence[float]],  # of each draft's nodes, the best first
        fixed: Sequence[bool],
        load: Load,
        prices: Sequence[float],  # from `price_drafts`
        spent_s: float,
    ) -> list[int]:
        """How many nodes of each draft to verify, once drafting has taken `spent_s`.

        The target is waiting for this, so it avoids NumPy, which is slower at these sizes.
        """
        if all(fixed):
            return list(map(len, survivals))
        lengths, ranking, gain = [0] * len(survivals), [], float(load.num_tokens)
        for owner, (own, is_fixed) in enumerate(zip(survivals, fixed, strict=True)):
            if is_fixed:
                lengths[owner] = len(own)
                gain += sum(own)
            else:
                ranking += [(survival, owner) for survival in own]
        if not ranking:
            return lengths
        ranking.sort(key=itemgetter(0), reverse=True)
        size = min(sum(lengths), len(prices) - 1)
        del ranking[len(prices) - 1 - size :]
        first_gain, first_s = gain, spent_s + prices[size]
        best_rate, best_count = gain / first_s / MARGIN, 0
        for count, (survival, _) in enumerate(ranking, start=1):
            gain, seconds = gain + survival, spent_s + prices[size + count]
            if seconds > self.max_step_s:
                break
            repays = gain / first_gain - 1 >= MIN_RETURN * (seconds / first_s - 1)
            if repays and gain > best_rate * seconds:
                best_rate, best_count = gain / seconds, count
        for _, owner in ranking[:best_count]:
            lengths[owner] += 1
        return lengths

    def price_drafts(self, load: Load, most: int) -> list[float]:
        """The step's seconds with 0 to `most` draft tokens."""
        return list(self.verify_seconds(load, np.arange(most + 1)).tolist())

    def verify_seconds(self, load: Load, num_drafted: ArrayLike = 0) -> Floats:
        extra = np.asarray(num_drafted)
        num_pairs = load.num_pairs + extra * load.decoding_context
        return self.costs.verify(load.num_tokens + extra, load.context, num_pairs)

    def branches(self, lengths: Sequence[int], num_verified: int, load: Load) -> int:
        """How many outcomes per request a drafter can prepare for while the target verifies."""
        assert self.costs.draft
        most = min(MAX_BRANCHES, count_logit_rows(len(lengths)) // len(lengths))
        rows = len(lengths) * np.arange(1, most + 1)
        context = load.decoding_context * rows
        seconds = self.costs.draft(len(lengths) + num_verified, load.context)
        seconds = seconds + max(lengths) * self.costs.draft(rows, context)
        verify_s = self.verify_seconds(load, num_verified)
        return int((seconds <= _AHEAD_SHARE * verify_s).sum())

    def token_budget(self, most: int, load: Load, spent_s: float) -> int:
        """The most tokens that a step can have within `max_step_s`."""
        if self.max_step_s == np.inf:
            return most
        sizes = np.arange(1, most + 1)
        num_pairs = load.num_pairs + (sizes - load.num_tokens) * load.prompt_context
        seconds = spent_s + self.costs.verify(sizes, load.context, num_pairs.clip(min=0))
        return int((seconds <= self.max_step_s).sum())

    def drafting_seconds(self, lengths: Sequence[int], load: Load) -> float:
        """For chains of these lengths."""
        rows = np.array(count_rows(lengths))
        return float(self.pass_seconds(rows, load) @ self.pass_shares(len(rows)))

    def observe_drafting(
        self, lengths: Sequence[int], load: Load, seconds: float, reading_s: float = 0.0
    ) -> None:
        """Correct the drafter's curve. `reading_s` were planned for catching up."""
        assert self.costs.draft
        rows = count_rows(lengths)
        context = load.decoding_context * rows[0]
        ratio = seconds / (self.drafting_seconds(lengths, load) + reading_s)
        self.costs.draft.observe(rows, context, ratio * self.costs.draft(rows, context).sum())

    def pass_shares(self, num_passes: int) -> Floats:
        """The cost of each pass of a draft, over that of the first."""
        return np.where(np.arange(num_passes) > 0, self.costs.later_pass_share, 1.0)

    def reading_seconds(self, num_tokens: Sequence[int]) -> Floats:
        """What catching up on each of these counts adds to a draft's first pass."""
        assert self.costs.draft
        return self.costs.draft.reading(num_tokens)

    def pass_seconds(self, rows: NDArray[np.int64], load: Load) -> Floats:
        """The first pass of a draft, for each of these numbers of requests."""
        assert self.costs.draft
        return self.costs.draft(rows, load.decoding_context * rows)


def expected_accepted(chances: Sequence[float]) -> float:
    """For a chain whose tokens have these chances, each given the ones before it."""
    total = 0.0
    for chance in reversed(chances):
        total = chance * (1 + total)
    return total


def count_rows(lengths: Sequence[int]) -> list[int]:
    """How many requests each pass of the draft model has."""
    ranked = sorted(lengths)
    return [len(ranked) - bisect_right(ranked, step) for step in range(ranked[-1])]
