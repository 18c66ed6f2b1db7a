"""What the step loop asks of speculation. specray.speculation implements it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from specray.engine.request import Request
from specray.protocol.drafts import Draft, DraftOrder
from specray.protocol.plans import Plan, Result


class Load(NamedTuple):
    """A step without its drafts. Contexts count the tokens that an average layer attends to."""

    num_tokens: int  # one for each decoding request, and the prompts' chunks
    context: float  # of all its requests together
    num_pairs: float = 0  # of a token and one that it attends to; attention's work
    decoding_context: float = 0  # of one decoding request, on average
    prompt_context: float = 0  # of the prompt that is furthest along


# How many nodes to verify, and the draft. Without one, they are those of the head's.
Proposal = tuple[int, Draft | None]


class Step(NamedTuple):
    """A plan that has been sent."""

    plan: Plan
    load: Load
    sampling: list[Request]  # those that get a verdict
    prefilling: list[Request]  # those that have a chunk of a prompt


class Outcome(NamedTuple):
    """A step whose result has been committed."""

    step: Step
    result: Result
    seconds: float  # on the ranks, with the messages
    ended: list[Request]


class Totals:
    """For the metrics."""

    def __init__(self) -> None:
        self.num_passes = 0
        self.verify_s = self.draft_s = 0.0
        self.speed_up = 1.0  # over plain decoding, in recent steps
        self.num_proposed: Counter[tuple[str, str]] = Counter()  # by profile and proposer


class Speculator(Protocol):
    """The methods, in the order of a step."""

    totals: Totals

    def propose(self, decoding: list[Request], load: Load) -> Mapping[Request, Proposal]:
        """The drafts to verify. It may wait for a drafter."""

    def token_budget(self, most: int, load: Load) -> int:
        """The most tokens that the step may have while requests are decoding."""

    def order_from_head(self, sampling: list[Request], next_load: Load) -> Sequence[DraftOrder]:
        """What the ranks are to draft right after verifying."""

    def prepare(self, step: Step, next_load: Load) -> None:
        """The target is running `step`: do all that need not wait for its result."""

    def can_overlap(self) -> bool:
        """Whether the next plan should be sent before the last one's result is back."""

    def order_from_model(self) -> None:
        """The verdicts are appended, and the target is idle until a draft model has answered."""

    def finish(self, outcome: Outcome, is_target_idle: bool) -> None:
        """The result is committed. The target is idle unless a later plan is in flight."""

    def limit_steps(self, max_step_s: float) -> None:
        """Changes the cap on a step's planned time."""

    def describe_costs(self) -> dict[str, Any]: ...

    def explain_resting(self) -> dict[str, str]:
        """By proposer, why it is not being asked for drafts. Any thread may call it."""
