"""Runs the sample with long drafts, and notes what each step accepted."""

import secrets
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from specray.api.completion import Completion, SpeculationStats
from specray.api.params import Prompt, SamplingParams, SpeculationParams
from specray.prompts import Sample

TRIAL_LEN = 8  # any shorter draft's gain follows from this one's


class Subject(Protocol):
    """A server's client, or a model pair in this process."""

    def status(self) -> dict[str, Any]: ...

    def stream(
        self,
        prompt: Prompt,
        sampling: SamplingParams,
        speculation: SpeculationParams,
        **options: Any,
    ) -> Iterable[Completion]: ...


@dataclass
class Trial:
    """One proposer on one task."""

    runs: list[int] = field(default_factory=list)  # tokens from one miss to the next
    num_undrafted: int = 0  # steps for which the proposer had no guess
    contexts: list[int] = field(default_factory=list)  # each answer's, at its middle
    longest: int = 0  # of its drafts

    def add(self, pieces: Iterable[Completion]) -> None:
        run, before, piece = 0, SpeculationStats(1, 0, 0), None  # the first step is the prefill's
        for piece in pieces:
            for drafted, accepted in _steps(before, piece.speculation):
                self.longest = max(self.longest, drafted)
                self.num_undrafted += not drafted and not run
                run += accepted + 1 if drafted or run else 0
                # After a whole draft, the target's own token may have been right too.
                if run and (accepted < drafted or not drafted):
                    self.runs.append(run)
                    run = 0
            before = piece.speculation
        self.runs += [run] if run else []
        if piece:
            self.contexts.append(piece.usage.prompt_tokens + piece.usage.completion_tokens // 2)


def try_sample(
    subject: Subject, sample: Sample, sampling: SamplingParams, trials: Sequence[tuple[str, Trial]]
) -> None:
    # Under its own salt, and going first, lookup cannot find the answer in a server's store.
    salt = secrets.token_hex(8)
    for proposer, trial in sorted(trials, key=lambda item: item[0] != "lookup"):
        speculation = SpeculationParams.model_validate(
            {"num_tokens": TRIAL_LEN, "proposers": proposer}
        )
        trial.add(subject.stream(sample.messages, sampling, speculation, cache_salt=salt))


def _steps(before: SpeculationStats, after: SpeculationStats) -> Iterator[tuple[int, int]]:
    """Drafted and accepted tokens. A piece that a busy server made of several steps is spread."""
    count = after.target_steps - before.target_steps
    drafted = after.drafted_tokens - before.drafted_tokens
    accepted = after.accepted_tokens - before.accepted_tokens
    for index in range(count):
        yield (drafted + index) // count, (accepted + index) // count
