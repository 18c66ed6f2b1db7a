from collections.abc import Iterator
from typing import Any

from specray.api.completion import Completion
from specray.api.params import Prompt, SamplingParams, SpeculationParams
from specray.llm import LLM


class LocalPair(LLM):
    """A model pair in this process, which answers as a server's client would."""

    def status(self) -> dict[str, Any]:
        costs = self._engine.speculator.describe_costs()
        replica = {"proposers": list(self._proposers), "costs": costs}
        return {
            "model": self._config.model,
            "speculative_model": self._config.speculative_model,
            "replicas": [replica],
        }

    def stream(
        self,
        prompt: Prompt,
        sampling: SamplingParams,
        speculation: SpeculationParams,
        **options: Any,
    ) -> Iterator[Completion]:
        return self._run([(prompt, sampling)], speculation, options)
