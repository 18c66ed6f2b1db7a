"""Mistral: `[TOOL_CALLS]name[ARGS]{...}`. Older models write `[TOOL_CALLS]` and a JSON list."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from specray.api.lark import Lark
from specray.api.parsing.parts import CallableTool, Parts
from specray.api.parsing.reader import Reader, Reading
from specray.api.tool_formats.base import NAME, ToolFormat
from specray.api.tool_formats.shared.json_calls import read_json_arguments, read_json_calls

_ID = "[a-zA-Z0-9]{9}"


class Mistral(ToolFormat):
    name = "mistral"
    template_marker = opening = separator = "[TOOL_CALLS]"
    markers = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")

    def __init__(self, template: str = "") -> None:
        super().__init__(template)
        self._writes_list = self.opening in template and "[ARGS]" not in template
        self._writes_id = "[CALL_ID]" in template
        if self._writes_list:
            self.tail, self.separator, self.closing = "}", ", ", "]"

    def read_calls(self, reader: Reader, parts: Parts) -> Reading[None]:
        yield from reader.expect(self.opening)
        yield from reader.skip_space()
        if not (name := (yield from reader.span(NAME))):
            yield from read_json_calls(reader, parts)
            return
        if (yield from reader.accept("[CALL_ID]")):
            yield from reader.span(NAME)
        yield from reader.accept("[ARGS]")
        yield from read_json_arguments(reader, parts, name)

    def head(self, name: str) -> str:
        return f'{{"name": "{name}", "arguments": ' if self._writes_list else f"{name}[ARGS]"

    def write_calls(self, calls: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
        opening = self.opening + "[" * self._writes_list
        return opening + super().write_calls(calls).removeprefix(self.opening)

    def rename_call(self, call_id: str, name: str, number: int) -> str:
        return call_id if re.fullmatch(_ID, call_id) else f"call{number:05d}"

    def head_rule(self, lark: Lark, name: str) -> str:
        if self._writes_id:
            return f"{lark.markup(name + '[CALL_ID]')} /{_ID}/ {lark.markup('[ARGS]')}"
        return super().head_rule(lark, name)

    def calls_rule(self, lark: Lark, tools: Sequence[CallableTool], several: bool) -> str:
        calls = super().calls_rule(lark, tools, several)
        if not self._writes_list:
            return calls
        return f'" "? "[" {calls}'
