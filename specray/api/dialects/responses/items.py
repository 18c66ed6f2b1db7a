"""A request's input items, as chat messages."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, FailFast, Field, TypeAdapter

from specray.api.body import Body
from specray.api.dialects.http import Json
from specray.api.dialects.responses.kinds import by_type
from specray.api.dialects.responses.tools import qualify
from specray.errors import InvalidRequestError


class _Returned(Body):
    """Clients send items back with ids, states and notes of their own, which no prompt shows."""

    model_config = ConfigDict(extra="ignore")


class _TextPart(_Returned):
    text: str


class _RefusalPart(_Returned):
    text: str = Field(alias="refusal")


_TEXT_TYPES = "input_text", "output_text", "text", "reasoning_text", "summary_text"
_Part = Annotated[Any, by_type(dict.fromkeys(_TEXT_TYPES, _TextPart) | {"refusal": _RefusalPart})]
_PARTS: TypeAdapter[list[_TextPart | _RefusalPart]] = TypeAdapter(
    Annotated[list[_Part], FailFast()]
)


def _join_parts(content: object) -> object:
    if not isinstance(content, list):
        return content
    return "\n".join(part.text for part in _PARTS.validate_python(content))


_Text = Annotated[str, BeforeValidator(_join_parts)]


class _Message(_Returned):
    role: Literal["system", "developer", "user", "assistant"]
    content: _Text


class _Reasoning(_Returned):
    content: _Text = ""
    summary: _Text = ""  # some clients keep only this


class _Call(_Returned):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str | dict[str, Any] = ""

    def to_chat(self) -> Json:
        function = {"name": qualify(self.namespace, self.name), "arguments": self.arguments}
        return {"id": self.call_id, "type": "function", "function": function}


class _CallOutput(_Returned):
    call_id: str | None = None
    output: _Text


def _refuse_reference(item: object) -> object:
    """A reference may leave out its type, and is then only an id."""
    if isinstance(item, dict) and (item.get("type") == "item_reference" or item.keys() == {"id"}):
        raise InvalidRequestError(
            "item_reference is not supported, since specray stores nothing; send the item itself"
        )
    return item


_KINDS: dict[str, type[Body]] = {
    "message": _Message,
    "reasoning": _Reasoning,
    "function_call": _Call,
    "function_call_output": _CallOutput,
}
Item = Annotated[
    _Message | _Reasoning | _Call | _CallOutput,
    by_type(_KINDS, default="message"),
    BeforeValidator(_refuse_reference),
]


def to_messages(instructions: str | None, items: Sequence[Item]) -> list[Json]:
    system = [{"role": "system", "content": instructions}] if instructions else []
    return [*system, *_convert(items)]


def _convert(items: Iterable[Item]) -> Iterator[Json]:
    for is_assistants, run in groupby(items, _is_assistants):
        if is_assistants:
            yield from _merge_turn(list(run))
            continue
        for item in run:
            if isinstance(item, _Message):
                yield {"role": item.role, "content": item.content}
            elif isinstance(item, _CallOutput):
                yield {"role": "tool", "tool_call_id": item.call_id, "content": item.output}


def _is_assistants(item: Item) -> bool:
    if isinstance(item, _Message):
        return item.role == "assistant"
    return not isinstance(item, _CallOutput)


def _merge_turn(items: Sequence[Item]) -> Iterator[Json]:
    """One reply comes back as several items, while a template renders it from one message."""
    texts = [item.content for item in items if isinstance(item, _Message)]
    thoughts = [item.content or item.summary for item in items if isinstance(item, _Reasoning)]
    calls = [item.to_chat() for item in items if isinstance(item, _Call)]
    if texts or calls or any(thoughts):  # reasoning that another provider encrypted has no text
        yield {
            "role": "assistant",
            "content": "\n".join(filter(None, texts)),
            "reasoning": "\n".join(filter(None, thoughts)) or None,
            "tool_calls": calls,
        }
