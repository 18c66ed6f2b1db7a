"""Writes values in Gemma 4's syntax, and compiles a schema into rules for it.

It is like JSON with no spaces, but keys are bare, and strings stand raw between two quote tokens.
"""

import re
from collections import deque
from collections.abc import Mapping
from typing import Any

from specray.api.lark import ANY_TEXT, Lark, literal, one_of
from specray.api.tool_formats.shared.member_rules import members_rule, object_variants
from specray.api.tool_formats.shared.shapes import Shape, Variant
from specray.api.tool_formats.shared.string_rules import lacking, strings_of

QUOTE = '<|"|>'
AFTER_VALUE = ",", "}", "]"
_BOUNDS = "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"
_BARE_KEY = re.compile(r'[^\s:<"}][^:<]*(:[^,{}\[\]<"]*)?(?<!\s)')  # what is read back unchanged
_MAX_SHAPES = 4096  # the values of any further ones are free


def write_value(value: object) -> str:
    """As the template does, which sorts keys whatever their case, and has Python's None."""
    if isinstance(value, str):
        return QUOTE + value + QUOTE
    if isinstance(value, Mapping):
        keys = sorted(value, key=str.lower)
        return "{" + ",".join(f"{key}:{write_value(value[key])}" for key in keys) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(write_value, value)) + "]"
    return str(value).lower() if isinstance(value, bool) else str(value)


class GemmaRules:
    def __init__(self, lark: Lark) -> None:
        self._lark = lark
        self._names: dict[frozenset[int], str] = {}  # of the rules, by the schemas of their shapes
        self._undefined: deque[tuple[str, Shape]] = deque()
        self._strings: dict[str, str] = {}

    def arguments(self, schema: dict[str, Any]) -> str:
        objects = list(map(self._object, object_variants(schema)))
        while self._undefined:
            name, shape = self._undefined.popleft()
            self._lark.define(name, self._alternatives(shape))
        return one_of(objects) if objects else self._lark.json(schema)

    def _value(self, shape: Shape) -> str:
        """The rule gets its body later, so that a schema may refer to itself."""
        if len(self._names) > _MAX_SHAPES:
            shape = Shape(shape.root, [])
        key = frozenset(map(id, shape.schemas))
        if key not in self._names:
            self._names[key] = self._lark.declare()
            self._undefined.append((self._names[key], shape))
        return self._names[key]

    def _alternatives(self, shape: Shape) -> str:
        strings = [strings_of(each) for each in shape.variants if "string" in each.types]
        rules = [self._string(one_of(strings))] if strings else []
        for variant in shape.variants:
            if variant.constants is None:
                rules += self._all_but_strings(variant)
            else:
                others = (each for each in variant.constants if not isinstance(each, str | None))
                rules += [self._lark.markup(write_value(each)) for each in others]
            if "null" in variant.types:
                rules += ['"None"', '"null"']
        return " | ".join(rules) or self._lark.json(shape.document())  # which llguidance refuses

    def _all_but_strings(self, variant: Variant) -> list[str]:
        rules = ['"true"', '"false"'] if "boolean" in variant.types else []
        if "integer" in variant.types:
            bounds = [{keyword: each} for keyword in _BOUNDS for each in variant.get(keyword)]
            number = {"type": "number" if "number" in variant.types else "integer"}
            rules.append(self._lark.json({"allOf": [number, *bounds]}))
        if "array" in variant.types:
            rules.append(self._array(variant))
        if "object" in variant.types:
            rules.append(self._object(variant))
        return rules

    def _string(self, texts: str) -> str:
        if texts not in self._strings:
            lark = self._lark
            text = lark.terminal(f"{texts} & {ANY_TEXT} & {lacking(QUOTE, AFTER_VALUE)}")
            quoted = f"{lark.markup(QUOTE)} {lark.text_through(QUOTE, text)}"
            self._strings[texts] = lark.rule(quoted)
        return self._strings[texts]

    def _array(self, variant: Variant) -> str:
        prefixes = variant.get("prefixItems", list) + variant.get("items", list)
        # The last of these shapes is that of all further items too.
        shapes = [variant.item(i) for i in range(max([1, *map(len, prefixes)]) + 1)]
        closed = [i for i, shape in enumerate(shapes) if not shape.variants]
        least = max(variant.get("minItems", int), default=0)
        most = min(variant.get("maxItems", int) + closed, default=None)
        num_single, rest = len(shapes) - 1, ""
        if most is None or most > num_single:
            counts = f"{max(0, least - num_single)},{'' if most is None else most - num_single}"
            rest = f'("," {self._value(shapes[-1])}){{{counts}}}'
        for index in reversed(range(num_single)[:most]):
            items = f"{literal(',') if index else ''} {self._value(shapes[index])} {rest}"
            rest = self._lark.rule(items if index < least else f"({items})?")
        return f'"[" {rest} "]"'

    def _object(self, variant: Variant) -> str:
        members = members_rule(self._lark, variant, self._named, self._member, comma='","')
        return f'"{{" {members} "}}"'

    def _named(self, key: str, shape: Shape) -> str:
        is_bare = _BARE_KEY.fullmatch(key)
        return self._member(literal(key) if is_bare else self._lark.markup(write_value(key)), shape)

    def _member(self, key: str, shape: Shape) -> str:
        return f'{key} ":" {self._value(shape)}'
