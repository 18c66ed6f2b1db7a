"""Rewrites a conversation's earlier calls and their results, where a template needs that."""

import json
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from specray.api.templating.jinja import Message
from specray.api.templating.traits import Traits
from specray.api.tool_formats.base import ToolFormat

# A model that never learnt tools repeats its call unless it is told to go on. It also imitates any
# tags around a result, such as Hermes' <tool_response>, so results stand in plain words.
_AFTER_RESULTS = (
    "The call is done. Use its result to answer me in plain text, unless another function is "
    "needed."
)


@dataclass
class _Call:
    id: str
    name: str
    arguments: dict[str, Any]
    position: int  # among the conversation's calls
    is_answered: bool = False


@dataclass
class _Turn:
    """A message, without its calls, and the results that answer those."""

    message: Message
    calls: list[_Call] = field(default_factory=list)
    results: list[tuple[_Call, Message]] = field(default_factory=list)


def fit_calls(
    messages: Sequence[Message], traits: Traits, tool_format: ToolFormat
) -> list[Message]:
    turns = _pair_results(messages, tool_format)
    roles = [turn.message["role"] for turn in turns]
    last_user = max((index for index, role in enumerate(roles) if role == "user"), default=-1)
    fitted = []
    for index, turn in enumerate(turns):
        if not (traits.takes_calls and traits.reads_result_ids):
            turn.results.sort(key=lambda pair: pair[0].position)
        if not turn.calls:
            is_refused = roles[index] == "tool" and not traits.takes_result_without_call
            fitted.append(_quote_results([turn.message]) if is_refused else turn.message)
        elif traits.takes_calls:
            fitted += _fit_turn(turn, traits, is_current=index > last_user)
        else:
            fitted += _write_into_content(turn, tool_format)
    return fitted if traits.takes_results else list(_turn_results_into_users(fitted))


def _pair_results(messages: Sequence[Message], tool_format: ToolFormat) -> list[_Turn]:
    """A result answers the latest call with its id, or failing that, the next one just before it.

    Ids need not be unique: some servers number each reply's calls from 0, and some give none.
    """
    turns: list[_Turn] = []
    by_id: dict[str, tuple[_Turn, deque[_Call]]] = {}
    latest: tuple[_Turn, deque[_Call]] | None = None
    num_calls = 0
    for message in messages:
        if message["role"] == "tool" and (found := by_id.get(_id_of(message), latest)):
            turn, waiting = found
            while len(waiting) > 1 and waiting[0].is_answered:
                waiting.popleft()
            call = waiting[0]
            call.is_answered = True
            turn.results.append((call, message | {"tool_call_id": call.id}))
            continue
        turn = _Turn({key: value for key, value in message.items() if key != "tool_calls"})
        turns.append(turn)
        own_ids: dict[str, tuple[_Turn, deque[_Call]]] = {}
        for each in message.get("tool_calls", ()):
            name, arguments = each["function"]["name"], each["function"]["arguments"]
            call_id = tool_format.rename_call(each["id"] or f"call_{num_calls}", name, num_calls)
            turn.calls.append(_Call(call_id, name, arguments, num_calls))
            own_ids.setdefault(each["id"], (turn, deque()))[1].append(turn.calls[-1])
            num_calls += 1
        by_id |= own_ids
        latest = (turn, deque(turn.calls)) if turn.calls else None
    return turns


def _id_of(result: Message) -> Any:
    return result.get("tool_call_id") or None


def _fit_turn(turn: _Turn, traits: Traits, is_current: bool) -> Iterator[Message]:
    """`is_current` says that no user has spoken since, so templates still show its reasoning."""
    message, silent = turn.message, {"role": "assistant", "content": ""}
    text, reasoning = message["content"], message.get("reasoning_content")
    is_clash = reasoning and not traits.takes_text_and_reasoning_with_calls
    # Gemma 4's template ends the model's turn after such text, and then opens no other.
    if text and (is_clash or (traits.writes_text_after_results and is_current)):
        both = "\n\n".join(filter(None, (reasoning, text)))
        message = message | {"content": "", "reasoning_content": both}
    elif text and not traits.takes_text_with_calls:
        yield message
        message = silent

    if traits.takes_parallel_calls:
        yield message | {"tool_calls": [_dump_call(call, traits) for call in turn.calls]}
        yield from (result for _, result in turn.results)
        return
    results: dict[int, list[Message]] = {call.position: [] for call in turn.calls}
    for call, result in turn.results:
        results[call.position].append(result)
    for call in turn.calls:
        yield message | {"tool_calls": [_dump_call(call, traits)]}
        yield from results[call.position]
        message = silent


def _dump_call(call: _Call, traits: Traits) -> dict[str, Any]:
    as_text = traits.wants_arguments_as_text
    arguments = json.dumps(call.arguments, ensure_ascii=False) if as_text else call.arguments
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _write_into_content(turn: _Turn, tool_format: ToolFormat) -> Iterator[Message]:
    """As the model wrote them, so that the next prompt finds its reply in the prefix cache."""
    text = turn.message["content"]
    gap = "\n" if text and not text[-1].isspace() else ""
    calls = tool_format.write_calls([(call.name, call.arguments) for call in turn.calls])
    yield turn.message | {"content": text + gap + calls}
    yield from (result for _, result in turn.results)


def _turn_results_into_users(messages: Sequence[Message]) -> Iterator[Message]:
    for role, run in groupby(messages, lambda message: message["role"]):
        if role == "tool":
            yield _quote_results(list(run))
        else:
            yield from run


def _quote_results(results: Sequence[Message]) -> Message:
    quoted = [f"The function returned:\n{each['content']}" for each in results]
    return {"role": "user", "content": "\n\n".join([*quoted, _AFTER_RESULTS])}
