"""Tries a sample on a server or a model pair, and gathers the advice."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from specray.advise.estimate import Advice, advise
from specray.advise.trial import Subject, Trial, try_sample
from specray.api.params import SamplingParams
from specray.errors import InvalidRequestError, SpecrayError, UnavailableError
from specray.prompts import Sample
from specray.speculation.costs import Costs


@dataclass(frozen=True)
class Findings:
    model: str
    speculative_model: str | None  # None also for a server whose /status lacks it
    vocabulary: str
    plain_step_s: float
    advice: list[Advice]
    skipped: list[str]  # prompts that the model refused, and why
    sources: Mapping[str, str]  # the settings that say where the model's files come from


def study(
    subject: Subject,
    samples: Sequence[Sample],
    sampling: SamplingParams,
    advance: Callable[[], None],
    mismatch: str | None = None,
    sources: Mapping[str, str] | None = None,
) -> Findings:
    proposers = _replica(subject)["proposers"]
    if not proposers:
        raise SpecrayError("the server runs no proposer, so there is nothing to try")
    trials: dict[tuple[str, str], Trial] = defaultdict(Trial)
    skipped = []
    for sample in samples:
        try:
            try_sample(subject, sample, sampling, [(p, trials[sample.task, p]) for p in proposers])
        except InvalidRequestError as error:
            skipped.append(f"line {sample.line}: {error}")
        advance()
    if len(skipped) == len(samples):
        raise SpecrayError(f"the model refused every prompt; {skipped[0]}")

    # The trials' own steps have corrected these by now.
    costs = Costs.from_description(_replica(subject)["costs"])
    advice = [advise(*key, trial, costs) for key, trial in trials.items() if trial.contexts]
    vocabulary = mismatch or ("match" if set(proposers) - {"lookup"} else "no draft model")
    status = subject.status()
    model, speculative_model = status["model"], status.get("speculative_model")
    step_s = float(costs.verify(1))
    return Findings(model, speculative_model, vocabulary, step_s, advice, skipped, sources or {})


def _replica(subject: Subject) -> Any:
    if replicas := subject.status()["replicas"]:
        return replicas[0]
    raise UnavailableError("the server has no engine running")
