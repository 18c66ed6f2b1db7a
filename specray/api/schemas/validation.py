"""Checks a value against a document with jsonschema, in bounded time.

The keywords here replace those of jsonschema that run `re` or resolve references on their own,
that take quadratic time, or that disagree with llguidance.
"""

import contextlib
import itertools
import json
import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators

from specray.api.schemas.compiler import fits_format
from specray.api.schemas.deadline import Deadline, TooComplexError
from specray.api.schemas.document import Document, Node
from specray.api.schemas.regex_search import search

_MAX_DEPTH = 180  # keywords within keywords; each takes up to four of Python's 1,000 frames

_Errors = Iterator[ValidationError]


@dataclass
class _Check:
    document: Document
    deadline: Deadline
    depth: int = 0

    @contextlib.contextmanager
    def descend(self) -> Iterator[None]:
        self.deadline.check()
        if self.depth == _MAX_DEPTH:
            raise TooComplexError("it is nested too deeply, or the schema refers to itself")
        self.depth += 1
        yield
        self.depth -= 1


_check: ContextVar[_Check] = ContextVar("check")  # jsonschema hands its keywords no state


def find_error(document: Document, value: Any, deadline: Deadline) -> ValidationError | None:
    token = _check.set(_Check(document, deadline))
    try:
        return next(_Validator(document.root).iter_errors(value), None)
    finally:
        _check.reset(token)


def _search(pattern: str, text: str) -> bool:
    return search(pattern, text, _check.get().deadline)


def _fits(validator: Any, value: Any, node: Node) -> bool:
    return next(validator.descend(value, node), None) is None


def _reference(validator: Any, name: str, value: Any, node: Node) -> _Errors:
    yield from validator.descend(value, _check.get().document.definitions[name])


def _pattern(validator: Any, pattern: str, value: Any, node: Node) -> _Errors:
    if isinstance(value, str) and not _search(pattern, value):
        yield ValidationError(f"{value!r} does not match the pattern {pattern}")


def _format(validator: Any, name: str, value: Any, node: Node) -> _Errors:
    if isinstance(value, str) and not fits_format(value, name):
        yield ValidationError(f"{value!r} is not in the format {name}")


def _multiple_of(validator: Any, step: float, value: Any, node: Node) -> _Errors:
    if type(value) not in (int, float):
        return
    is_whole = isinstance(value, int) and isinstance(step, int)
    # 0.3 is a multiple of 0.1, though the floats that stand for them are not.
    if value % step if is_whole else abs(math.remainder(value, step)) > 4 * math.ulp(value):
        yield ValidationError(f"{value!r} is not a multiple of {step}")


def _unique_items(validator: Any, is_unique: bool, value: Any, node: Node) -> _Errors:
    if is_unique and isinstance(value, list):
        _check.get().deadline.check()
        if len(set(map(_freeze, value))) < len(value):
            yield ValidationError(f"{value!r} repeats an item, against uniqueItems")


def _freeze(value: Any) -> Any:
    """Equal for values that are equal in JSON, where 1 is 1.0 but is not true."""
    if isinstance(value, dict):
        return frozenset((name, _freeze(each)) for name, each in value.items())
    if isinstance(value, list):
        return tuple(map(_freeze, value))
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)


def _property_names(validator: Any, schema: Node, value: Any, node: Node) -> _Errors:
    """Libraries give numeric keys a number's schema, which the name must then spell."""
    for name in value if isinstance(value, dict) else ():
        if _fits(validator, name, schema):
            continue
        parts = _check.get().document.walk_in_place(schema, ("allOf", "anyOf"))
        with contextlib.suppress(json.JSONDecodeError):
            is_numeric = any(part.get("type") in ("integer", "number") for part in parts)
            if is_numeric and _fits(validator, json.loads(name), schema):
                continue
        yield ValidationError(f"the name {name!r} is not allowed by propertyNames")


def _pattern_properties(validator: Any, schemas: Any, value: Any, node: Node) -> _Errors:
    for pattern, name in itertools.product(schemas, value if isinstance(value, dict) else ()):
        if _search(pattern, name):
            yield from validator.descend(value[name], schemas[pattern], path=name)


def _is_named(name: str, node: Node) -> bool:
    patterns = node.get("patternProperties", ())
    return name in node.get("properties", ()) or any(_search(each, name) for each in patterns)


def _additional_properties(validator: Any, schema: Node, value: Any, node: Node) -> _Errors:
    if isinstance(value, dict):
        yield from _others(validator, schema, value, [n for n in value if not _is_named(n, node)])


def _unevaluated_properties(validator: Any, schema: Node, value: Any, node: Node) -> _Errors:
    if not isinstance(value, dict):
        return
    names = list(value)
    for part in _list_applied(validator, value, node):
        if "additionalProperties" in part or (part is not node and "unevaluatedProperties" in part):
            return
        names = [name for name in names if not _is_named(name, part)]
    yield from _others(validator, schema, value, names)


def _unevaluated_items(validator: Any, schema: Node, value: Any, node: Node) -> _Errors:
    if not isinstance(value, list):
        return
    indexes = list(range(len(value)))
    for part in _list_applied(validator, value, node):
        if "items" in part or (part is not node and "unevaluatedItems" in part):
            return
        first, contained = len(part.get("prefixItems", ())), part.get("contains", False)
        indexes = [i for i in indexes if i >= first and not _fits(validator, value[i], contained)]
    yield from _others(validator, schema, value, indexes)


def _others(validator: Any, schema: Node, value: Any, keys: list[Any]) -> _Errors:
    for key in keys:
        if schema is False:
            yield ValidationError(f"{key!r} is not allowed here")
        yield from validator.descend(value[key], schema, path=key)


def _list_applied(validator: Any, value: Any, node: Node) -> list[dict[str, Any]]:
    """The schema, and those within it that apply to the same value and that the value fits."""
    if isinstance(node, bool):
        return []
    check = _check.get()
    with check.descend():
        parts = [each for key in ("allOf", "anyOf", "oneOf") for each in node.get(key, ())]
        if "$ref" in node:
            parts.append(check.document.definitions[node["$ref"]])
        if "if" in node:
            branch = "then" if _fits(validator, value, node["if"]) else "else"
            parts += [node["if"], node.get(branch, True)]
        if isinstance(value, dict):
            parts += [v for name, v in node.get("dependentSchemas", {}).items() if name in value]
        fitting = [part for part in parts if _fits(validator, value, part)]
        return [node, *(each for part in fitting for each in _list_applied(validator, value, part))]


def _bounded(keyword: Callable[..., Any]) -> Callable[..., Any]:
    """Also stops at the first error, which is all that is reported."""

    def run(*arguments: Any) -> list[ValidationError]:
        with _check.get().descend():
            return list(itertools.islice(keyword(*arguments) or (), 1))

    return run


_KEYWORDS: dict[str, Callable[..., Any]] = {
    **Draft202012Validator.VALIDATORS,
    "$ref": _reference,
    "additionalProperties": _additional_properties,
    "format": _format,
    "multipleOf": _multiple_of,
    "pattern": _pattern,
    "patternProperties": _pattern_properties,
    "propertyNames": _property_names,
    "unevaluatedItems": _unevaluated_items,
    "unevaluatedProperties": _unevaluated_properties,
    "uniqueItems": _unique_items,
}
_Validator: Any = validators.extend(  # type: ignore[no-untyped-call]
    Draft202012Validator, {name: _bounded(each) for name, each in _KEYWORDS.items()}
)
