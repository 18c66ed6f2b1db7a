"""Writes a document as a schema that llguidance compiles, enforcing as much of it as it can."""

import enum
import json
from typing import Any

from specray.api.limits import MAX_GRAMMAR_BYTES
from specray.api.schemas.compiler import is_supported
from specray.api.schemas.deadline import Deadline, TooComplexError
from specray.api.schemas.document import Document, Node, map_subschemas
from specray.api.schemas.keywords import restate

_SECONDS_PER_ATTEMPT = 1.0
_MAX_NODES = MAX_GRAMMAR_BYTES // 16  # more would not fit in a grammar


class _Effort(enum.IntEnum):
    """llguidance multiplies out intersections, so the closest rewrite may be too large for it."""

    NO_INTERSECTIONS = 0
    NO_BRANCHING = 1
    FULL = 2


def rewrite(document: Document) -> dict[str, Any] | None:
    """None if every attempt was given up. Raises InvalidPatternError."""
    schema = None
    for effort in reversed(_Effort):
        try:
            schema = _Writer(document, effort).write_root()
        except (TooComplexError, RecursionError):
            continue
        if _fits(schema, effort):
            break
    return schema


def _fits(schema: dict[str, Any], effort: _Effort) -> bool:
    """Branches get only a share of the grammar, which may hold other tools' schemas too."""
    limit = MAX_GRAMMAR_BYTES // 4 if effort is _Effort.FULL else MAX_GRAMMAR_BYTES
    return len(json.dumps(schema)) <= limit and is_supported(schema)


class _Writer:
    """llguidance cannot intersect a schema with a reference to one that contains it.

    So an intersection gets copies of what it refers to. It becomes a definition itself, to which
    the copies can refer in turn.
    """

    def __init__(self, document: Document, effort: _Effort) -> None:
        self._document, self._effort = document, effort
        self._deadline = Deadline(_SECONDS_PER_ATTEMPT)
        self._num_nodes = 0
        self._names: dict[str, str] = {}
        self._unwritten: list[tuple[str, Node]] = []

    def write_root(self) -> dict[str, Any]:
        root, definitions = self._write_definition(self._document.root), {}
        while self._unwritten:
            name, node = self._unwritten.pop()
            definitions[name] = self._write_definition(node)
        return (root if isinstance(root, dict) else {"allOf": [root]}) | {"$defs": definitions}

    def _write_definition(self, node: Node) -> Node:
        node = self._restate(node)
        return self._write_keywords(node, copies=_is_intersection(node))

    def _write(self, node: Node) -> Node:
        restated = self._restate(node)
        if _is_intersection(restated) and self._has_reference(restated):
            return self._refer(json.dumps(node), node)
        return self._write_keywords(restated, copies=False)

    def _write_copy(self, node: Node) -> Node:
        return self._write_keywords(self._restate(node), copies=True)

    def _write_keywords(self, node: Node, copies: bool) -> Node:
        if isinstance(node, bool):
            return node
        if "$ref" in node:
            target = self._document.definitions[node["$ref"]]
            if copies or isinstance(target, bool):  # llguidance refuses a reference to false
                return self._write_copy(target)
            return self._refer(node["$ref"], target)
        in_place = self._write_copy if copies else self._write
        return {
            key: map_subschemas(key, value, in_place if key in ("allOf", "anyOf") else self._write)
            for key, value in node.items()
        }

    def _restate(self, node: Node) -> Node:
        self._deadline.check()
        self._num_nodes += 1
        if self._num_nodes > _MAX_NODES:
            raise TooComplexError("it is too large")
        if isinstance(node, bool):
            return node
        node = restate(node, self._document, self._deadline, self._effort is _Effort.FULL)
        if self._effort is _Effort.NO_INTERSECTIONS and _is_intersection(node):
            return _keep_one_side(node)
        return node

    def _has_reference(self, node: Node) -> bool:
        parts = self._document.walk_in_place(node, ("allOf", "anyOf", "oneOf"))
        return any("$ref" in part for part in parts)

    def _refer(self, key: str, node: Node) -> Node:
        if key not in self._names:
            self._names[key] = str(len(self._names))
            self._unwritten.append((self._names[key], node))
        return {"$ref": f"#/$defs/{self._names[key]}"}


def _is_intersection(node: Node) -> bool:
    if isinstance(node, bool) or not node.keys() & {"allOf", "anyOf"}:
        return False
    return len(node) > 1 or len(node.get("allOf", [])) > 1


def _keep_one_side(node: dict[str, Any]) -> Node:
    """The side that is likely to say the most."""
    if node.keys() - {"allOf", "anyOf", "type", "required"}:
        return {key: value for key, value in node.items() if key not in ("allOf", "anyOf")}
    if "anyOf" in node:
        return {"anyOf": node["anyOf"]}
    if node.get("type", "object") != "object":
        return {"type": node["type"]}
    return {"allOf": node["allOf"][:1]}
