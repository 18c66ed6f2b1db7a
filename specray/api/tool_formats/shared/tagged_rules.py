"""Compiles a tool's schema into rules for arguments that stand in tags."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from specray.api.lark import ANY_TEXT, Lark, literal, one_of
from specray.api.tool_formats.shared.member_rules import members_rule, object_variants
from specray.api.tool_formats.shared.shapes import Shape
from specray.api.tool_formats.shared.string_rules import lacking, strings_of


class Tags(NamedTuple):
    key_start: str
    key_end: str
    value_start: str
    value_end: str
    call_ends: tuple[str, ...]  # each of them ends the arguments
    padding: str = ""  # on both sides of a value, and no part of it
    spacing: str = ""  # between tags

    @property
    def before_value(self) -> str:
        """All that stands between a key and its value."""
        start = self.value_start and self.spacing + self.value_start
        return self.key_end + start + self.padding

    @property
    def after_value(self) -> str:
        return self.padding + self.value_end + self.spacing

    def wrap(self, key: str, value: str) -> str:
        return self.key_start + key + self.before_value + value + self.after_value


class TaggedRules:
    def __init__(self, lark: Lark, tags: Tags, words: Mapping[str, bool | None]) -> None:
        self._lark = lark
        self._tags = tags
        self._words = words
        self._text_rules: dict[str, str] = {}

    def arguments(self, schema: dict[str, Any]) -> str:
        variants = object_variants(schema)
        rules = [members_rule(self._lark, each, self._named, self._member) for each in variants]
        return one_of(rules) if rules else self._lark.json(schema)

    def _named(self, key: str, shape: Shape) -> str:
        return self._member(literal(key), shape)

    def _member(self, key: str, shape: Shape) -> str:
        """The key is a lexeme of its own, so that the lexer need not choose between keys early."""
        start, between = map(self._lark.markup, (self._tags.key_start, self._tags.before_value))
        return f"{start} {key} {between} {self._value(shape)}"

    def _value(self, shape: Shape) -> str:
        """With its closing tag."""
        texts = [strings_of(each) for each in shape.variants if "string" in each.types]
        if ANY_TEXT in texts:  # what fits no other type is read as a string
            return self._text(ANY_TEXT)
        types = {name for each in shape.variants for name in each.types}
        if texts and types & {"array", "object"}:
            # The lexer would go on with the string, and never come back to JSON's bracket.
            texts = [rf"({one_of(texts)} & ~/[\[{{](?s:.*)/)"]
        for word, value in self._words.items():
            if any(each.allows(value) for each in shape.variants):
                texts.append(literal(word))
        rules = [self._text(one_of(texts))] if texts else []
        if (json_types := sorted(types - {"string", "boolean", "null"})) or not rules:
            document = shape.document() | ({"type": json_types} if json_types else {})
            if "x-guidance" in shape.root:
                document["x-guidance"] = shape.root["x-guidance"]
            rules.append(f"{self._lark.json(document)} {self._lark.markup(self._tags.after_value)}")
        return one_of(rules)

    def _text(self, texts: str) -> str:
        if texts not in self._text_rules:
            lark, tags = self._lark, self._tags
            unbroken = lacking(tags.value_end, (tags.key_start, *tags.call_ends))
            padded = lark.terminal(f"({texts} & {unbroken}) {literal(tags.padding)}")
            closed = lark.text_through(tags.value_end + tags.spacing, padded)
            self._text_rules[texts] = lark.rule(closed)
        return self._text_rules[texts]
