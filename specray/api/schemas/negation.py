"""States `not` with other keywords. The result allows all that fails a schema, and maybe more."""

import itertools
import math
from typing import Any

from specray.api.schemas.deadline import Deadline
from specray.api.schemas.document import TYPES, Document, Node, as_list
from specray.api.schemas.regex_syntax import escape

# For each keyword: the type that it applies to, its opposite, and what to add to its value.
_OPPOSITES = {
    "minimum": ("number", "exclusiveMaximum", 0),
    "maximum": ("number", "exclusiveMinimum", 0),
    "exclusiveMinimum": ("number", "maximum", 0),
    "exclusiveMaximum": ("number", "minimum", 0),
    "minLength": ("string", "maxLength", -1),
    "maxLength": ("string", "minLength", 1),
    "minItems": ("array", "maxItems", -1),
    "maxItems": ("array", "minItems", 1),
}
_MAX_DEPTH = 8


def negate(node: Node, document: Document, deadline: Deadline) -> Node:
    def negate_node(node: Node, depth: int) -> Node:
        deadline.check()
        if isinstance(node, bool):
            return not node
        if depth > _MAX_DEPTH:
            return True
        ways = [way for key in node for way in list_ways_to_fail(key, node[key], depth + 1)]
        return True if True in ways else {"anyOf": ways} if ways else False

    def list_ways_to_fail(keyword: str, value: Any, depth: int) -> list[Node]:
        match keyword:
            case "$ref":
                return [negate_node(document.definitions[value], depth)]
            case "allOf":
                return [negate_node(each, depth) for each in value]
            case "anyOf":
                return [{"allOf": [negate_node(each, depth) for each in value]}]
            case "properties":
                negated = {name: negate_node(each, depth) for name, each in value.items()}
                return [
                    {"type": "object", "properties": {name: each}, "required": [name]}
                    for name, each in negated.items()
                ]
        return _list_ways_to_fail_leaf(keyword, value)

    return negate_node(node, 0)


def _list_ways_to_fail_leaf(keyword: str, value: Any) -> list[Node]:
    match keyword:
        case "not":
            return [value]
        case "type":
            return [{"type": name} for name in TYPES if name not in as_list(value)]
        case "required":
            return [{"type": "object", "properties": {name: False}} for name in value]
        case "const" | "enum":
            return _list_other_values(value if keyword == "enum" else [value])
        case "pattern":
            return [{"type": "string", "pattern": rf"^(?![\s\S]*(?:{value}))"}]
    if keyword not in _OPPOSITES:
        return [True]
    kind, opposite, change = _OPPOSITES[keyword]
    return [] if change == -1 and not value else [{"type": kind, opposite: value + change}]


def _list_other_values(values: list[Any]) -> list[Node]:
    texts = "|".join(escape(each) for each in values if isinstance(each, str))
    has_texts = any(isinstance(each, str) for each in values)
    numbers = sorted({each for each in values if type(each) in (int, float)})
    gaps = [
        {"exclusiveMinimum": low, "exclusiveMaximum": high}
        for low, high in itertools.pairwise([-math.inf, *numbers, math.inf])
    ]
    return [
        {"type": ["array", "object"]},
        {"type": "string"} | ({"pattern": f"^(?!(?:{texts})$)"} if has_texts else {}),
        *({"type": "number"} | {k: v for k, v in g.items() if abs(v) != math.inf} for g in gaps),
        *({"const": one} for one in (None, True, False) if not any(one is v for v in values)),
    ]
