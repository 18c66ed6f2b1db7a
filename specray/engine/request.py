"""A job as the engine tracks it."""

from collections.abc import Sequence

from specray.engine.block_table import RequestBlocks
from specray.protocol.jobs import FinishReason, Job
from specray.protocol.plans import Admission


class Request:
    def __init__(self, job: Job, max_model_len: int) -> None:
        self.job = job
        self.token_ids = [*job.prompt_ids, *job.output_ids]  # committed only, never a draft's
        self.max_len = min(len(job.prompt_ids) + job.max_tokens, max_model_len)
        self.seq_id = -1  # while it is not running
        self.blocks = RequestBlocks(job.cache_salt)
        self.num_cached = 0  # prompt tokens that came from the prefix cache
        self.finish_reason: FinishReason | None = None
        self.forced: Sequence[int] = ()  # by its grammar, as of the last verdict
        self.num_computed = 0  # committed tokens that are in the caches, as results have confirmed
        # These three count the plans in flight, whose drafts may or may not be accepted.
        self.num_scheduled = 0  # `num_computed` after them, if no draft is
        self.num_placeholders = 0  # tokens that they add in any case
        self.num_unverified = 0  # the most draft tokens that they may add

    @property
    def certain_len(self) -> int:
        """The fewest tokens that it can have when the ranks reach the next plan."""
        return len(self.token_ids) + self.num_placeholders

    @property
    def reserved_len(self) -> int:
        """The most tokens that it can have then. Blocks are reserved for this many."""
        return min(len(self.token_ids) + self.num_placeholders + self.num_unverified, self.max_len)

    @property
    def num_uncomputed(self) -> int:
        """What the next plans have left to compute. It is 1 for a request that is decoding."""
        return len(self.token_ids) + self.num_placeholders - self.num_scheduled

    @property
    def num_generated(self) -> int:
        return len(self.token_ids) - len(self.job.prompt_ids)

    @property
    def scores_prompt(self) -> bool:
        """Whether it needs the logits of each token that it has left to compute."""
        return self.job.sampling.prompt_logprobs and not self.num_generated

    @property
    def max_draft_len(self) -> int:
        """The step adds a token of the target's own, which has to fit too."""
        return self.max_len - len(self.token_ids) - self.num_placeholders - 1

    def admission(self, num_computed: int = 0, forked_from: int | None = None) -> Admission:
        job = self.job
        settings = len(job.prompt_ids), job.sampling, self.max_len
        token_ids = list(self.token_ids)
        return Admission(
            self.seq_id, token_ids, *settings, num_computed, job.cache_salt, forked_from
        )

    def append(self, token_ids: list[int]) -> None:
        """Append tokens up to the first that ends the request."""
        own, stop_token_ids = self.token_ids, self.job.sampling.stop_token_ids
        for token_id in token_ids:
            own.append(token_id)
            if token_id in stop_token_ids:
                self.finish_reason = "stop"
                return
            if len(own) == self.max_len:
                self.finish_reason = "length"
                return
