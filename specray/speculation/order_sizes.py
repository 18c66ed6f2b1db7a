"""How many tokens to order from a drafter for each request, before any is drafted."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from specray.engine.speculator import Load
from specray.speculation.planner import MARGIN, Floats, Planner, expected_accepted

MAX_DEPTH = 8  # the drafter's passes in a step, unless a request fixes its own number
# Catching up must save this many times its cost, since the load may rise or the answer end first.
_PAYBACK = 2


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

    uses_drafter: NDArray[np.bool_]  # [requests] whether it takes the draft model
    by_token: Floats  # [requests, longest draft] seconds


class OrderSizer:
    def __init__(self, planner: Planner) -> None:
        self._planner = planner

    def size(self, candidates: Sequence[Candidate], load: Load, exposed: float = 1.0) -> OrderSizes:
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
            _PAYBACK * exposed * self._planner.reading_seconds([each.lag for each in candidates])
        ).tolist()
        repaying = [
            use and (each.fixed or seconds <= saving_s * each.remaining)
            for use, each, seconds in zip(better, candidates, reading_s, strict=True)
        ]
        if repaying != better and saving_s > 0:
            best = self._size_drafts(candidates, model_chances, repaying, load, exposed)
        lengths, rate = best if best.rate > without.rate else without
        return OrderSizes(lengths, self._min_gains(sum(map(bool, lengths)), rate, load, exposed))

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
            by_chance = sorted(
                range(len(fixed)), key=lambda i: (not fixed[i], -candidates[i].chance)
            )
            drafted = (survivals[by_chance] > 0) & np.array(uses_model)[by_chance, None]
            by_rows = self._planner.pass_seconds(np.arange(len(fixed) + 1), load)
            by_rows[0] = 0
            seconds = np.empty_like(survivals)
            seconds[by_chance] = (
                exposed * drafted * (by_rows[1:] - by_rows[:-1])[drafted.cumsum(0) - 1]
            )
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
            depths = np.where(passes.uses_drafter[owners], ranking % survivals.shape[1], -1)
            taken = depths < np.arange(1, MAX_DEPTH + 1)[:, None]
        sizes = _running_total(load.num_tokens + lengths.sum(), taken)
        sure = load.num_tokens + survivals[is_fixed].sum()
        seconds = self._planner.verify_seconds(load, sizes - load.num_tokens)
        if passes is not None:
            each_s = passes.by_token
            seconds += _running_total(each_s[is_fixed].sum(), taken * each_s.ravel()[ranking])
        rates = _running_total(sure, taken * optional[ranking]) / seconds
        rates[sizes > sizes[0, 0]] *= MARGIN
        rates[:, 1:] *= seconds[:, 1:] <= self._planner.max_step_s
        cap, count = divmod(int(rates.argmax()), rates.shape[1])
        lengths += np.bincount(owners[:count][taken[cap, :count]], minlength=len(fixed))
        return _Choice(lengths.tolist(), float(rates[cap, count]))

    def _min_gains(self, num_drafting: int, rate: float, load: Load, exposed: float) -> list[float]:
        """A token is worth drafting if it yields more than its time would at the usual rate."""
        if not num_drafting:
            return []
        pass_s = self._planner.pass_seconds(np.array(num_drafting), load) * exposed
        depths = np.arange(MAX_DEPTH + 1)
        seconds = pass_s * depths + self._planner.verify_seconds(load, num_drafting * depths)
        min_gains = (seconds[1:] - seconds[:-1]) * (rate / num_drafting)
        return list(min_gains[seconds[1:] <= self._planner.max_step_s].tolist())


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
