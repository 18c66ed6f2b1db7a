"""Restates the keywords of one schema with those that llguidance has. Subschemas stay as they are.

What cannot be restated is left out, and is checked in the finished answer.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from specray.api.schemas.compiler import is_affordable, is_supported
from specray.api.schemas.deadline import Deadline
from specray.api.schemas.document import BOUNDS, IN_PLACE, Document, Node
from specray.api.schemas.negation import negate
from specray.api.schemas.objects import list_values, restate_object
from specray.api.schemas.patterns import split_pattern

_KEPT = {"type", "const", "enum", "$ref", "allOf", "anyOf", "minLength", "maxLength", "format"}
_KEPT |= {"items", "prefixItems", "minItems", "maxItems", "minProperties", "maxProperties"}
_KEPT |= {"properties", "patternProperties", "additionalProperties", "required"}
_MAX_ARRAYS = 400  # enough for every order of every subset of five values
_MAX_EXCLUSIONS = 8


class Restated(dict[str, Any]):
    """A schema without subschemas that llguidance is known to take."""


def restate(
    node: dict[str, Any], document: Document, deadline: Deadline, may_branch: bool
) -> dict[str, Any]:
    """Without `may_branch`, what would multiply the grammar's alternatives is left out."""
    if isinstance(node, Restated):
        return node
    node, extras = restate_object(node, document, deadline, may_branch)
    own = {keyword: value for keyword, value in node.items() if keyword in _KEPT}
    own |= _keep_bounds(node, deadline)
    if "pattern" in node:
        extras += _restate_pattern(node, deadline)
    if "oneOf" in node:
        extras += _restate_one_of(node["oneOf"], document, deadline, may_branch)
    extras += _restate_array(node, document, deadline, may_branch)
    if may_branch:
        extras += _restate_conditions(node, document, deadline)
    if not extras:
        return own
    # llguidance orders properties as it meets them, so the schema's own must come first.
    return {"allOf": [own, *extras]} if "allOf" in own else own | {"allOf": extras}


def _keep_bounds(node: dict[str, Any], deadline: Deadline) -> dict[str, Any]:
    """llguidance refuses the largest, such as those of a float32 or an int64."""
    kept: dict[str, Any] = {}
    for keyword in (*BOUNDS, "multipleOf"):
        if keyword in node and deadline.check():
            trial = kept | {keyword: node[keyword]}
            if is_supported({"type": node.get("type", "number")} | trial):
                kept = trial
    return kept


def _restate_pattern(node: dict[str, Any], deadline: Deadline) -> list[Node]:
    """llguidance gives up on some intersections, so each pattern is tried with those before it."""
    string = {key: node[key] for key in node.keys() & {"minLength", "maxLength", "format"}}
    kept: list[Node] = []
    for pattern in split_pattern(node["pattern"], deadline):
        deadline.check()
        trial = [*kept, {"pattern": pattern}]
        fits = is_affordable if kept else is_supported
        if fits({"type": "string", **string, "allOf": trial}):
            kept = trial
    return [Restated(each) for each in kept]


def _restate_one_of(
    options: list[Node], document: Document, deadline: Deadline, may_branch: bool
) -> Iterator[Node]:
    """Keeps the options apart where they differ in a tag, or only in what they require."""
    is_about_presence = all(
        isinstance(each, dict) and each.keys() - {"type"} == {"required"} for each in options
    )
    if may_branch and is_about_presence and len(options) <= _MAX_EXCLUSIONS:
        options = [
            {"allOf": [each, *(negate(o, document, deadline) for o in options if o is not each)]}
            for each in options
        ]
    yield {"anyOf": options}
    if tag := _find_tag(options, document, deadline):
        yield {"required": [tag]}


def _find_tag(options: list[Node], document: Document, deadline: Deadline) -> str | None:
    """A property that has another constant value in each option."""
    values: dict[str, set[str]] = {}
    for option in options:
        for part in document.walk_in_place(option, ("allOf",)):
            deadline.check()
            for name, schema in part.get("properties", {}).items():
                if len(allowed := list_values(schema, document, deadline) or []) == 1:
                    values.setdefault(name, set()).add(repr(allowed[0]))
    return next((name for name, seen in values.items() if len(seen) == len(options) > 1), None)


def _restate_array(
    node: dict[str, Any], document: Document, deadline: Deadline, may_branch: bool
) -> Iterator[Node]:
    if "contains" in node:
        yield {"minItems": node.get("minContains", 1)}
    if "unevaluatedItems" in node and not node.keys() & {"items", "contains", *IN_PLACE}:
        prefix = [True] * len(node.get("prefixItems", []))
        yield {"prefixItems": prefix, "items": node["unevaluatedItems"]}
    if not node.get("uniqueItems") or "prefixItems" in node:
        return
    if (values := list_values(node.get("items", True), document, deadline)) is None:
        return
    sizes = range(min(len(values), node.get("maxItems", math.inf)) + 1)
    orders = itertools.chain.from_iterable(itertools.permutations(values, size) for size in sizes)
    arrays = [list(each) for each in itertools.islice(orders, _MAX_ARRAYS + 1)]
    if may_branch and len(arrays) <= _MAX_ARRAYS and node.get("type") == "array":
        yield {"enum": arrays}
    else:
        yield {"maxItems": len(values)}


def _restate_conditions(
    node: dict[str, Any], document: Document, deadline: Deadline
) -> Iterator[Node]:
    if "not" in node:
        yield negate(node["not"], document, deadline)
    if "if" in node:
        passes = [node["if"], node.get("then", True)]
        fails = [negate(node["if"], document, deadline), node.get("else", True)]
        yield {"anyOf": [{"allOf": passes}, {"allOf": fails}]}
    for name, schema in node.get("dependentSchemas", {}).items():
        present = {"allOf": [{"required": [name]}, schema]}
        yield {"anyOf": [{"properties": {name: False}}, present]}
