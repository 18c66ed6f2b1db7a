"""Who may send a request, and how many may wait."""

import hashlib
import hmac
from collections.abc import Iterator
from contextlib import contextmanager

from specray.errors import OverloadedError, UnauthenticatedError

KEY_VARIABLE = "SPECRAY_API_KEY"


class ApiKey:
    """Holds only a digest, so that the key is in nothing that Ray stores or logs."""

    def __init__(self, key: str | None) -> None:
        self._digest = _digest(key) if key else None

    def __bool__(self) -> bool:
        return self._digest is not None

    def check(self, authorization: str | None, x_api_key: str | None = None) -> None:
        """One right header is enough: Anthropic's SDKs send both if their environment has both."""
        if self._digest is None:
            return
        scheme, _, token = (authorization or "").partition(" ")
        keys = [token if scheme.lower() == "bearer" else None, x_api_key]
        if not any(hmac.compare_digest(_digest(key), self._digest) for key in keys if key):
            raise UnauthenticatedError(
                "send the server's API key as `authorization: Bearer KEY`, or over HTTP as "
                "`x-api-key: KEY`"
            )


class Capacity:
    """Counts the answers that are being generated or are waiting."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.num_held = 0

    @contextmanager
    def hold(self, count: int) -> Iterator[None]:
        # An idle server takes any request, or one that is larger than the limit could never run.
        if self.num_held and self.num_held + count > self._limit:
            raise OverloadedError(
                f"the queue is full, with {self.num_held} answers under way; try again shortly"
            )
        self.num_held += count
        try:
            yield
        finally:
            self.num_held -= count


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.strip().encode(errors="replace")).digest()
