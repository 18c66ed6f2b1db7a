"""Completions as OpenAI's JSON, whole or in chunks."""

import time
import uuid
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict

from specray.api.completion import Candidate, Completion
from specray.api.dialects.http import Json, event
from specray.api.dialects.openai.requests import GenerationBody
from specray.errors import SpecrayError

_DONE = "data: [DONE]\n\n"


def error_body(
    message: str, status: int, code: str | None = None, param: str | None = None
) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


class Reply:
    """One request's reply. Subclasses give an endpoint's names, and its form of a choice."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, model: str, body: GenerationBody) -> None:
        self._body = body
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._num_open = len(body.prompts()) * body.n
        self._latest: dict[int, Completion] = {}  # by choice

    def whole(self, completions: list[Completion]) -> Json:
        self._latest = dict(enumerate(completions))
        choices = [self._choice(completion) for completion in completions]
        totals = {"usage": self._usage(), "speculation": self._speculation()}
        return {**self._head, "object": self.whole_object, "choices": choices, **totals}

    def events(self, piece: Completion) -> Iterator[str]:
        yield from map(event, self._chunks(piece))
        if not self._num_open:
            yield _DONE

    def error_events(self, error: SpecrayError) -> Iterator[str]:
        yield event(error_body(error.brief, error.http_status, error.code, error.param))
        yield _DONE

    def _chunks(self, piece: Completion) -> Iterator[Json]:
        self._latest[piece.index], options = piece, self._body.stream_options
        self._num_open -= bool(piece.finish_reason)
        news = piece.text, piece.reasoning, piece.tool_calls, piece.logprobs, piece.finish_reason
        if not any(news):
            return
        chunk = {**self._head, "object": self.chunk_object, "choices": [self._choice(piece)]}
        if options.include_usage:
            chunk["usage"] = self._usage() if options.continuous_usage_stats else None
        if not self._num_open:
            chunk["speculation"] = self._speculation()
        yield chunk
        if options.include_usage and not self._num_open:
            yield {**chunk, "choices": [], "usage": self._usage()}

    def _choice(self, piece: Completion) -> Json:
        logprobs = None if self._body.logprobs is None else self._logprobs(piece)
        ending = {"logprobs": logprobs, "finish_reason": piece.finish_reason}
        return {"index": piece.index, **self._content(piece), **ending}

    def _content(self, piece: Completion) -> Json:
        raise NotImplementedError

    def _logprobs(self, piece: Completion) -> Json:
        raise NotImplementedError

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        prompts = [each.usage for each in self._latest.values() if each.index % self._body.n == 0]
        num_prompt = sum(usage.prompt_tokens for usage in prompts)
        num_completion = sum(each.usage.completion_tokens for each in self._latest.values())
        return {
            "prompt_tokens": num_prompt,
            "completion_tokens": num_completion,
            "total_tokens": num_prompt + num_completion,
            "prompt_tokens_details": {"cached_tokens": sum(u.cached_tokens for u in prompts)},
            "completion_tokens_details": {
                name: sum(getattr(each.usage, name) for each in self._latest.values())
                for name in ("accepted_prediction_tokens", "rejected_prediction_tokens")
            },
        }

    def _speculation(self) -> Json:
        stats = [asdict(each.speculation) for each in self._latest.values()]
        return {name: sum(each[name] for each in stats) for name in stats[0]}


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, model: str, body: GenerationBody) -> None:
        super().__init__(model, body)
        self._offsets: dict[int, int] = defaultdict(int)  # by choice

    def _content(self, piece: Completion) -> Json:
        return {"text": piece.text}

    def _logprobs(self, piece: Completion) -> Json:
        tokens, offsets = [_spell(entry) for entry in piece.logprobs], []
        for token in tokens:
            offsets.append(self._offsets[piece.index])
            self._offsets[piece.index] += len(token)
        return {
            "tokens": tokens,
            "text_offset": offsets,
            "token_logprobs": [entry.logprob for entry in piece.logprobs],
            "top_logprobs": [
                {_spell(each): each.logprob for each in [*entry.top, entry]}
                if entry.logprob is not None
                else None
                for entry in piece.logprobs
            ],
        }


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model: str, body: GenerationBody) -> None:
        super().__init__(model, body)
        self._begun: set[int] = set()

    def _content(self, piece: Completion) -> Json:
        message: Json = {} if piece.index in self._begun else {"role": "assistant"}
        self._begun.add(piece.index)
        message["content"] = piece.text
        if piece.reasoning:  # clients know it by either name
            message["reasoning"] = message["reasoning_content"] = piece.reasoning
        if piece.tool_calls:
            message["content"] = piece.text or None
            message["tool_calls"] = [
                {
                    **({"index": call.index} if self._body.stream else {}),
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for call in piece.tool_calls
            ]
        return {"delta" if self._body.stream else "message": message}

    def _logprobs(self, piece: Completion) -> Json:
        def describe(each: Candidate) -> Json:
            return {"token": _spell(each), "logprob": each.logprob, "bytes": list(each.token)}

        return {
            "content": [
                {**describe(entry), "top_logprobs": [describe(each) for each in entry.top]}
                for entry in piece.logprobs
            ]
        }


def _spell(candidate: Candidate) -> str:
    return candidate.token.decode(errors="replace")
