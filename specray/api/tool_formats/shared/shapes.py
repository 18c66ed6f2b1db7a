"""Says what a schema asks of a value, for formats whose values are not written as JSON.

A tool that is not strict may have any object as its schema. What makes no sense in it is ignored.
"""

import functools
import json
from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote

from llguidance import regex_to_lark
from pydantic_core import SchemaError, SchemaValidator, core_schema

TYPES = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})
_TYPE_OF = {str: "string", int: "integer", float: "number", bool: "boolean"}
_TYPE_OF |= {type(None): "null", list: "array", dict: "object"}
_TYPES_BY_NAME = {name: {name} for name in TYPES} | {"number": {"number", "integer"}}
_TYPES_BY_NAME |= {python.__name__: _TYPES_BY_NAME[name] for python, name in _TYPE_OF.items()}
_MAX_STEPS = 4096  # unions multiply, so a small schema can have very many variants
_ROOT_KEYWORDS = "$id", "$schema", "$defs", "definitions", "x-guidance"


def type_of(value: object) -> str:
    is_whole = isinstance(value, float) and value.is_integer()
    return "integer" if is_whole else _TYPE_OF.get(type(value), "string")


class Shape:
    """A value must fit all of `schemas`, which are parts of `root`."""

    def __init__(self, root: dict[str, Any], schemas: Iterable[Any]) -> None:
        self.root = root
        self.schemas = [each for each in schemas if each is False or isinstance(each, dict)]

    @functools.cached_property
    def variants(self) -> list["Variant"]:
        """One for each way to choose among the unions. Past a limit, one that allows anything."""
        variants, num_steps = [], 0
        branches: list[tuple[dict[int, Any], list[Any]]] = [({}, self.schemas[::-1])]
        while branches:
            taken, waiting = branches.pop()
            if not waiting:
                variants.append(Variant(self.root, list(taken.values())))
                continue
            if (num_steps := num_steps + 1) > _MAX_STEPS:
                return [Variant(self.root, [])]
            schema = waiting.pop()
            if isinstance(schema, list):  # a union
                branches += [(dict(taken), [*waiting, each]) for each in reversed(schema)]
            elif schema is not False:
                if isinstance(schema, dict) and id(schema) not in taken:
                    taken[id(schema)] = schema
                    waiting += self._linked(schema)
                branches.append((taken, waiting))
        return [each for each in variants if each.types]

    def document(self) -> dict[str, Any]:
        """A schema that stands alone: all that it refers to is copied into its `$defs`."""
        references: list[str] = []

        def renumber(node: dict[str, Any]) -> dict[str, Any]:
            if isinstance(reference := node.get("$ref"), str):
                if reference not in references:
                    references.append(reference)
                node["$ref"] = f"#/$defs/{references.index(reference)}"
            return node

        def copy(schema: Any) -> Any:
            if isinstance(schema, dict):
                schema = {key: value for key, value in schema.items() if key not in _ROOT_KEYWORDS}
            return json.loads(json.dumps(schema), object_hook=renumber)

        document: dict[str, Any] = {"allOf": list(map(copy, self.schemas)) or [True], "$defs": {}}
        for number, reference in enumerate(references):  # which grows meanwhile
            document["$defs"][str(number)] = copy(self._resolve(reference))
        return document

    def _linked(self, schema: dict[str, Any]) -> list[Any]:
        """The other schemas that apply to the same value, with each union as a list."""
        keywords = Variant(self.root, [schema])
        linked = keywords.get("anyOf", list) + keywords.get("oneOf", list)
        linked += [each for group in keywords.get("allOf", list) for each in reversed(group)]
        return linked + list(map(self._resolve, keywords.get("$ref", str)))

    def _resolve(self, reference: str) -> Any:
        node: Any = self.root
        base, *path = unquote(reference).split("/")
        try:
            for step in path:
                key = step.replace("~1", "/").replace("~0", "~")
                node = node[int(key) if isinstance(node, list) else key]
        except (LookupError, TypeError, ValueError):
            return True
        return node if base == "#" else True


