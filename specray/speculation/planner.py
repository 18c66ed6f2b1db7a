"""Prices drafts. It sees only numbers, and maximises a step's expected tokens per second.

A draft token's *survival* is the chance that it and all before it are accepted, which is what
verifying it is worth.
"""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from operator import itemgetter, mul
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from specray.engine.speculator import Load
from specray.speculation.costs import Costs

MAX_DEPTH = 8  # the draft model's passes in a step, unless a request fixes its own number
MAX_BRANCHES = 12  # outcomes that a drafter prepares for, per request
_MARGIN = 0.98  # drafts have to win by a margin, since their gain is only an estimate
# Catching up must save this many times its cost, since the load may rise or the answer end first.
_PAYBACK = 2
_AHEAD_SHARE = 0.9  # of a verification's time; drafting ahead for longer would hold up the target

Floats = NDArray[np.float64]


class Candidate(NamedTuple):
    """A request, before the draft model runs."""

    limit: int  # its longest draft
    fixed: bool  # it asked for exactly that
    host_chances: Sequence[float]  # of its best draft from the host, which costs no pass
    chance: float  # of each token from the draft model; 0 if it has none
    lag: int = 0  # tokens that the drafter would first have to read
    remaining: int = 1000  # tokens that it is expected to generate yet


class OrderSizes(NamedTuple):
    lengths: list[int]  # for each candidate, the tokens to order from the draft model
    min_gains: list[float]  # the survival that a request's n-th token needs, to be worth drafting


class _Choice(NamedTuple):
    lengths: list[int]
    rate: float  # expected tokens per second


class _Passes(NamedTuple):
    """Drafts that are yet to be made."""

    modelled: NDArray[np.bool_]  # [requests] whether it takes the draft model
    by_token: Floats  # [requests, longest draft] seconds


