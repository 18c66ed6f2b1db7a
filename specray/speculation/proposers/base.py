from collections.abc import Sequence
from typing import Protocol

from specray.engine.request import Request
from specray.protocol.drafts import Draft


class HostProposer(Protocol):
    """Its guesses cost no model's pass, so it is asked in every step. It must not raise."""

    def propose(self, request: Request, limit: int) -> Draft | None:
        """Up to `limit` tokens that follow the request's committed ones, each with a confidence."""

    def prefill(self, request: Request) -> None:
        """The target is busy with this prompt, so there is time to prepare."""

    def release(self, seq_ids: Sequence[int]) -> None: ...