class Variant:
    """Like a shape, but its references and unions have been followed and need no more thought."""

    def __init__(self, root: dict[str, Any], schemas: list[dict[str, Any]]) -> None:
        self._root = root
        self._schemas = schemas

    def get(self, keyword: str, kind: type = object) -> list[Any]:
        """The keyword's values of that kind, all of which apply."""
        values = (schema[keyword] for schema in self._schemas if keyword in schema)
        return [value for value in values if isinstance(value, kind)]

    @functools.cached_property
    def types(self) -> frozenset[str]:
        """Where numbers are allowed, it has "integer" too."""
        types = TYPES
        for given in self.get("type"):
            names = given if isinstance(given, list) else [given]
            types &= {t for name in names for t in _TYPES_BY_NAME.get(str(name).lower(), TYPES)}
        return types if self._listed is None else types & set(map(type_of, self._listed))

    @property
    def constants(self) -> list[Any] | None:
        """The only values that it allows, if it lists them."""
        return self._listed and [each for each in self._listed if type_of(each) in self.types]

    def allows(self, value: object) -> bool:
        """Going by its types and constants alone."""
        return type_of(value) in self.types and (self._listed is None or _has(self._listed, value))

    @functools.cached_property
    def _listed(self) -> list[Any] | None:
        lists = [[each] for each in self.get("const")] + self.get("enum", list)
        if not lists:
            return None
        return [each for each in lists[0] if all(_has(other, each) for other in lists[1:])]

    @functools.cached_property
    def required(self) -> list[str]:
        return list(dict.fromkeys(str(key) for keys in self.get("required", list) for key in keys))

    @functools.cached_property
    def optional(self) -> list[str]:
        keys = dict.fromkeys(key for each in self.get("properties", dict) for key in each)
        required = set(self.required)
        return [key for key in keys if key not in required]

    def declares(self, key: str) -> bool:
        return any(key in properties for properties in self.get("properties", dict))

    def shape(self, schemas: Iterable[Any]) -> Shape:
        """Of other schemas within the same root."""
        return Shape(self._root, schemas)

    def member(self, key: str) -> Shape:
        """Of an object's value."""
        patterns = [each for group in self.get("patternProperties", dict) for each in group]
        return self.member_matching([each for each in patterns if _matches(each, key)], key)

    def member_matching(self, patterns: list[str], key: str | None = None) -> Shape:
        """Of the value whose key matches just these of the `patternProperties`."""
        schemas = []
        for schema in self._schemas:
            found = _pick(schema.get("properties"), [key])
            found += _pick(schema.get("patternProperties"), patterns)
            schemas += found or [schema.get("additionalProperties")]
        return self.shape(schemas)

    def item(self, index: int) -> Shape:
        """Of an array's value."""
        schemas = []
        for schema in self._schemas:
            prefix, rest = schema.get("prefixItems", []), schema.get("items")
            if isinstance(rest, list):  # as drafts before 2020 write a tuple
                prefix, rest = rest, schema.get("additionalItems")
            schemas.append(prefix[index] if index < len(prefix) else rest)
        return self.shape(schemas)


def _has(values: list[Any], value: object) -> bool:
    """To Python alone, true is 1."""
    return any(each == value and type_of(each) == type_of(value) for each in values)


def _pick(schemas: object, keys: Iterable[str | None]) -> list[Any]:
    return [schemas[key] for key in keys if key in schemas] if isinstance(schemas, dict) else []


def _matches(pattern: str, key: str) -> bool:
    return bool(validator := _compile(pattern)) and validator.isinstance_python(key)


@functools.lru_cache(256)
def _compile(pattern: str) -> Any:
    """pydantic's engine takes linear time, whatever pattern a client sends."""
    try:
        return SchemaValidator(core_schema.str_schema(pattern=regex_to_lark(pattern, "dw")))
    except (SchemaError, ValueError):
        return None