class Planner:
    def __init__(self, costs: Costs, max_step_s: float | None = None) -> None:
        self.costs = costs
        self._max_step_s = max_step_s or np.inf

    def order(
        self, candidates: Sequence[Candidate], load: Load, exposed: float = 1.0
    ) -> OrderSizes:
        """Decide who gets the draft model, and for how many passes.

        `exposed` is the share of drafting that is not hidden behind the previous verification.
        """
        model_chances = [
            [each.chance] * (each.limit if each.fixed else min(each.limit, MAX_DEPTH))
            for each in candidates
        ]
        better = [
            each.chance > 0
            and (
                not each.host_chances
                or expected_accepted(chances) > expected_accepted(each.host_chances[: len(chances)])
            )
            for each, chances in zip(candidates, model_chances, strict=True)
        ]
        settled = [use and each.fixed for use, each in zip(better, candidates, strict=True)]
        if better == settled:
            return OrderSizes(
                [each.limit * use for each, use in zip(candidates, settled, strict=True)], []
            )

        without = self._size_drafts(candidates, model_chances, settled, load, exposed)
        best = self._size_drafts(candidates, model_chances, better, load, exposed)
        # The drafter's catching up must pay for itself before the request ends.
        saving_s = 1 / without.rate - 1 / best.rate
        reading_s = (
            _PAYBACK * exposed * self.reading_seconds([each.lag for each in candidates])
        ).tolist()
        repaying = [
            use and (each.fixed or seconds <= saving_s * each.remaining)
            for use, each, seconds in zip(better, candidates, reading_s, strict=True)
        ]
        if repaying != better and saving_s > 0:
            best = self._size_drafts(candidates, model_chances, repaying, load, exposed)
        lengths, rate = best if best.rate > without.rate else without
        return OrderSizes(lengths, self._min_gains(sum(map(bool, lengths)), rate, load, exposed))

    def admit(
        self,
        chances: Sequence[Sequence[float]],
        fixed: Sequence[bool],
        load: Load,
        prices: Sequence[float],  # from `price_drafts`
        spent_s: float,
    ) -> list[int]:
        """How many tokens of each draft to verify, once drafting has taken `spent_s`.

        The target is waiting for this, so it avoids NumPy, which is slower at these sizes.
        """
        lengths, ranking, gain = [0] * len(chances), [], float(load.num_tokens)
        for owner, (own, is_fixed) in enumerate(zip(chances, fixed, strict=True)):
            if is_fixed:
                lengths[owner] = len(own)
                gain += expected_accepted(own)
            else:
                ranking += [(survival, owner) for survival in accumulate(own, mul)]
        if not ranking:
            return lengths
        ranking.sort(key=itemgetter(0), reverse=True)
        size = sum(lengths)
        best_rate, best_count = gain / (spent_s + prices[size]) / _MARGIN, 0
        for count, (survival, _) in enumerate(ranking, start=1):
            gain, seconds = gain + survival, spent_s + prices[size + count]
            if seconds > self._max_step_s:
                break
            if gain > best_rate * seconds:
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
        rows = len(lengths) * np.arange(1, MAX_BRANCHES + 1)
        context = load.decoding_context * rows
        seconds = self.costs.draft(len(lengths) + num_verified, load.context)
        seconds = seconds + max(lengths) * self.costs.draft(rows, context)
        verify_s = self.verify_seconds(load, num_verified)
        return int((seconds <= _AHEAD_SHARE * verify_s).sum())

    def token_budget(self, most: int, load: Load, spent_s: float) -> int:
        """The most tokens that a step can have within `max_step_s`."""
        if self._max_step_s == np.inf:
            return most
        sizes = np.arange(1, most + 1)
        num_pairs = load.num_pairs + (sizes - load.num_tokens) * load.prompt_context
        seconds = spent_s + self.costs.verify(sizes, load.context, num_pairs.clip(min=0))
        return int((seconds <= self._max_step_s).sum())

    def drafting_seconds(self, lengths: Sequence[int], load: Load) -> float:
        return float(self._pass_seconds(np.array(count_rows(lengths)), load).sum())

    def reading_seconds(self, num_tokens: Sequence[int]) -> Floats:
        """What catching up on each of these counts adds to a draft's first pass."""
        assert self.costs.draft
        seconds = self.costs.draft([1, *num_tokens], 0, np.square([0, *num_tokens]) / 2)
        return np.asarray(seconds[1:] - seconds[0])

    def _pass_seconds(self, rows: NDArray[np.int64], load: Load) -> Floats:
        assert self.costs.draft
        return self.costs.draft(rows, load.decoding_context * rows)

    def _size_drafts(
        self,
        candidates: Sequence[Candidate],
        model_chances: list[list[float]],
        uses_model: list[bool],
        load: Load,
        exposed: float,
    ) -> _Choice:
        """The lengths to order and the rate, if these use the draft model and the rest do not."""
        survivals = _survivals(
            [
                chances if use else each.host_chances
                for each, chances, use in zip(candidates, model_chances, uses_model, strict=True)
            ]
        )
        fixed, passes = [each.fixed for each in candidates], None
        if any(uses_model):
            # A token costs what one more row adds to its pass. The likeliest request is admitted
            # first, so it bears each pass's fixed cost.
            turn = sorted(range(len(fixed)), key=lambda i: (not fixed[i], -candidates[i].chance))
            drafted = (survivals[turn] > 0) & np.array(uses_model)[turn, None]
            by_rows = self._pass_seconds(np.arange(len(fixed) + 1), load)
            by_rows[0] = 0
            seconds = np.empty_like(survivals)
            seconds[turn] = exposed * drafted * (by_rows[1:] - by_rows[:-1])[drafted.cumsum(0) - 1]
            passes = _Passes(np.array(uses_model), seconds)
        lengths, rate = self._choose(survivals, fixed, load, passes)
        return _Choice(
            [length * use for length, use in zip(lengths, uses_model, strict=True)], rate
        )

    def _choose(
        self,
        survivals: Floats,
        fixed: Sequence[bool],
        load: Load,
        passes: _Passes | None,
    ) -> _Choice:
        """Take tokens by falling survival, for as long as that raises the rate."""
        is_fixed = np.array(fixed)
        optional = (survivals * ~is_fixed[:, None]).ravel()
        ranking = (-optional).argsort(kind="stable")[: np.count_nonzero(optional)]
        owners = ranking // survivals.shape[1]
        lengths = (survivals > 0).sum(axis=1) * is_fixed
        # A row for each cap on the draft model's passes, and a column for each token that is added.
        taken = np.ones((1, len(ranking)), dtype=bool)
        if passes is not None:
            depths = np.where(passes.modelled[owners], ranking % survivals.shape[1], -1)
            taken = depths < np.arange(1, MAX_DEPTH + 1)[:, None]
        sizes = _running_total(load.num_tokens + lengths.sum(), taken)
        sure = load.num_tokens + survivals[is_fixed].sum()
        seconds = self.verify_seconds(load, sizes - load.num_tokens)
        if passes is not None:
            each_s = passes.by_token
            seconds += _running_total(each_s[is_fixed].sum(), taken * each_s.ravel()[ranking])
        rates = _running_total(sure, taken * optional[ranking]) / seconds
        rates[sizes > sizes[0, 0]] *= _MARGIN
        rates[:, 1:] *= seconds[:, 1:] <= self._max_step_s
        cap, count = divmod(int(rates.argmax()), rates.shape[1])
        lengths += np.bincount(owners[:count][taken[cap, :count]], minlength=len(fixed))
        return _Choice(lengths.tolist(), float(rates[cap, count]))

    def _min_gains(self, num_drafting: int, rate: float, load: Load, exposed: float) -> list[float]:
        """A token is worth drafting if it yields more than its time would at the usual rate."""
        if not num_drafting:
            return []
        pass_s = self._pass_seconds(np.array(num_drafting), load) * exposed
        depths = np.arange(MAX_DEPTH + 1)
        seconds = pass_s * depths + self.verify_seconds(load, num_drafting * depths)
        min_gains = (seconds[1:] - seconds[:-1]) * (rate / num_drafting)
        return list(min_gains[seconds[1:] <= self._max_step_s].tolist())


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


def _survivals(chances: Sequence[Sequence[float]]) -> Floats:
    """[requests, longest draft], with zeros past each draft's end."""
    padded = np.zeros((len(chances), max(1, *map(len, chances))))
    for row, values in enumerate(chances):
        if values:
            padded[row, : len(values)] = values
    return padded.cumprod(axis=1)


def _running_total(first: float, rest: NDArray[np.generic]) -> Floats:
    """Along each row, with a column for `first` alone."""
    totals = np.empty((len(rest), rest.shape[1] + 1))
    totals[:, 0], totals[:, 1:] = first, rest
    return totals.cumsum(axis=1)
