"""What the engine and its workers say to each other: immutable plain data.

Workers know a request by its *lease*, a number for one stay in the batch. A preempted request
comes back under a new lease, so whatever arrives for the old one finds no owner.
"""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple, Protocol, TypeVar

PlanT = TypeVar("PlanT", contravariant=True)
ResultT = TypeVar("ResultT")


class Executor(Protocol[PlanT, ResultT]):
    """A worker in this process or in others. It runs plans in the order submitted."""

    def submit(self, plan: PlanT) -> Future[ResultT]: ...


class Sampling(NamedTuple):
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    choice: int = 0  # which of a request's n answers
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    min_tokens: int = 0
    stop_token_ids: tuple[int, ...] = ()  # with the end-of-sequence ids, unless those are ignored
    logprobs: int | None = None  # how many alternatives to report
    prompt_logprobs: bool = False  # report them for the prompt's tokens too
    grammar: str = ""  # for llguidance


class Admission(NamedTuple):
    lease: int
    token_ids: list[int]  # the prompt, then any output from before a preemption
    num_prompt_tokens: int
    sampling: Sampling
    cache_salt: str = ""


class Distribution(NamedTuple):
    """Exactly what one draft token was sampled from, for the `rejection` rule."""

    token_ids: list[int]
    probs: list[float]


class Draft(NamedTuple):
    lease: int
    position: int  # of its first token
    token_ids: list[int]
    distributions: tuple[Distribution, ...] = ()  # one for each token, or none
    confidences: Sequence[float] = ()  # the proposer's own guess at each token's chance, or none
    proposer: str = "draft"

    def first(self, num_tokens: int) -> "Draft":
        if num_tokens >= len(self.token_ids):
            return self
        cut = self.token_ids[:num_tokens], self.distributions[:num_tokens]
        return Draft(self.lease, self.position, *cut, self.confidences[:num_tokens], self.proposer)


class Chunk(NamedTuple):
    """One request's share of a step. Ranks keep the tokens that they sample, so none is sent."""

    lease: int
    start: int
    num_tokens: int  # known tokens; the draft follows them
    first_block: int  # `new_blocks` replaces the block table from this index on
    new_blocks: list[int]
    samples: bool  # whether it reaches the last known token
    draft: Draft | None


class HeadOrder(NamedTuple):
    """A draft that the ranks' own head is to make, from the request's last token on."""

    lease: int
    first_block: int  # as in Chunk; the blocks past that token's are only lent
    new_blocks: list[int]
    num_tokens: int
    floors: Sequence[float] = ()  # as in DraftOrder
    chances: Sequence[float] = ()


class Plan(NamedTuple):
    released: list[int]
    admitted: list[Admission]
    chunks: list[Chunk]
    head_orders: Sequence[HeadOrder] = ()  # only in a plan without chunks


class Logprob(NamedTuple):
    """The model's own log-probabilities, before any bias, penalty, temperature or truncation."""

    logprob: float
    top: list[tuple[int, float]]


class Verdict(NamedTuple):
    lease: int
    token_ids: list[int]  # the accepted start of the draft, then one token of the target's own
    logprobs: list[Logprob]
    prompt_logprobs: Sequence[Logprob] = ()  # with the first verdict, from the second token on
    forced: Sequence[int] = ()  # the tokens that its grammar demands next
    error: str = ""  # the request cannot go on
    draft: Draft | None = None  # all that answers a HeadOrder


class DraftOrder(NamedTuple):
    lease: int
    new_token_ids: list[int]  # committed since the last order
    num_tokens: int  # 0 only catches up
    # To stop when unsure: the survival that n tokens need for one more to be drafted, by n - 1,
    # and the chance of acceptance for each bin of confidence.
    floors: Sequence[float] = ()
    chances: Sequence[float] = ()
    assumed: list[int] | None = None  # when drafting ahead: the draft that is being verified


class DraftPlan(NamedTuple):
    released: list[int]
    admitted: list[Admission]
    orders: list[DraftOrder]
    num_branches: int = 0  # if not 0, draft ahead, for this many outcomes of each order
