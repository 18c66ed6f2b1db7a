"""Drafting ahead: while the target verifies a draft, make the next one for its likely outcomes.

An outcome is the accepted start of the draft and the target's own token after it. The idea is from
"Speculative Speculative Decoding", arXiv 2603.03251.

A request's work is one tree. The draft that is being verified is its trunk, and each outcome starts
a branch. Each pass computes one more node of every branch.
"""

import heapq
import math
from collections.abc import Iterator, Sequence

import numpy as np

from specray.protocol.drafts import Draft, DraftOrder, confidence_bin
from specray.worker.batch import Segments
from specray.worker.drafters.chain import confidence
from specray.worker.logit_rows import LogitRows
from specray.worker.runner import Runner
from specray.worker.sampler import Sampler

_NUM_RANKED = 5  # tokens considered at each position
_RUNNERS_UP_SHARE = 0.8  # of the target's other choices, those expected among the ranked tokens
_MIN_CHANCE = 0.3  # of a draft token that the draft model itself would not have chosen


def draft_ahead(
    runner: Runner, sampler: Sampler, orders: list[tuple[DraftOrder, int]]
) -> list[Draft]:
    """Each order comes with its most branches, and has slots for all their nodes.

    A draft begins with the outcome that it assumes, so a hit is found as a late draft would be.
    """
    table, branches, passes = runner.table, [], []
    for order, outcomes in zip(orders, _choose_outcomes(runner, sampler, orders), strict=True):
        (seq_id, length, _, _, trunk), count = order[0], len(outcomes)
        sequence = table.sequences[seq_id]
        nodes = [*trunk, *(outcome[-1] for outcome in outcomes)]
        parents = [*range(-1, len(trunk) - 1), *(len(outcome) - 2 for outcome in outcomes)]
        parents += range(len(trunk), len(trunk) + (length - 1) * count)
        table.write_draft(sequence.row, Draft(seq_id, 0, nodes, parents=parents))
        start = len(sequence.token_ids)
        drafts = [(Draft(seq_id, start, each), [1.0] * len(each)) for each in outcomes]
        branches.append((sequence, len(trunk), length, drafts))

    for depth in range(max(order.num_tokens for order, _ in orders)):
        sequences, requests, cells, growing = [], [], [], []
        for sequence, trunk_len, length, drafts in branches:
            if depth < length:
                first, count = trunk_len + depth * len(drafts), len(drafts)
                sequences.append(sequence)
                requests.append((sequence.row, sequence.num_uncomputed + first, count, count))
                # The last level is never computed, so its tokens overwrite the level before.
                first += count * (depth + 1 < length)
                cells += [(sequence.row, node) for node in range(first, first + count)]
                growing += drafts
        segments = Segments.of(*requests)
        inputs, logits = runner.draft(0, segments)
        scores, ids = sampler.top_candidates(
            logits, LogitRows(sequences, segments.num_logits, inputs.batch), 2
        )
        rows, columns = runner.staging.upload(np.array(cells).T.copy())
        table.tensors.draft_ids[rows, columns] = ids[:, 0]
        passes.append((growing, scores, ids))

    for growing, scores, ids in passes:
        for (draft, sure), top, best in zip(growing, scores.tolist(), ids.tolist(), strict=True):
            draft.token_ids.append(best[0])
            sure.append(confidence(top[0] - top[1]))
    return [draft._replace(confidences=sure) for *_, drafts in branches for draft, sure in drafts]


def _choose_outcomes(
    runner: Runner, sampler: Sampler, orders: list[tuple[DraftOrder, int]]
) -> Iterator[list[list[int]]]:
    """Compute the trunks, and yield each order's likeliest outcomes."""
    sequences, requests = [runner.table.sequences[order.seq_id] for order, _ in orders], []
    for sequence, (order, _) in zip(sequences, orders, strict=True):
        runner.table.write_draft(sequence.row, Draft(order.seq_id, 0, list(order.assumed)))
        num_nodes = len(order.assumed)
        requests.append((sequence.row, 0, sequence.num_uncomputed + num_nodes, num_nodes + 1))
    segments = Segments.of(*requests)
    inputs, logits = runner.draft(0, segments)
    rows = LogitRows(sequences, segments.num_logits, inputs.batch)
    scores, ids = (each.tolist() for each in sampler.top_candidates(logits, rows, _NUM_RANKED))
    for index, (order, count) in enumerate(orders):
        own = slice(rows.starts[index], rows.starts[index + 1])
        weighed = _weigh_outcomes(order.assumed, ids[own], scores[own], order.chances)
        yield [outcome for _, outcome in heapq.nlargest(count, weighed)]


def _weigh_outcomes(
    draft: Sequence[int], ids: list[list[int]], scores: list[list[float]], chances: Sequence[float]
) -> Iterator[tuple[float, list[int]]]:
    """Each outcome's probability, from the ranked tokens at each position of the draft."""
    reached = 1.0
    for position, ((best, *others), (top, *rest)) in enumerate(zip(ids, scores, strict=True)):
        weights = [math.exp(score - rest[0]) for score in rest if score > -math.inf]
        chance = chances[confidence_bin(confidence(top - rest[0]))]
        probs = {
            token: (1 - chance) * _RUNNERS_UP_SHARE * weight / sum(weights)
            for token, weight in zip(others, weights, strict=False)
        } | {best: chance}
        accepted = probs.pop(draft[position], 0.0) if position < len(draft) else 0.0
        yield from ((reached * prob, [*draft[:position], token]) for token, prob in probs.items())
        reached *= max(accepted, _MIN_CHANCE)
