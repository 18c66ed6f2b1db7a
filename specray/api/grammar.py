"""Writes what an answer may hold as a grammar for llguidance, which rank 0 then compiles."""

import functools
from collections.abc import Mapping

from llguidance import LLMatcher

from specray.api.chat_format import ChatFormat
from specray.api.lark import Lark, one_of
from specray.api.limits import MAX_GRAMMAR_BYTES, MAX_SCHEMAS_S, check_format_size
from specray.api.options import Options, Tool
from specray.api.schemas.deadline import Deadline


def write_grammar(options: Options, chat_format: ChatFormat, tokens: Mapping[str, int]) -> str:
    """Empty if the output is free. `tokens` are those that llguidance does not take as text."""
    tokens = {name: tokens[name] for name in sorted(chat_format.markers) if name in tokens}
    deadline = Deadline(MAX_SCHEMAS_S)
    while options.has_format or _has_strict_tools(chat_format):
        grammar = _write(options, chat_format, Lark(tokens))
        if options.forces_call or not _has_strict_tools(chat_format) or _compiles(grammar):
            check_format_size(len(grammar))
            return grammar
        chat_format = _loosen(chat_format, deadline)
    return ""


def _has_strict_tools(chat_format: ChatFormat) -> bool:
    return any(tool.schema for tool in chat_format.tools.values())


def _loosen(chat_format: ChatFormat, deadline: Deadline) -> ChatFormat:
    """Frees the tools whose schemas are at fault, or else all, since the model may never call them.

    Their calls are still checked when complete.
    """
    tools, faulty = chat_format.tools, list[str]()
    for name, tool in tools.items():
        if deadline.has_passed:
            faulty.clear()
            break
        lark = Lark({})
        if tool.schema and not _compiles(lark.finish(lark.json(tool.schema.enforced))):
            faulty.append(name)
    freed = {name: tools[name]._replace(schema=None) for name in faulty or tools}
    return chat_format._replace(tools={**tools, **freed})


def _compiles(grammar: str) -> bool:
    return len(grammar) <= MAX_GRAMMAR_BYTES and not _find_fault(grammar)


_find_fault = functools.lru_cache(64)(LLMatcher.validate_grammar)  # agents repeat their tools


def _write(options: Options, chat_format: ChatFormat, lark: Lark) -> str:
    calls, tools = chat_format.calls, list(chat_format.tools.values())
    answers = []
    if calls and (options.forces_call or options.has_format):
        several = options.parallel_tool_calls and not isinstance(options.tool_choice, Tool)
        answers.append(f"{lark.markup(calls.opening)} {calls.calls_rule(lark, tools, several)}")
    elif calls:
        answers.append(calls.free_rule(lark, tools))
    if options.has_format and not options.forces_call:
        answers.append(_content(options, chat_format, lark))
    return lark.finish(f"{_reasoning(chat_format, lark)} {one_of(answers)}")


def _reasoning(chat_format: ChatFormat, lark: Lark) -> str:
    reasoning, start = chat_format.reasoning, chat_format.start
    if not reasoning or start == "content" or (start == "reply" and not chat_format.may_reason):
        return ""
    rest = rf"{lark.text_through(reasoning.closing)} /\n{{1,2}}/?"  # as templates write it
    return rest if start == "reasoning" else f"({lark.leading(reasoning.opening)} {rest})?"


def _content(options: Options, chat_format: ChatFormat, lark: Lark) -> str:
    reasoning, shape = chat_format.reasoning, options.structured_outputs
    has_opening = reasoning and chat_format.start != "content"
    opening = lark.markup(reasoning.answer_opening) if reasoning and has_opening else ""
    if chat_format.schema:
        return f"{opening} {lark.json(chat_format.schema.enforced)}"
    assert shape
    check_format_size(len(shape.regex or "") + sum(map(len, shape.choice or ())))
    if shape.regex is not None:
        return f"{opening} {lark.regex(shape.regex)}"
    return f"{opening} {lark.choice(shape.choice or [])}"
