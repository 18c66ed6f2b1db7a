"""A Completion as Anthropic's message, whole or as events."""

import json
import math
import re
import uuid
from collections.abc import Iterator
from dataclasses import asdict

from specray.api.completion import Completion, Usage
from specray.api.dialects.anthropic.requests import MessagesBody
from specray.api.dialects.anthropic.signature import write_signature
from specray.api.dialects.blocks import Block, BlockEvent, BlockSplitter
from specray.api.dialects.http import Json, event
from specray.api.dialects.http_errors import anthropic_error
from specray.errors import SpecrayError

# For each kind of block, the type of its deltas and the field that holds their text.
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}
_SURROGATE = re.compile("[\ud800-\udfff]")


class MessageReply:
    def __init__(self, model: str, body: MessagesBody) -> None:
        self._body = body
        self._head = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": model,
        }
        self._splitter = BlockSplitter()
        self._has_begun = False

    def whole(self, completions: list[Completion]) -> Json:
        (completion,) = completions
        blocks = self._splitter.split(completion)
        content = [self._whole_block(block) for block in blocks if not _is_half_a_call(block)]
        return {**self._head, "content": content, **self._ending(completion), **_totals(completion)}

    def events(self, piece: Completion) -> Iterator[str]:
        if not self._has_begun:
            self._has_begun = True
            usage = _prompt_usage(piece.usage) | {"output_tokens": 0}
            empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
            yield _event("message_start", message={**self._head, **empty, "usage": usage})
        for each in self._splitter.feed(piece):
            yield from self._block_events(each)
        if piece.finish_reason:
            yield _event("message_delta", delta=self._ending(piece), **_totals(piece))
            yield _event("message_stop")

    def error_events(self, error: SpecrayError) -> Iterator[str]:
        yield event(anthropic_error(error.brief, error.http_status), "error")

    def _whole_block(self, block: Block) -> Json:
        if block.kind == "text":
            return _empty_block(block) | {"text": block.text}
        if block.kind == "call":
            return _empty_block(block) | {"input": _load_arguments(block.text)}
        thinking = "" if self._body.hides_thinking else block.text
        return _empty_block(block) | {"thinking": thinking, "signature": self._signature(block)}

    def _block_events(self, change: BlockEvent) -> Iterator[str]:
        block, is_thinking = change.block, change.block.kind == "reasoning"
        if change.kind == "open":
            yield _event(
                "content_block_start", index=block.index, content_block=_empty_block(block)
            )
        elif change.kind == "close":
            if is_thinking:
                yield _delta_event(block, "signature_delta", "signature", self._signature(block))
            yield _event("content_block_stop", index=block.index)
        elif not (is_thinking and self._body.hides_thinking):
            yield _delta_event(block, *_DELTAS[block.kind], change.text)

    def _signature(self, block: Block) -> str:
        return write_signature(block.text if self._body.hides_thinking else "")

    def _ending(self, last: Completion) -> Json:
        reason = self._stop_reason(last)
        stop_sequence = last.stop_string if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": stop_sequence}

    def _stop_reason(self, last: Completion) -> str:
        if last.finish_reason == "length":
            is_at_limit = last.usage.completion_tokens >= self._body.max_tokens
            return "max_tokens" if is_at_limit else "model_context_window_exceeded"
        if last.finish_reason != "tool_calls":
            return "stop_sequence" if last.stop_string else "end_turn"
        # A stream cannot take back a call that the model went on to break. The SDKs complete its
        # JSON, and on `tool_use` they would run it with the others.
        sent_half_a_call = self._body.stream and any(map(_is_half_a_call, self._splitter.blocks))
        return "schema_enforcement_failed" if sent_half_a_call else "tool_use"


def _event(name: str, **fields: object) -> str:
    return event({"type": name, **fields}, name)


def _delta_event(block: Block, kind: str, field: str, text: str) -> str:
    return _event("content_block_delta", index=block.index, delta={"type": kind, field: text})


def _empty_block(block: Block) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": {}}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": "", "signature": ""}
    return {"type": "text", "text": ""}


def _is_half_a_call(block: Block) -> bool:
    return block.kind == "call" and not block.is_complete


def _load_arguments(arguments: str) -> object:
    """JSON text can spell what a reply cannot hold: a lone surrogate, or a number like 1e999.

    The first becomes U+FFFD, and the second a string.
    """
    text = json.dumps(json.loads(arguments, parse_float=_read_float), ensure_ascii=False)
    return json.loads(_SURROGATE.sub("\ufffd", text))


def _read_float(text: str) -> float | str:
    return number if math.isfinite(number := float(text)) else text


def _prompt_usage(usage: Usage) -> Json:
    """Anthropic's three counts add up to the prompt."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
    }


def _totals(last: Completion) -> Json:
    usage = _prompt_usage(last.usage) | {
        "output_tokens": last.usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": last.usage.reasoning_tokens},
    }
    return {"usage": usage, "speculation": asdict(last.speculation)}
