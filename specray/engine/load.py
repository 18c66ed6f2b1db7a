"""Estimates the size of the next step, which the planner prices."""

from collections.abc import Mapping

from specray.engine.scheduler import Scheduler
from specray.engine.speculator import Load
from specray.protocol.caches import FULL_CONTEXT, RECURRENT


class AttentionSpan:
    """How much of a context the average layer attends to. Groups weigh as much as their bytes."""

    def __init__(self, block_bytes: Mapping[int, int]) -> None:
        paged = {window: size for window, size in block_bytes.items() if window != RECURRENT}
        shares = {window: size / sum(paged.values()) for window, size in paged.items()}
        self._full_share = shares.pop(FULL_CONTEXT, 0.0)
        self._window_shares = shares

    def __call__(self, *contexts: int) -> float:
        """The sum over these contexts."""
        total = self._full_share * sum(contexts)
        for window, share in self._window_shares.items():
            total += share * sum(min(context, window) for context in contexts)
        return total


def estimate_load(scheduler: Scheduler, span: AttentionSpan) -> Load:
    running = scheduler.running.values()
    decoding = [each.num_scheduled + 1 for each in running if each.num_uncomputed == 1]
    context = num_pairs = span(*decoding)
    decoding_context, prompt_context = context / max(len(decoding), 1), 0.0
    budget = left = scheduler.limits.max_num_batched_tokens - len(decoding)
    prefills = [each for each in scheduler.prefills.running if each.num_left > 1]
    if scheduler.may_admit:
        waiting = next((each for each in scheduler.prefills if not each.is_running), None)
        if waiting and scheduler.cache.has_room(waiting.num_left):
            prefills.append(waiting)
    for prefill in prefills:
        if left <= 0:
            break
        start = len(prefill.request.token_ids) - prefill.num_left
        num_tokens = min(prefill.num_left, left)
        attended = span(start + num_tokens // 2)
        context, num_pairs = context + attended, num_pairs + num_tokens * attended
        prompt_context, left = max(prompt_context, attended), left - num_tokens
    return Load(len(decoding) + budget - left, context, num_pairs, decoding_context, prompt_context)
