"""What a format of tool calls says: how calls are read, written, and forced by a grammar."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from specray.api.lark import ANY_TEXT, Lark, one_of
from specray.api.parsing.parts import CallableTool, Parts
from specray.api.parsing.reader import Reader, Reading

NAME = re.compile(r"[\w.:-]*")  # of a tool


class ToolFormat(ABC):
    """Calls are written as `opening call (separator call)* closing`.

    Each call is `head(name) arguments tail`. Reading is more lenient than that.
    """

    name: str
    aliases: tuple[str, ...] = ()  # vLLM's names for it
    template_marker: str  # a chat template that contains this text uses the format
    markers: tuple[str, ...] = ()  # what may be a special token, and must reach the parser

    opening: str
    tail = ""
    separator: str
    closing = ""

    other_openings: tuple[str, ...] = ()  # with which `read_calls` can start too
    trailers: tuple[str, ...] = ()  # markup that is skipped after `read_calls`
    escapes_strings = True  # as JSON does
    follows_text = True  # if not, calls are recognised only at the start of the answer

    def __init__(self, template: str = "") -> None:
        """A format with variants takes the one in the template's source."""
        self.openings = tuple(filter(None, (self.opening, *self.other_openings)))

    @abstractmethod
    def read_calls(self, reader: Reader, parts: Parts) -> Reading[None]:
        """Reads one call or more, from the unread opening on. Raises if they are invalid."""

    @abstractmethod
    def head(self, name: str) -> str: ...

    def write_arguments(self, arguments: Mapping[str, Any]) -> str:
        return json.dumps(arguments, ensure_ascii=False)

    def write_calls(self, calls: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
        """For a template that cannot write calls itself."""
        each = (self.head(name) + self.write_arguments(given) + self.tail for name, given in calls)
        return self.opening + self.separator.join(each) + self.closing

    def rename_call(self, call_id: str, name: str, number: int) -> str:
        """The id that the template gets for the conversation's call of that number."""
        return call_id

    def head_rule(self, lark: Lark, name: str) -> str:
        return lark.markup(self.head(name))

    def arguments_rule(self, lark: Lark, schema: dict[str, Any]) -> str:
        """It may allow more than the schema does, since a complete call is checked."""
        return lark.json(schema)

    def calls_rule(self, lark: Lark, tools: Sequence[CallableTool], several: bool) -> str:
        """For all that follows the opening."""
        calls = [f"{self.head_rule(lark, t.name)} {self._arguments_of(lark, t)}" for t in tools]
        call = lark.rule(f"{one_of(calls)} {lark.markup(self.tail)}")
        more = f"({lark.markup(self.separator)} {call})*" if several else ""
        return f"{call} {more} {lark.markup(self.closing)}"

    def free_rule(self, lark: Lark, tools: Sequence[CallableTool]) -> str:
        """For any answer at all, except that a call which opens is then valid."""
        calls = self.calls_rule(lark, tools, several=True)
        return f"({lark.text_through(self.opening)} {calls})* {ANY_TEXT}"

    def _arguments_of(self, lark: Lark, tool: CallableTool) -> str:
        schema = tool.schema.enforced if tool.schema else {"type": "object"}
        return self.arguments_rule(lark, schema)
