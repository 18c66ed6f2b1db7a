"""What the chat parser needs to know of a format."""

from collections.abc import Callable
from typing import NamedTuple


class ParsedCall(NamedTuple):
    name: str
    arguments: str  # JSON


class ToolFormat(NamedTuple):
    name: str
    template_marker: str  # a chat template that contains this text uses the format
    # The tags around a call. Without any, calls are recognised only as the whole answer.
    tags: tuple[str, str] | None
    # Takes a text and the tools' names. Returns no calls unless the text is valid calls only.
    parse: Callable[[str, frozenset[str]], list[ParsedCall]]
