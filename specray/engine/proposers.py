"""What the speculator needs of a proposer. None raises, unless the target is lost."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from specray.engine.messages import Draft
from specray.engine.request import Request


class FreeProposer(Protocol):
    """Its guesses cost no model's pass, so it is asked in every step."""

    def propose(self, request: Request, limit: int) -> Draft | None:
        """From the request's last committed token on, with a confidence for each token."""

    def prefill(self, request: Request) -> None:
        """The target is busy with this prompt, so there is time to prepare."""

    def release(self, leases: list[int]) -> None: ...


class Order(NamedTuple):
    """The speculator's part of a `DraftOrder`."""

    num_tokens: int
    floors: Sequence[float] = ()
    chances: Sequence[float] = ()
    assumed: list[int] | None = None


class ModelProposer(Protocol):
    """A draft model or a head. An engine has one at most."""

    name: str
    max_depth: int | None = None  # the longest draft that it can make
    hit_rate: float  # of drafting ahead

    def lag(self, request: Request) -> int | None:
        """Tokens that a drafter would have to read first; None if none can serve the request."""

    def collect(self, requests: Sequence[Request], timeout_s: float) -> list[Draft]:
        """The drafts that were made ahead, or came late, and fit what has been committed since."""

    def propose(self, orders: Mapping[Request, Order], timeout_s: float) -> list[Draft]: ...

    def send(self, orders: Mapping[Request, Order], num_branches: int = 0) -> None:
        """Order without waiting: a prompt to read, or drafts to make ahead."""

    def release(self, leases: list[int]) -> None: ...
