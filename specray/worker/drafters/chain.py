"""The passes of a draft model or a head, one for each token of a draft."""

import math
from collections import abc
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from specray.engine.calibration import bin_of
from specray.engine.messages import Distribution, Draft
from specray.worker.batch import Segment
from specray.worker.rows import Rows
from specray.worker.runner import Runner
from specray.worker.sampler import Sampler
from specray.worker.sequence import Sequence


class Work(NamedTuple):
    sequence: Sequence
    start: int
    num_read: int  # known tokens to compute from there
    length: int  # tokens to draft after them, at most
    floors: abc.Sequence[float] = ()  # as in DraftOrder
    chances: abc.Sequence[float] = ()


def run_passes(runner: Runner, sampler: Sampler, work: list[Work]) -> list[Draft]:
    """A draft for each item with a length.

    Tokens stay on the device from pass to pass. Unless there are floors, the host waits only once.
    """
    segments = [s.segment(start, count, min(length, 1)) for s, start, count, length, *_ in work]
    logits = runner.draft(0, segments)
    work = [item for item in work if item.length]
    if not work:
        runner.synchronize()
        return []
    tokens = logits.new_zeros(len(work), max(item.length for item in work), dtype=torch.int32)
    margins = torch.zeros_like(tokens, dtype=torch.float32)
    tops: list[tuple[list[int], Tensor, Tensor]] = []
    active, lengths, survivals = list(range(len(work))), [0] * len(work), [1.0] * len(work)
    for step in range(tokens.shape[1]):
        where, sequences = (
            runner.staging.upload(np.array(active)),
            [work[i].sequence for i in active],
        )
        so_far = tokens[where, :step]
        if step:
            segments = [Segment([0], len(s.token_ids) + step - 1, s.blocks, 1) for s in sequences]
            logits = runner.draft(step, segments, token_ids=so_far[:, -1])
        rows = Rows.for_drafting(sequences, so_far)
        if runner.settings.rejection:
            tokens[where, step], top = sampler.sample_from_top(logits, rows)
            tops.append((active, *top))
        else:
            scores, ids = sampler.rank(logits, rows, 2)
            tokens[where, step], margins[where, step] = ids[:, 0], scores[:, 0] - scores[:, 1]
        for i in active:
            lengths[i] += 1
            if work[i].floors:
                survivals[i] *= work[i].chances[bin_of(confidence(float(margins[i, step])))]
        active = [i for i in active if _goes_on(work[i], lengths[i], survivals[i])]
        if not active:
            break

    distributions: list[list[Distribution]] = [[] for _ in work]
    for owners, ids, probs in tops:
        for i, distribution in zip(
            owners, map(Distribution, ids.tolist(), probs.tolist()), strict=True
        ):
            distributions[i].append(distribution)
    return [
        Draft(
            item.sequence.lease,
            len(item.sequence.token_ids),
            token_ids[:length],
            tuple(own) if item.sequence.sampling.temperature else (),
            [] if tops else [confidence(margin) for margin in own_margins[:length]],
        )
        for item, length, token_ids, own_margins, own in zip(
            work, lengths, tokens.tolist(), margins.tolist(), distributions, strict=True
        )
    ]


def _goes_on(item: Work, length: int, survival: float) -> bool:
    return length < item.length and (not item.floors or survival >= item.floors[length - 1])


def confidence(margin: float) -> float:
    """From the winner's lead in logits. It is a first guess, which calibration corrects."""
    return 0.3 + 0.7 * math.tanh(margin / 3) if margin > 0 else 0.3
