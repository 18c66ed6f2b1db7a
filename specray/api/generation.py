"""Turns the engine's outputs for one request into text, and finds its stop strings."""

import uuid
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from specray.api.answer_text import AnswerText, TextOptions
from specray.api.completion import (
    Candidate,
    Completion,
    Origin,
    SpeculationStats,
    TokenLogprob,
    Usage,
    join,
)
from specray.api.full_collections import full_collections
from specray.api.offload import LARGE_NUM_TOKENS, offload_if
from specray.api.text_offsets import TextOffsets, locate_in_echo
from specray.api.tokenizer import Tokenizer
from specray.errors import InvalidRequestError
from specray.protocol.jobs import Job, Logprob, Output

_LOWEST_LOGPROB = -9999.0  # JSON has no -inf


class OutputOptions(NamedTuple):
    """How to read one job's tokens."""

    text: TextOptions = TextOptions()
    logprobs: int | None = None  # alternatives for each token of the answer, and of an echo
    prompt_logprobs: int | None = None
    echo: str | None = None  # the prompt, to put first
    only_echo: bool = False  # the engine needs one token to generate, which is then dropped
    trace: bool = False


class Generation:
    """All of a request's choices. Each is one job to the engine, which knows no text."""

    def __init__(self, jobs: Sequence[tuple[Job, OutputOptions]], tokenizer: Tokenizer) -> None:
        self.jobs = [job for job, _ in jobs]
        self._has_logprobs = any(job.sampling.logprobs is not None for job in self.jobs)
        self._num_logprobs = 0  # so far, with their alternatives
        self.has_stop_strings = any(output_options.text.stops for _, output_options in jobs)
        # Sent only at the end, the logprobs of many choices would be one very large message.
        self.needs_streaming = self.has_stop_strings or self._has_logprobs
        self._open = {
            job.id: _Choice(index, job, output_options, tokenizer)
            for index, (job, output_options) in enumerate(jobs)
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
                if output.error:
                    raise InvalidRequestError(output.error)
                pieces.append(choice.feed(output))
                if pieces[-1].finish_reason:
                    del self._open[output.id]
                    if not output.finish_reason:
                        self._stopped.append(output.id)
        return join(pieces)

    async def feed_async(self, outputs: Sequence[Output]) -> list[Completion]:
        """`feed`, which goes to a thread if it may take long."""
        fed = [(self._open[output.id], output) for output in outputs if output.id in self._open]
        num_tokens = sum(choice.count_tokens(output) for choice, output in fed)
        if self._has_logprobs:
            self._num_logprobs += num_tokens
            full_collections.note_reply(self._num_logprobs)
        may_check = any(choice.may_check_schema(output) for choice, output in fed)
        return await offload_if(may_check or num_tokens > LARGE_NUM_TOKENS, self.feed, outputs)

    def take_stopped(self) -> list[str]:
        """Jobs that a stop string has ended, and that the engine is still running."""
        stopped, self._stopped = self._stopped, []
        return stopped

    def resume(self) -> None:
        """Rewrite the jobs so that another engine goes on where the text has got to.

        They get new ids, since the engine that seemed lost may yet be alive and have the old ones.
        """
        self._open = {uuid.uuid4().hex: choice for choice in self._open.values()}
        self.jobs = [choice.rest(job_id) for job_id, choice in self._open.items()]
        self._stopped = []


class _Choice:
    def __init__(
        self, index: int, job: Job, output_options: OutputOptions, tokenizer: Tokenizer
    ) -> None:
        self._index = index
        self._job = job
        self._output_options = output_options
        self._tokenizer = tokenizer
        self._text = AnswerText(output_options.text, job.sampling.stop_token_ids, tokenizer)
        self._offsets = TextOffsets(
            tokenizer, output_options.text.skips_special_tokens, len(output_options.echo or "")
        )
        self._token_ids: list[int] = []
        self._num_cached = self._num_predicted = self._num_mispredicted = 0
        self._stats = SpeculationStats(0, 0, 0)
        chat_format = output_options.text.chat_format
        self._checks_calls = any(tool.schema for tool in chat_format.tools.values())
        self._checks_content = bool(chat_format.schema and not chat_format.schema.is_exact)

    def rest(self, job_id: str) -> Job:
        return self._job._replace(id=job_id, output_ids=tuple(self._token_ids))

    def count_tokens(self, output: Output) -> int:
        """How many `feed` would describe, with their alternatives."""
        num_top = self._job.sampling.logprobs or 0
        return (len(output.token_ids) + len(output.prompt_logprobs)) * (1 + num_top)

    def may_check_schema(self, output: Output) -> bool:
        """The content is checked at its end, while any token may complete a call."""
        return self._checks_calls or (self._checks_content and output.finish_reason == "stop")

    def feed(self, output: Output) -> Completion:
        """Token by token, so that the end falls where it would have without a draft."""
        options, text = self._output_options, self._text
        tokens, texts = self._read([] if options.only_echo else output.token_ids)
        num_accepted = min(output.num_accepted, len(tokens))
        self._count(output, num_accepted)
        if output.finish_reason or text.stop_string:
            is_cut = output.finish_reason == "length" and not text.stop_string
            texts[-1:] = ["".join(texts[-1:]) + text.end(is_cut)] if tokens else []
        deltas, calls = text.take()
        reason = self._settle_reason(output)
        sources = [*output.node_proposers[:num_accepted], "target"]
        counts = self._num_cached, self._num_predicted, self._num_mispredicted
        piece = Completion(
            self._index,
            "".join(delta.text for delta in deltas if delta.kind == "text"),
            tokens,
            self._describe(tokens, output.logprobs, options.logprobs),
            reason,
            Usage(
                len(self._job.prompt_ids), len(self._token_ids), *counts, text.num_reasoning_tokens
            ),
            self._stats,
            "".join(delta.text for delta in deltas if delta.kind == "reasoning"),
            calls,
            list(map(Origin, texts, sources)) if options.trace else [],
            deltas=deltas,
            stop_string=text.stop_string,
            text_offsets=[] if options.logprobs is None else [*map(self._offsets.locate, tokens)],
        )
        return self._after_prompt(piece, output) if self._stats.target_steps == 1 else piece

    def _read(self, token_ids: list[int]) -> tuple[list[int], list[str]]:
        """The tokens up to a stop string, and the text of each."""
        texts = []
        for token_id in token_ids:
            self._token_ids.append(token_id)
            may_stop = len(self._token_ids) > self._job.sampling.min_tokens
            texts.append(self._text.feed(token_id, may_stop))
            if self._text.stop_string:
                break
        return token_ids[: len(texts)], texts

    def _settle_reason(self, output: Output) -> str | None:
        if self._output_options.only_echo:
            return "length"
        reason = "stop" if self._text.stop_string else output.finish_reason
        if reason == "stop" and self._text.has_calls:
            return "tool_calls"
        if reason == "stop" and not self._text.stop_string:
            self._text.check_schema()
        return reason

    def _count(self, output: Output, num_accepted: int) -> None:
        self._num_cached = max(self._num_cached, output.num_cached)
        self._stats = SpeculationStats(
            self._stats.target_steps + 1,
            self._stats.drafted_tokens + output.num_drafted,
            self._stats.accepted_tokens + num_accepted,
        )
        if "prediction" in (proposers := output.node_proposers):
            self._num_predicted += proposers[:num_accepted].count("prediction")
            self._num_mispredicted += proposers[num_accepted:].count("prediction")

    def _after_prompt(self, piece: Completion, output: Output) -> Completion:
        options = self._output_options
        piece = replace(piece, prompt_logprobs=self._score_prompt(output, options.prompt_logprobs))
        if options.echo is None:
            return piece
        scored, prompt_ids = self._score_prompt(output, options.logprobs), self._job.prompt_ids
        offsets = locate_in_echo(options.echo, prompt_ids, self._tokenizer) if scored else []
        return replace(
            piece,
            text=options.echo + piece.text,
            logprobs=scored + piece.logprobs,
            text_offsets=offsets + piece.text_offsets,
        )

    def _score_prompt(self, output: Output, num_top: int | None) -> list[TokenLogprob]:
        if num_top is None:
            return []
        first, *rest = self._job.prompt_ids
        opening = TokenLogprob(first, self._tokenizer.token_bytes(first), None, [])
        return [opening, *self._describe(rest, output.prompt_logprobs, num_top)]

    def _describe(
        self, token_ids: list[int], logprobs: Sequence[Logprob], num_top: int | None
    ) -> list[TokenLogprob]:
        """The engine reports as many alternatives as the prompt or the answer needs."""
        if num_top is None:
            return []
        spell = self._tokenizer.token_bytes
        return [
            TokenLogprob(
                token_id,
                spell(token_id),
                max(_LOWEST_LOGPROB, each.logprob),
                [Candidate(i, spell(i), max(_LOWEST_LOGPROB, x)) for i, x in each.top[:num_top]],
                each.rank,
            )
            for token_id, each in zip(token_ids, logprobs, strict=False)
        ]
