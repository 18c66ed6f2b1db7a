"""Rewrites a conversation's roles and their order, where a template needs that."""

from collections.abc import Iterator, Sequence
from itertools import groupby, takewhile

from specray.api.templating.jinja import Message
from specray.api.templating.traits import Traits

# The assistant's turn between a result and a user. Templates that demand one refuse an empty one.
_ACKNOWLEDGEMENT = "Noted."


def fit_turns(messages: Sequence[Message], traits: Traits) -> list[Message]:
    system = list(takewhile(lambda message: message["role"] == "system", messages))
    rest = list(messages[len(system) :])
    if not traits.takes_late_system:
        # It stays in its place: at the start, it would make the cached conversation useless.
        rest = [each | {"role": "user"} if each["role"] == "system" else each for each in rest]
    if not traits.takes_empty_assistant:
        rest = [each for each in rest if not _is_empty_assistant(each)]
    if system and not traits.takes_system:
        num_joined = int(bool(rest) and rest[0]["role"] == "user")
        system, rest[:num_joined] = [], [_merge(system + rest[:num_joined]) | {"role": "user"}]
    if system and not traits.takes_second_system:
        system = [_merge(system)]
    if not (system or rest) or _needs_opening_user(rest, traits):
        rest.insert(0, {"role": "user", "content": ""})
    rest = list(_merge_repeats(rest, traits))
    if not traits.takes_user_after_result:
        rest = list(_acknowledge_results(rest))
    if traits.wants_reasoning_as_part:
        rest = list(map(_move_reasoning_into_content, rest))
    return system + rest


def _is_empty_assistant(message: Message) -> bool:
    return message["role"] == "assistant" and not (message["content"] or "tool_calls" in message)


def _needs_opening_user(messages: Sequence[Message], traits: Traits) -> bool:
    if not (traits.takes_no_user or any(each["role"] == "user" for each in messages)):
        return True
    if not messages or messages[0]["role"] == "user":
        return False
    loses_call = "tool_calls" in messages[0] and not traits.takes_call_first
    return loses_call or not traits.takes_assistant_first


def _merge_repeats(messages: Sequence[Message], traits: Traits) -> Iterator[Message]:
    may_repeat = {"user": traits.takes_repeated_user, "assistant": traits.takes_repeated_assistant}
    for role, run in groupby(messages, lambda message: message["role"]):
        if may_repeat.get(role, True):
            yield from run
        else:
            yield _merge(list(run))


def _merge(messages: Sequence[Message]) -> Message:
    merged = dict(messages[0])
    for key in ("content", "reasoning_content"):
        if texts := [each[key] for each in messages if each.get(key)]:
            merged[key] = "\n\n".join(texts)
    if calls := [call for each in messages for call in each.get("tool_calls", ())]:
        merged["tool_calls"] = calls
    return merged


def _acknowledge_results(messages: Sequence[Message]) -> Iterator[Message]:
    is_calling = False
    for message in messages:
        if is_calling and message["role"] == "user":
            yield {"role": "assistant", "content": _ACKNOWLEDGEMENT}
        yield message
        is_calling = message["role"] == "tool" or "tool_calls" in message


def _move_reasoning_into_content(message: Message) -> Message:
    if message["role"] != "assistant" or not message.get("reasoning_content"):
        return message
    thinking = {"type": "thinking", "thinking": message["reasoning_content"]}
    return message | {"content": [thinking, {"type": "text", "text": message["content"]}]}
