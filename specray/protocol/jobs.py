"""What the Gateway and an engine say to each other: jobs in, outputs back."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

FinishReason = Literal["stop", "length", "error"]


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


class Speculation(NamedTuple):
    proposers: tuple[str, ...] = ()
    num_tokens: int | None = None  # None leaves it to the planner
    profile: str = ""  # requests of one profile share what is learnt about the proposers


class Job(NamedTuple):
    """One answer to generate. The choices of one prompt arrive together, and in order."""

    id: str
    prompt_ids: list[int]
    max_tokens: int
    sampling: Sampling = Sampling()
    speculation: Speculation = Speculation()
    cache_salt: str = ""  # only jobs with the same one share prefixes and stored answers
    prediction: tuple[int, ...] = ()
    output_ids: tuple[int, ...] = ()  # what another engine had generated before it was lost
    escaped_ids: tuple[int, ...] = ()  # the prompt's end as a JSON string spells it, for lookup
    max_step_s: float | None = None  # the server's setting, which may have changed; inf for none


class Logprob(NamedTuple):
    """The model's own log-probabilities, before any bias, penalty, temperature or truncation."""

    logprob: float
    top: list[tuple[int, float]]
    rank: int  # 1 more than the number of likelier tokens


class Output(NamedTuple):
    """What one step gave one job."""

    id: str
    token_ids: list[int]
    logprobs: Sequence[Logprob]
    finish_reason: FinishReason | None
    num_drafted: int
    num_accepted: int
    num_cached: int  # prompt tokens that came from the prefix cache
    proposer: str = ""  # of the draft, if there was one
    prompt_logprobs: Sequence[Logprob] = ()
    error: str = ""
    proposers: Sequence[str] = ()  # as in a `Verdict`
    # In a call's first output: how long before it was sent the call had its first admission, and
    # its first token. Unlike times, these mean the same on any node.
    ages_s: tuple[float, float] | None = None

    @property
    def node_proposers(self) -> Sequence[str]:
        """The proposer of each verified token, the accepted ones first."""
        return self.proposers or [self.proposer] * self.num_drafted
