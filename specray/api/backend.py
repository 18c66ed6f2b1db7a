"""What the HTTP routes and the gRPC methods need from whoever hosts them."""

from collections.abc import AsyncGenerator, Sequence
from typing import Any, NamedTuple, Protocol

from specray.api.completion import Completion
from specray.api.params import Hints, Prompt, SamplingParams, SpeculationParams


class Query(NamedTuple):
    """A request of either protocol."""

    model: str | None
    prompts: Sequence[Prompt]
    sampling: SamplingParams
    speculation: SpeculationParams | None
    hints: Hints
    streams: bool


class Backend(Protocol):
    model_names: list[str]  # the model, then each of its profiles

    def generate(self, query: Query) -> AsyncGenerator[list[Completion], None]:
        """Yields pieces until all choices have ended. Closing it early aborts them.

        A refusal is raised before the first piece.
        """

    async def status(self) -> dict[str, Any]:
        """The body of /status. Its `ready` says whether a request can be served."""
