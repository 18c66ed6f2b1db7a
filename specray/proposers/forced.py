"""Tokens that a request's grammar leaves no choice about. Rank 0 reports them with each verdict."""

from specray.engine.messages import Draft
from specray.engine.request import Request


class ForcedProposer:
    def propose(self, request: Request, limit: int) -> Draft | None:
        forced = list(request.forced[:limit])
        if not forced:
            return None
        return Draft(
            request.lease, len(request.token_ids), forced, (), [1.0] * len(forced), "grammar"
        )

    def prefill(self, request: Request) -> None:
        pass

    def release(self, leases: list[int]) -> None:
        pass
