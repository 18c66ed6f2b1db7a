"""GLM: `<tool_call>NAME`, and `<arg_key>` and `<arg_value>` for each argument.

GLM-4.5 has line breaks between the tags, and GLM-4.7 has none.
"""

import re

from specray.api.parsing.reader import Reader, Reading
from specray.api.tool_formats.base import NAME
from specray.api.tool_formats.shared.tagged import TaggedFormat
from specray.api.tool_formats.shared.tagged_rules import Tags

_TAGS = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"


class Glm(TaggedFormat):
    name = "glm"
    aliases = ("glm45", "glm47")
    template_marker = "<arg_key>"
    markers = ("<tool_call>", "</tool_call>", *_TAGS)
    tail = "</tool_call>"
    key_characters = re.compile(r"[^<]*")

    def __init__(self, template: str = "") -> None:
        super().__init__(template)
        spacing = "" if "</arg_key><arg_value>" in template else "\n"
        self.tags = Tags(*_TAGS, call_ends=(self.tail,), spacing=spacing)
        self.separator = spacing + self.opening

    def read_name(self, reader: Reader) -> Reading[str]:
        return reader.span(NAME)

    def head(self, name: str) -> str:
        return name + self.tags.spacing
