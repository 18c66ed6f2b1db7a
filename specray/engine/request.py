"""A request: as it arrives, as the engine tracks it, and what comes out."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from specray.engine.block_pool import BlockTable
from specray.engine.messages import Admission, Logprob, Sampling

FinishReason = Literal["stop", "length", "error"]


class Speculation(NamedTuple):
    proposers: tuple[str, ...] = ()
    num_tokens: int | None = None  # None leaves it to the planner
    profile: str = ""  # requests of one profile share what is learnt about the proposers


class Job(NamedTuple):
    id: str
    prompt_ids: list[int]
    max_tokens: int
    sampling: Sampling = Sampling()
    speculation: Speculation = Speculation()
    cache_salt: str = ""  # only jobs with the same one share prefixes and stored answers
    prediction: tuple[int, ...] = ()
    output_ids: tuple[int, ...] = ()  # what another engine had generated before it was lost


class Output(NamedTuple):
    """What one step gave one request."""

    id: str
    token_ids: list[int]
    logprobs: list[Logprob]
    finish_reason: FinishReason | None
    num_drafted: int
    num_accepted: int
    num_cached: int  # prompt tokens that came from the prefix cache
    proposer: str = ""  # of the draft, if there was one
    prompt_logprobs: Sequence[Logprob] = ()
    error: str = ""


class Request:
    def __init__(self, job: Job, max_model_len: int) -> None:
        self.job = job
        self.token_ids = [*job.prompt_ids, *job.output_ids]  # committed only, never a draft's
        self.max_len = min(len(job.prompt_ids) + job.max_tokens, max_model_len)
        self.lease = -1
        self.table = BlockTable(job.cache_salt)
        self.num_cached = 0
        self.forced: Sequence[int] = ()  # as of the last verdict
        # Both count plans in flight: tokens that get their KV there, and tokens sampled there.
        self.num_scheduled = 0
        self.num_awaited = 0

    @property
    def num_known(self) -> int:
        """How many tokens the ranks will hold when they reach the next plan."""
        return len(self.token_ids) + self.num_awaited

    @property
    def gap(self) -> int:
        return self.num_known - self.num_scheduled

    @property
    def num_generated(self) -> int:
        return len(self.token_ids) - len(self.job.prompt_ids)

    @property
    def max_draft_len(self) -> int:
        """The step adds a token of the target's own, which has to fit too."""
        return self.max_len - self.num_known - 1

    def admission(self) -> Admission:
        job = self.job
        token_ids = list(self.token_ids)
        return Admission(self.lease, token_ids, len(job.prompt_ids), job.sampling, job.cache_salt)

    def commit(self, token_ids: list[int]) -> tuple[list[int], FinishReason | None]:
        """Append tokens up to the first that ends the request, and return those."""
        for count, token_id in enumerate(token_ids, start=1):
            self.token_ids.append(token_id)
            if token_id in self.job.sampling.stop_token_ids:
                return token_ids[:count], "stop"
            if len(self.token_ids) == self.max_len:
                return token_ids[:count], "length"
        return token_ids, None
