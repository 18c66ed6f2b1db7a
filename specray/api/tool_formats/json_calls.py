"""Calls written as JSON objects with a name and arguments, which several formats share."""

import json
import re

from specray.api.tool_formats.base import ParsedCall

_DECODER = json.JSONDecoder()
_BETWEEN_CALLS = re.compile(r"[\s;]*")


def parse_json_calls(text: str, tool_names: frozenset[str]) -> list[ParsedCall]:
    calls, at = [], len(text) - len(text.lstrip())
    while at < len(text):
        try:
            call, at = _DECODER.raw_decode(text, at)
            arguments = call.get("arguments", call.get("parameters", {}))
            if call["name"] not in tool_names or not isinstance(arguments, dict):
                return []
            # An escaped lone surrogate is valid JSON, but could not be sent unescaped.
            encoded = json.dumps(arguments, ensure_ascii=False).encode(errors="backslashreplace")
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return []
        calls.append(ParsedCall(call["name"], encoded.decode()))
        at += len(next(_BETWEEN_CALLS.finditer(text, at))[0])
    return calls
