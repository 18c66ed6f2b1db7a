"""Completions as OpenAI's JSON, whole or in chunks."""

import itertools
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict

from specray.api.completion import Completion
from specray.api.dialects.http import Json, event
from specray.api.dialects.http_errors import openai_error
from specray.api.dialects.openai.logprobs import CompletionLogprobs, describe_chat, describe_prompt
from specray.api.dialects.openai.requests import GenerationBody
from specray.errors import SpecrayError

_DONE = "data: [DONE]\n\n"
_COMPLETION_DETAILS = "accepted_prediction_tokens", "rejected_prediction_tokens", "reasoning_tokens"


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
        totals = {"usage": self._usage(), "speculation": self._speculation()}
        return {**self._head, "object": self.whole_object, **self._choices(completions), **totals}

    def events(self, piece: Completion) -> Iterator[str]:
        yield from map(event, self._chunks(piece))
        if not self._num_open:
            yield _DONE

    def error_events(self, error: SpecrayError) -> Iterator[str]:
        yield event(openai_error(error.brief, error.http_status, error.code, error.param))
        yield _DONE

    def _chunks(self, piece: Completion) -> Iterator[Json]:
        self._latest[piece.index] = piece
        self._num_open -= bool(piece.finish_reason)
        news = piece.text, piece.deltas, piece.logprobs, piece.prompt_logprobs, piece.finish_reason
        if not (any(news) or piece.origins):
            return
        chunk = self._chunk(self._choices([piece]))
        if not self._num_open:
            chunk["speculation"] = self._speculation()
        yield chunk
        if self._body.stream_options.include_usage and not self._num_open:
            totals = {"usage": self._usage(), "speculation": chunk["speculation"]}
            yield self._chunk({"choices": []}) | totals

    def _chunk(self, content: Json) -> Json:
        chunk = {**self._head, "object": self.chunk_object, **content}
        if (options := self._body.stream_options).include_usage:
            chunk["usage"] = self._usage() if options.continuous_usage_stats else None
        return chunk

    def _choices(self, pieces: list[Completion]) -> Json:
        return {"choices": list(map(self._choice, pieces))}

    def _choice(self, piece: Completion) -> Json:
        logprobs = None if self._body.logprobs is None else self._logprobs(piece)
        ending = {"logprobs": logprobs, "finish_reason": piece.finish_reason}
        traced = {"origins": list(map(asdict, piece.origins))} if self._body.trace else {}
        return {"index": piece.index, **self._content(piece), **traced, **ending}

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
                for name in _COMPLETION_DETAILS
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
        self._logprobs_by_choice: dict[int, CompletionLogprobs] = defaultdict(CompletionLogprobs)

    def _content(self, piece: Completion) -> Json:
        return {"text": piece.text, **_prompt_logprobs(piece)}

    def _logprobs(self, piece: Completion) -> Json:
        return self._logprobs_by_choice[piece.index].describe(piece)


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model: str, body: GenerationBody) -> None:
        super().__init__(model, body)
        self._begun: set[int] = set()
        self._call_ids: dict[int, list[str]] = defaultdict(list)  # by choice, as they were opened

    def _chunks(self, piece: Completion) -> Iterator[Json]:
        if self._body.n > 1 and not self._begun:
            # The openai package takes the choices to be numbered in the order that they appear.
            self._begun.update(range(self._body.n))
            opening = {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
            for index in range(self._body.n):
                yield self._chunk({"choices": [{"index": index, "logprobs": None, **opening}]})
        yield from super()._chunks(piece)

    def _choices(self, pieces: list[Completion]) -> Json:
        """All choices have the same prompt, so its logprobs stand beside them, once."""
        first = pieces[0]
        return super()._choices(pieces) | (_prompt_logprobs(first) if first.index == 0 else {})

    def _content(self, piece: Completion) -> Json:
        message: Json = {} if piece.index in self._begun else {"role": "assistant"}
        self._begun.add(piece.index)
        message["content"] = piece.text
        if piece.reasoning:  # clients know it by either name
            message["reasoning"] = message["reasoning_content"] = piece.reasoning
        if calls := list(self._call_deltas(piece) if self._body.stream else _whole_calls(piece)):
            message |= {"content": piece.text or None, "tool_calls": calls}
        return {"delta" if self._body.stream else "message": message}

    def _call_deltas(self, piece: Completion) -> Iterator[Json]:
        """Clients append each string that comes, so only a call's first delta has id and name."""
        call_ids = self._call_ids[piece.index]
        deltas = (delta for delta in piece.deltas if delta.kind == "call")
        for (call_id, name), group in itertools.groupby(deltas, lambda d: (d.call_id, d.name)):
            arguments = "".join(delta.text for delta in group)
            if call_ids[-1:] == [call_id]:
                yield {"index": len(call_ids) - 1, "function": {"arguments": arguments}}
            else:
                call_ids.append(call_id)
                yield {"index": len(call_ids) - 1, **_call(call_id, name, arguments)}

    def _logprobs(self, piece: Completion) -> Json:
        return describe_chat(piece.logprobs)


def _whole_calls(piece: Completion) -> Iterator[Json]:
    return (_call(call.id, call.name, call.arguments) for call in piece.tool_calls)


def _call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _prompt_logprobs(piece: Completion) -> Json:
    entries = piece.prompt_logprobs
    return {"prompt_logprobs": describe_prompt(entries)} if entries else {}
