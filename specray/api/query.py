from collections.abc import Sequence
from typing import NamedTuple

from specray.api.options import Options
from specray.api.params import Prompt, SamplingParams, SpeculationParams


class Query(NamedTuple):
    """A request, by whichever interface it came."""

    prompts: Sequence[tuple[Prompt, SamplingParams]]
    speculation: SpeculationParams | None = None
    options: Options = Options()
    model: str | None = None
    streams: bool = False
    trace: bool = False  # say where each token came from

    @property
    def num_choices(self) -> int:
        return sum(sampling.n for _, sampling in self.prompts)
