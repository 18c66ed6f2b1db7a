"""Drafting ahead: while the target verifies a draft, make the next one for its likely outcomes.

An outcome is the accepted start of the draft and the target's own token after it. The idea is from
"Speculative Speculative Decoding", arXiv 2603.03251.
"""

import heapq
import math
from collections.abc import Iterator, Sequence

from specray.engine.block_pool import BlockPool
from specray.engine.calibration import bin_of
from specray.engine.messages import Admission, Draft, DraftOrder
from specray.proposers.draft_sequence import DraftSequence
from specray.worker.draft_loop import Work, confidence, run_passes
from specray.worker.rows import Rows
from specray.worker.runner import Runner
from specray.worker.sampler import Sampler

_RANKED = 5  # tokens considered at each position
_RUNNERS_UP_SHARE = 0.8  # of the target's surprises, those expected among the ranked tokens
_LEAST_CHANCE = 0.3  # of a draft token that the draft model itself would not have chosen


def draft_ahead(
    runner: Runner,
    sampler: Sampler,
    pool: BlockPool,
    orders: dict[DraftSequence, DraftOrder],  # each with room for its assumed tokens
    num_branches: int,
) -> list[Draft]:
    """Each draft begins with its outcome, so the engine finds a hit as it would a late draft."""
    assumed = {sequence: order.assumed or [] for sequence, order in orders.items()}
    segments = [s.segment(s.num_computed, s.gap, len(draft) + 1) for s, draft in assumed.items()]
    for segment, draft in zip(segments, assumed.values(), strict=True):
        segment.token_ids.extend(draft)
    rows = Rows(assumed, [segment.num_logits for segment in segments], list(assumed.values()))
    scores, ids = sampler.rank(runner.forward(segments), rows, _RANKED)
    all_scores, all_ids = scores.tolist(), ids.tolist()

    settings = runner.settings
    room = min(settings.max_num_seqs, settings.max_num_batched_tokens) // len(orders)
    work, tables, outcomes, copies = [], [], [], []
    for index, (sequence, draft) in enumerate(assumed.items()):
        sequence.num_computed, sequence.guessed = len(sequence.token_ids), draft
        own = slice(rows.starts[index], rows.starts[index + 1])
        weighed = _weigh_outcomes(draft, all_ids[own], all_scores[own], orders[sequence].chances)
        for _, outcome in heapq.nlargest(min(num_branches, room), weighed):
            branch, length = _fork(sequence, outcome, pool), orders[sequence].num_tokens
            num_shared = len(branch.table.blocks)
            if not branch.grow(pool, length - 1):
                pool.release(branch.table)
                break
            if branch.num_computed % pool.block_size:  # it writes into a block that others read
                copies.append((sequence.table.blocks[num_shared], branch.table.blocks[num_shared]))
            work.append(Work(branch, branch.num_computed, 1, length))
            tables.append(branch.table)
            outcomes.append(outcome)
    if not work:
        return []
    runner.copy_blocks(copies)
    drafts = run_passes(runner, sampler, work)
    for table in tables:
        pool.release(table)
    return [
        draft._replace(
            position=draft.position - len(outcome),
            token_ids=outcome + draft.token_ids,
            confidences=[*[1.0] * len(outcome), *draft.confidences],
        )
        for outcome, draft in zip(outcomes, drafts, strict=True)
    ]


def _weigh_outcomes(
    draft: list[int], ids: list[list[int]], scores: list[list[float]], chances: Sequence[float]
) -> Iterator[tuple[float, list[int]]]:
    """Each outcome's probability, from the ranked tokens at each position of the draft."""
    reached = 1.0
    for position, ((best, *others), (top, *rest)) in enumerate(zip(ids, scores, strict=True)):
        weights = [math.exp(score - rest[0]) for score in rest if score > -math.inf]
        chance = chances[bin_of(confidence(top - rest[0]))]
        probs = {
            token: (1 - chance) * _RUNNERS_UP_SHARE * weight / sum(weights)
            for token, weight in zip(others, weights, strict=False)
        } | {best: chance}
        accepted = probs.pop(draft[position], 0.0) if position < len(draft) else 0.0
        yield from ((reached * prob, [*draft[:position], token]) for token, prob in probs.items())
        reached *= max(accepted, _LEAST_CHANCE)


def _fork(sequence: DraftSequence, outcome: list[int], pool: BlockPool) -> DraftSequence:
    token_ids = sequence.token_ids + outcome
    branch = DraftSequence(
        Admission(sequence.lease, token_ids, sequence.num_prompt_tokens, sequence.sampling)
    )
    branch.num_computed = len(token_ids) - 1
    branch.table = pool.share(sequence.table, branch.num_computed)
    return branch
