"""What a model's pass costs on the running hardware."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

# An error first moves the whole curve, as when a neighbour takes the memory's bandwidth, and only
# slowly its shape. That drifts back, or a size that once seemed dear would never be tried again.
_SCALE_RATE, _SHAPE_RATE, _SHAPE_MEMORY = 0.15, 0.05, 0.998
_REFRESH_PERIOD = 4  # observations; the host's time counts
_FAR = 1e9


class CostCurve:
    """Seconds by the pass's tokens, plus a price for each token of context that it reads."""

    def __init__(
        self,
        sizes: Sequence[int],
        seconds: Sequence[float],
        per_context_token: float = 0.0,
        staircase: bool = False,  # under CUDA graphs, a pass costs as much as the next size up
    ) -> None:
        self._sizes = np.array([*sizes, _FAR])
        self._profiled = np.array(seconds)
        self._per_context_token = per_context_token
        self._staircase = staircase
        self._log_shape = np.zeros(len(sizes))
        self._scale = 1.0
        self._num_observed = 0
        # An observation corrects the size whose borders it falls between.
        self._borders = [low if staircase else (low + high) / 2 for low, high in pairwise(sizes)]
        self._refresh()

    def __call__(self, num_tokens: ArrayLike, context: Any = 0) -> NDArray[np.float64]:
        if self._staircase:
            step = self._sizes[self._sizes.searchsorted(num_tokens)]
            num_tokens = np.where(step < _FAR, step, num_tokens)
        seconds = np.interp(np.asarray(num_tokens), self._sizes, self._seconds)
        return np.asarray(self._scale * (seconds + self._per_context_token * context))

    def observe(self, passes: Sequence[int], context: int, seconds: float) -> None:
        """These passes, each of that many tokens, took `seconds` together."""
        ratio = seconds / float(self(passes, context).sum())
        error = math.log(min(max(ratio, 0.5), 2.0))  # one stall must not upset the curve
        self._scale *= math.exp(_SCALE_RATE * error)
        self._log_shape *= _SHAPE_MEMORY
        self._log_shape[bisect_left(self._borders, sum(passes) / len(passes))] += (
            _SHAPE_RATE * error
        )
        self._num_observed += 1
        if self._num_observed % _REFRESH_PERIOD == 0:
            self._refresh()

    def describe(self) -> dict[str, Any]:
        """Plain data for /status, and the keywords of an equal curve."""
        return {
            "sizes": [int(size) for size in self._sizes[:-1]],
            "seconds": (self._scale * self._seconds[:-1]).tolist(),
            "per_context_token": self._scale * self._per_context_token,
            "staircase": self._staircase,
        }

    def _refresh(self) -> None:
        """More tokens never cost less. Noise that says so is split between both sides."""
        seconds = self._profiled * np.exp(self._log_shape)
        rising = np.maximum.accumulate(seconds), np.minimum.accumulate(seconds[::-1])[::-1]
        seconds = (rising[0] + rising[1]) / 2
        self._seconds = np.append(seconds, seconds[-1] / self._sizes[-2] * _FAR)


class Costs(NamedTuple):
    verify: CostCurve
    draft: CostCurve | None

    def describe(self) -> dict[str, Any]:
        return {"verify": self.verify.describe(), "draft": self.draft and self.draft.describe()}
