"""Learns how often a proposer is right, from what the target then commits."""

from bisect import bisect
from collections.abc import Sequence

# A confidence is a proposer's own guess at its chance. Bins are finer where drafts get long.
_EDGES = (0.3, 0.4, 0.5, 0.6, 0.7, 0.78, 0.85, 0.9, 0.94, 0.97)
_FIRST_GUESS = 0.7  # of a draft model's tokens, before any is seen
_FADE = 0.7


def bin_of(confidence: float) -> int:
    return bisect(_EDGES, confidence)


class Tally:
    """A share of successes that forgets, and leans on a prior while it has seen little."""

    def __init__(self, memory: int, prior_weight: float) -> None:
        self._keep = 1 - 1 / memory
        self._prior_weight = prior_weight
        self._hits = self._count = 0.0

    def add(self, hit: bool) -> None:
        self._hits = self._keep * self._hits + hit
        self._count = self._keep * self._count + 1

    def fade(self) -> None:
        """Keep the share, but let what comes next move it further."""
        self._hits *= _FADE
        self._count *= _FADE
        self._prior_weight *= _FADE

    def share(self, prior: float) -> float:
        weight = self._prior_weight + 0.01  # so that no chance is ever quite 0
        return (self._hits + weight * prior) / (self._count + weight)


class Calibration:
    """One proposer's record under one profile."""

    def __init__(self) -> None:
        self.overall = Tally(memory=200, prior_weight=4)
        bounds = (0.2, *_EDGES, 1.0)
        self._priors = [(bounds[i] + bounds[i + 1]) / 2 for i in range(len(bounds) - 1)]
        self._bins = [Tally(memory=200, prior_weight=6) for _ in self._priors]
        self.table = list(self._priors)  # the chance of acceptance, by bin

    @property
    def chance(self) -> float:
        """For a token that has not been drafted yet."""
        return self.overall.share(_FIRST_GUESS)

    def chances(self, confidences: Sequence[float]) -> list[float]:
        return [self.table[bisect(_EDGES, confidence)] for confidence in confidences]

    def record(self, confidence: float | None, hit: bool) -> None:
        """For a token whose predecessors in its draft were all right."""
        self.overall.add(hit)
        if confidence is not None:
            index = bin_of(confidence)
            self._bins[index].add(hit)
            self.table[index] = self._bins[index].share(self._priors[index])
