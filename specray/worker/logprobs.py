from collections.abc import Callable

import torch
from torch import Tensor

from specray.protocol.jobs import Logprob


def report_logprobs(
    logprobs: Tensor, tokens: Tensor, num_top: list[int]
) -> Callable[[], list[Logprob]]:
    """For each row of [n, V]: its token's log-probability and rank, and that many likeliest tokens.

    The function that it returns waits for the device, and reads them.
    """
    own = logprobs.gather(1, tokens[:, None].long())[:, 0]
    ranks = (logprobs > own[:, None]).sum(dim=1, dtype=torch.int32) + 1
    top, ids = logprobs.topk(min(max(num_top), logprobs.shape[1]))

    def read() -> list[Logprob]:
        rows = zip(own.tolist(), ids.tolist(), top.tolist(), ranks.tolist(), num_top, strict=True)
        return [
            Logprob(logprob, list(zip(top_ids, top_logprobs, strict=True))[:count], rank)
            for logprob, top_ids, top_logprobs, rank, count in rows
        ]

    return read
