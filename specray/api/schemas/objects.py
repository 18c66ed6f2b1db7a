"""Restates the keywords on an object's names and size with those that llguidance has."""

import itertools
import json
import math
from collections.abc import Iterator
from typing import Any

from specray.api.schemas.compiler import is_supported
from specray.api.schemas.deadline import Deadline
from specray.api.schemas.document import IN_PLACE, Document, Node
from specray.api.schemas.patterns import merge_patterns

_SIZES = ("minProperties", "maxProperties")
_MAX_SUBSETS = 32
# A name can have only a pattern. Without a calendar, the one for dates is a little loose.
_NAME_PATTERNS = {
    "uuid": "^[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$",
    "date": "^[0-9]{4}-(?:0[1-9]|1[0-2])-(?:0[1-9]|[12][0-9]|3[01])$",
    "integer": "^(?:0|-?[1-9][0-9]*)$",
    "number": r"^-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?$",
}


def restate_object(
    node: dict[str, Any], document: Document, deadline: Deadline, may_branch: bool
) -> tuple[dict[str, Any], list[Node]]:
    """Returns a changed copy of the schema, and further schemas that the value must fit."""
    node = dict(node)
    extras = list(_restate_unevaluated(node, document))
    names = list_values(node.get("propertyNames", True), document, deadline)
    if names is not None:
        # pydantic lists an IntEnum's members as numbers, and reads their names from text.
        names = [name if isinstance(name, str) else json.dumps(name) for name in names]
        extras.append({"properties": dict.fromkeys(names, True), "additionalProperties": False})
    elif patterns := _list_name_patterns(node.get("propertyNames", True), document):
        extras += _restate_name_patterns(node, patterns, deadline)
    if "patternProperties" in node:
        _restate_pattern_properties(node, deadline)
    if node.keys() & _SIZES:
        extras += _restate_size(node, names, may_branch)
    return node, extras


def list_values(
    node: Node, document: Document, deadline: Deadline, depth: int = 3
) -> list[Any] | None:
    """All values that the schema may allow, if it lists them."""
    deadline.check()
    if node is False:
        return []
    for part in document.walk_in_place(node, ("allOf",)):
        if "const" in part:
            return [part["const"]]
        if "enum" in part:
            return list(part["enum"])
        if part.get("type") == "boolean":
            return [True, False]
        if depth and (options := part.get("anyOf") or part.get("oneOf")):
            union: dict[str, Any] = {}
            for option in options:
                if (values := list_values(option, document, deadline, depth - 1)) is None:
                    return None
                union |= {repr(value): value for value in values}
            return list(union.values())
    return None


def _list_name_patterns(names: Node, document: Document) -> list[str]:
    patterns, lengths = [], []
    for part in document.walk_in_place(names, ("allOf",)):
        if "pattern" in part:
            patterns.append(part["pattern"])
        elif (kind := str(part.get("format", part.get("type")))) in _NAME_PATTERNS:
            patterns.append(_NAME_PATTERNS[kind])
        if part.keys() & {"minLength", "maxLength"}:
            lengths.append(rf"^[\s\S]{{{part.get('minLength', 0)},{part.get('maxLength', '')}}}$")
    return patterns + lengths


def _restate_name_patterns(
    node: dict[str, Any], patterns: list[str], deadline: Deadline
) -> Iterator[Node]:
    own = node.get("patternProperties", {})
    if not own:
        pattern = merge_patterns(patterns, deadline)
        if is_supported({"patternProperties": {pattern: True}}):
            yield {"patternProperties": {pattern: True}, "additionalProperties": False}
    elif len(own) == 1 and not node.get("additionalProperties"):
        # This is how pydantic writes keys with both a pattern and a length.
        ((pattern, schema),) = own.items()
        node["patternProperties"] = {merge_patterns([pattern, *patterns], deadline): schema}
        node["additionalProperties"] = False


def _restate_pattern_properties(node: dict[str, Any], deadline: Deadline) -> None:
    given = node["patternProperties"]
    restated = {merge_patterns([pattern], deadline): schema for pattern, schema in given.items()}
    if is_supported({"patternProperties": dict.fromkeys(restated, True)}):
        node["patternProperties"] = restated
        return
    # They overlap, so each value gets the choice of all their schemas.
    del node["patternProperties"]
    others = node.get("additionalProperties", True)
    node["additionalProperties"] = {"anyOf": [*given.values(), others]}


def _restate_size(
    node: dict[str, Any], only_names: list[str] | None, may_branch: bool
) -> Iterator[Node]:
    """llguidance cannot count optional properties, so the ways to choose them are listed."""
    required = node.get("required", [])
    names = node.get("properties", {}) if only_names is None else only_names
    optional = [name for name in names if name not in required]
    if not optional and not node.keys() & IN_PLACE:
        return
    num_needed = node.pop("minProperties", 0) - len(required)
    num_barred = len(optional) + len(required) - node.pop("maxProperties", math.inf)

    def list_subsets(size: int) -> list[tuple[str, ...]]:
        is_few = 0 < size <= len(optional) and math.comb(len(optional), size) <= _MAX_SUBSETS
        return list(itertools.combinations(optional, size)) if may_branch and is_few else []

    if subsets := list_subsets(num_needed):
        yield {"anyOf": [{"required": list(each)} for each in subsets]}
    if subsets := list_subsets(num_barred):
        yield {"anyOf": [{"properties": dict.fromkeys(each, False)} for each in subsets]}


def _restate_unevaluated(node: dict[str, Any], document: Document) -> Iterator[Node]:
    if "unevaluatedProperties" not in node:
        return
    parts = list(document.walk_in_place(node, IN_PLACE))
    if not any(
        part.get("additionalProperties", False) is not False
        or (part is not node and part.get("unevaluatedProperties", False) is not False)
        or part.keys() & {"patternProperties", "dependentSchemas"}
        for part in parts
    ):
        names = {name: True for part in parts for name in part.get("properties", {})}
        yield {"properties": names, "additionalProperties": node["unevaluatedProperties"]}
