"""Tokens that a request's grammar leaves no choice about. Rank 0 reports them with each verdict."""

from collections.abc import Sequence

from specray.engine.request import Request
from specray.protocol.drafts import Draft


class ForcedProposer:
    def propose(self, request: Request, limit: int) -> Draft | None:
        forced = list(request.forced[:limit])
        if not forced:
            return None
        return Draft(request.seq_id, len(request.token_ids), forced, [1.0] * len(forced), "grammar")

    def prefill(self, request: Request) -> None:
        pass

    def release(self, seq_ids: Sequence[int]) -> None:
        pass
