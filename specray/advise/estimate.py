"""From a trial and the cost curves to a speed-up, for any draft length and concurrency."""

import math
from itertools import takewhile
from statistics import fmean
from typing import NamedTuple

import numpy as np

from specray.advise.trial import TRIAL_LEN, Trial
from specray.speculation.costs import Costs

CONCURRENCIES = (1, 2, 4, 8, 16, 32, 64, 128, 256)
LEAST_SPEED_UP = 1.05  # that counts as paying


class Estimate(NamedTuple):
    """Costs are in plain steps."""

    num_tokens: int
    tokens_per_step: float
    draft_cost: float
    verify_cost: float

    @property
    def speed_up(self) -> float:
        return self.tokens_per_step / (self.draft_cost + self.verify_cost)

    @property
    def pays(self) -> bool:
        """Judged on the two decimals that are printed."""
        return round(self.speed_up, 2) >= LEAST_SPEED_UP


class Advice(NamedTuple):
    task: str
    proposer: str
    num_prompts: int
    by_length: list[Estimate]  # for one request
    by_concurrency: dict[int, Estimate]  # each at its best length

    @property
    def best(self) -> Estimate:
        return self.by_concurrency[1]

    @property
    def pays_at(self) -> list[int]:
        """Numbers of requests at once. Costs rise in steps, so there may be gaps."""
        return [size for size, each in self.by_concurrency.items() if each.pays]

    @property
    def pays_up_to(self) -> int:
        """Requests at once, from one on and without a gap; 0 if it does not pay for one."""
        return max(takewhile(self.pays_at.__contains__, self.by_concurrency), default=0)


def advise(task: str, proposer: str, trial: Trial, costs: Costs) -> Advice:
    longest = (proposer == "head" and trial.longest) or TRIAL_LEN  # Medusa has only so many heads

    def by_length(size: int) -> list[Estimate]:
        return [estimate(trial, proposer, costs, k, size) for k in range(1, longest + 1)]

    best = {size: max(by_length(size), key=lambda each: each.speed_up) for size in CONCURRENCIES}
    return Advice(task, proposer, len(trial.contexts), by_length(1), best)


def estimate(trial: Trial, proposer: str, costs: Costs, k: int, size: int) -> Estimate:
    """For `size` requests at once, with drafts of `k` tokens."""
    num_drafting = sum(math.ceil(run / (k + 1)) for run in trial.runs)
    num_steps = num_drafting + trial.num_undrafted
    if not num_steps:  # every answer was a single token
        return Estimate(k, 1.0, 0.0, 1.0)
    share, context = num_drafting / num_steps, size * fmean(trial.contexts)
    plain_s = float(costs.verify(size, context, context))
    # How many of the requests have a draft varies from step to step, and the cost is not linear.
    odds = [math.comb(size, n) * share**n * (1 - share) ** (size - n) for n in range(size + 1)]
    num_tokens = size + k * np.arange(size + 1)
    verify_s = float(np.dot(odds, costs.verify(num_tokens, context, num_tokens * context / size)))
    pass_s = float(costs.draft(size, context)) if proposer != "lookup" and costs.draft else 0.0
    draft_s = pass_s * (1 + (k - 1) * costs.later_pass_share)
    tokens_per_step = (sum(trial.runs) + trial.num_undrafted) / num_steps
    return Estimate(k, tokens_per_step, share * draft_s / plain_s, verify_s / plain_s)
