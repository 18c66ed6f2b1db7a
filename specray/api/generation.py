"""Turns the engine's outputs for one request into text, and finds its stop strings."""

from collections.abc import Iterable, Sequence

from specray.api.completion import (
    Candidate,
    Completion,
    SpeculationStats,
    TokenLogprob,
    Usage,
    join,
)
from specray.api.detokenizer import Detokenizer
from specray.api.tokenizer import Tokenizer
from specray.engine.messages import Logprob
from specray.engine.request import Job, Output

_LOWEST_LOGPROB = -9999.0  # JSON has no -inf


class Generation:
    """All of a request's choices. Each is one job to the engine, which knows no text."""

    def __init__(self, jobs: Sequence[tuple[Job, Sequence[str]]], tokenizer: Tokenizer) -> None:
        self.jobs = [job for job, _ in jobs]
        self.has_stop_strings = any(stops for _, stops in jobs)
        self._open = {
            job.id: _Choice(index, job, stops, tokenizer) for index, (job, stops) in enumerate(jobs)
        }
        self._stopped: list[str] = []

    @property
    def finished(self) -> bool:
        return not self._open

    def feed(self, outputs: Iterable[Output]) -> list[Completion]:
        """At most one piece for each choice."""
        pieces = []
        for output in outputs:
            if choice := self._open.get(output.id):
                pieces.append(choice.feed(output))
                if pieces[-1].finish_reason:
                    del self._open[output.id]
                    if not output.finish_reason:
                        self._stopped.append(output.id)
        return join(pieces)

    def take_stopped(self) -> list[str]:
        """Jobs that a stop string has ended, and that the engine is still running."""
        stopped, self._stopped = self._stopped, []
        return stopped


class _Choice:
    def __init__(self, index: int, job: Job, stops: Sequence[str], tokenizer: Tokenizer) -> None:
        self._index = index
        self._job = job
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(stops)
        self._num_tokens = self._num_predicted = self._num_mispredicted = 0
        self._stats = SpeculationStats(0, 0, 0)

    def feed(self, output: Output) -> Completion:
        """Token by token, so that the end falls where it would have without a draft."""
        text, count = "", 0
        while count < len(output.token_ids) and not self._detokenizer.stopped:
            count += 1
            final = bool(output.finish_reason) and count == len(output.token_ids)
            text += self._read(output.token_ids[count - 1], final)
        self._stats = SpeculationStats(
            self._stats.target_steps + 1,
            self._stats.drafted_tokens + output.num_drafted,
            self._stats.accepted_tokens + min(output.num_accepted, count),
        )
        if output.proposer == "prediction":
            self._num_predicted += min(output.num_accepted, count)
            self._num_mispredicted += output.num_drafted - min(output.num_accepted, count)
        token_ids, predicted = (
            output.token_ids[:count],
            (self._num_predicted, self._num_mispredicted),
        )
        return Completion(
            self._index,
            text,
            token_ids,
            list(map(self._describe, token_ids, output.logprobs)),
            "stop" if self._detokenizer.stopped else output.finish_reason,
            Usage(len(self._job.prompt_ids), self._num_tokens, output.num_cached, *predicted),
            self._stats,
        )

    def _read(self, token_id: int, final: bool) -> str:
        sampling = self._job.sampling
        silent = token_id in self._tokenizer.special_ids or token_id in sampling.stop_token_ids
        token = b"" if silent else self._tokenizer.token_bytes(token_id)
        self._num_tokens += 1
        return self._detokenizer.feed(token, self._num_tokens > sampling.min_tokens, final)

    def _describe(self, token_id: int, logprob: Logprob) -> TokenLogprob:
        spell = self._tokenizer.token_bytes
        top = [Candidate(i, spell(i), max(_LOWEST_LOGPROB, value)) for i, value in logprob.top]
        return TokenLogprob(token_id, spell(token_id), max(_LOWEST_LOGPROB, logprob.logprob), top)
