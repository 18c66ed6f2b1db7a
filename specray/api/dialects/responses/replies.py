"""A completion as a response, whole or as events."""

import itertools
import time
import uuid
from collections.abc import Iterator
from dataclasses import asdict, replace

from specray.api.completion import Completion, Delta, Usage
from specray.api.dialects.blocks import Block, BlockEvent, BlockSplitter
from specray.api.dialects.http import Json, event
from specray.api.dialects.http_errors import openai_error
from specray.api.dialects.openai.logprobs import Deferred, describe_chat
from specray.api.dialects.responses.requests import ResponsesBody
from specray.api.dialects.responses.tools import list_functions, qualify
from specray.errors import SpecrayError

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_ECHOED = {"instructions", "tools", "tool_choice", "parallel_tool_calls", "text", "reasoning"}
_ECHOED |= {"max_output_tokens", "temperature", "top_p", "top_logprobs", "metadata"}


class ResponsesReply:
    """Each block of the answer is one output item. Its first message has all the logprobs."""

    def __init__(self, model: str, body: ResponsesBody) -> None:
        self._id = uuid.uuid4().hex
        self._head = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            **body.model_dump(mode="json", include=_ECHOED, by_alias=True),
            "store": False,
            "background": False,
            "previous_response_id": None,
            "truncation": "disabled",
        }
        self._names = {
            qualify(namespace, function.name): {"namespace": namespace, "name": function.name}
            for namespace, function in list_functions(body.tools)
            if namespace
        }
        self._splitter = BlockSplitter()
        self._sequence_numbers = itertools.count()
        self._has_begun = self._has_answered = False
        self._first_message: Block | None = None
        self._logprobs: list[Deferred] = []
        self._num_sent_logprobs = 0

    def whole(self, completions: list[Completion]) -> Json:
        (completion,) = completions
        blocks = [each.block for each in self._feed(completion) if each.kind == "close"]
        return self._finish(completion, _without_broken_calls(blocks))

    def events(self, piece: Completion) -> Iterator[str]:
        if not self._has_begun:
            self._has_begun = True
            for name in ("response.created", "response.in_progress"):
                yield self._event(name, response=self._response("in_progress", []))
        for kind, block, text in self._feed(piece):
            if kind == "open":
                yield from self._open(block)
            elif kind == "close":
                yield from self._close(block)
            elif text:
                yield self._delta(block, text)
        if piece.finish_reason:
            blocks = self._splitter.blocks
            if piece.finish_reason != "length":  # agents run every call of a completed response
                blocks = _without_broken_calls(blocks)
            response = self._finish(piece, blocks)
            yield self._event(f"response.{response['status']}", response=response)

    def error_events(self, error: SpecrayError) -> Iterator[str]:
        """Clients look in different places. The `openai` package raises only on a key `error`."""
        body = openai_error(error.brief, error.http_status, error.code, error.param)
        yield self._event("error", code=error.code, message=error.brief, param=error.param, **body)
        code = "invalid_prompt" if error.http_status < 500 else "server_error"
        response = self._response("failed", self._splitter.blocks)
        response["error"] = {"code": code, "message": error.brief}
        yield self._event("response.failed", response=response)

    def _feed(self, piece: Completion) -> Iterator[BlockEvent]:
        self._logprobs += describe_chat(piece.logprobs)["content"]
        self._has_answered |= any(delta.kind != "reasoning" for delta in piece.deltas)
        if piece.finish_reason == "stop" and not self._has_answered:
            # Clients take a completed response with neither a message nor a call as malformed.
            piece = replace(piece, deltas=[*piece.deltas, Delta("text", "")])
        for each in self._splitter.feed(piece):
            if self._first_message is None and each.block.kind == "text":
                self._first_message = each.block
            yield each

    def _open(self, block: Block) -> Iterator[str]:
        item = self._item(block) | {"status": "in_progress"}
        if block.kind != "call":
            item["content"] = []
        yield self._event("response.output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            yield self._item_event("content_part.added", block, part=_part(block, []))

    def _delta(self, block: Block, text: str) -> str:
        if block.kind == "call":
            return self._item_event("function_call_arguments.delta", block, delta=text)
        if block.kind == "reasoning":
            return self._item_event("reasoning_text.delta", block, delta=text)
        logprobs = self._logprobs_of(block)[self._num_sent_logprobs :]
        self._num_sent_logprobs += len(logprobs)
        return self._item_event("output_text.delta", block, delta=text, logprobs=logprobs)

    def _close(self, block: Block) -> Iterator[str]:
        item = self._item(block)
        if block.kind != "call":
            (part,) = item["content"]
            done = {key: part[key] for key in ("text", "logprobs") if key in part}
            yield self._item_event(f"{part['type']}.done", block, **done)
            yield self._item_event("content_part.done", block, part=part)
        elif block.is_complete:
            done = {"name": item["name"], "arguments": item["arguments"]}
            yield self._item_event("function_call_arguments.done", block, **done)
        yield self._event("response.output_item.done", output_index=block.index, item=item)

    def _item_event(self, name: str, block: Block, /, **fields: object) -> str:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        if block.kind != "call":
            place["content_index"] = 0
        return self._event(f"response.{name}", **place, **fields)

    def _event(self, name: str, /, **fields: object) -> str:
        number = next(self._sequence_numbers)
        return event({"type": name, "sequence_number": number, **fields}, name)

    def _finish(self, last: Completion, blocks: list[Block]) -> Json:
        if last.finish_reason == "length":
            response = self._response("incomplete", blocks)
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            response = self._response("completed", blocks)
            response["completed_at"] = int(time.time())
        return response | {"usage": _usage(last.usage), "speculation": asdict(last.speculation)}

    def _response(self, status: str, blocks: list[Block]) -> Json:
        unset = dict.fromkeys(("completed_at", "error", "incomplete_details", "usage"))
        return {**self._head, "status": status, "output": list(map(self._item, blocks)), **unset}

    def _item(self, block: Block) -> Json:
        status = "completed" if block.is_complete else "incomplete"
        item = {"id": self._item_id(block), "status": status}
        if block.kind == "call":
            name = self._names.get(block.name, {"name": block.name})
            call = {"call_id": block.call_id, **name, "arguments": block.text}
            return {"type": "function_call", **item, **call}
        content = [_part(block, self._logprobs_of(block))]
        if block.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": content}
        return {"type": "message", **item, "role": "assistant", "content": content}

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._id}{block.index}"

    def _logprobs_of(self, block: Block) -> list[Deferred]:
        return self._logprobs if block is self._first_message else []


def _without_broken_calls(blocks: list[Block]) -> list[Block]:
    return [block for block in blocks if block.is_complete or block.kind != "call"]


def _part(block: Block, logprobs: list[Deferred]) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        # OpenAI counts the writes that it bills for.
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {
            "reasoning_tokens": usage.reasoning_tokens,
            "accepted_prediction_tokens": usage.accepted_prediction_tokens,
            "rejected_prediction_tokens": usage.rejected_prediction_tokens,
        },
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
