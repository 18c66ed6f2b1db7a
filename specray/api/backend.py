"""What the HTTP routes and the gRPC methods need from whoever hosts them."""

from collections.abc import AsyncGenerator
from typing import Any, Protocol

from specray.api.access import ApiKey
from specray.api.completion import Completion
from specray.api.frontend import Frontend
from specray.api.query import Query
from specray.api.record import RequestRecord


class Backend(Protocol):
    model_names: list[str]  # the model, then each of its profiles
    frontend: Frontend
    api_key: ApiKey

    def find_profile(self, model: str | None) -> str:
        """Raises if the model is not served."""

    def generate(self, query: Query) -> AsyncGenerator[list[Completion], None]:
        """Yields pieces until all choices have ended. Closing it early aborts them.

        A refusal is raised before the first piece.
        """

    async def max_model_len(self) -> int:
        """The most tokens of prompt and answer that the engines really take."""

    def report(self, record: RequestRecord) -> None:
        """Logs and counts a request that has ended."""

    async def is_ready(self) -> bool:
        """Whether a request can be served. It answers quickly under any load."""

    async def status(self) -> dict[str, Any]:
        """The body of /status."""

    async def metrics(self) -> bytes:
        """In Prometheus' text format."""
