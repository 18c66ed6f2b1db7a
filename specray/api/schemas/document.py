"""Reads a schema of any draft, or of OpenAPI, into one normal form.

That is draft 2020-12 without annotations. Every keyword has a value of the right type, and a
`$ref` stands alone and is a key of `Document.definitions`. So a rewrite may move any part of it.
"""

from collections.abc import Callable, Iterator
from typing import Any

from specray.api.schemas.compiler import knows_format
from specray.api.schemas.deadline import Deadline
from specray.api.schemas.references import References

Node = Any  # a schema in normal form: a dict, or a bool

TYPES = ("null", "boolean", "number", "string", "array", "object")
_ONE_SCHEMA = {"not", "if", "then", "else", "items", "contains", "unevaluatedItems"}
_ONE_SCHEMA |= {"additionalProperties", "propertyNames", "unevaluatedProperties"}
_SCHEMA_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems"}
_SCHEMA_MAPS = {"properties", "patternProperties", "dependentSchemas"}
_COUNTS = {
    end + what for end in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")
}
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
IN_PLACE = ("allOf", "anyOf", "oneOf", "if", "then", "else")  # they apply to the same value
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_SINCE_2019 = {"prefixItems", "dependentRequired", "dependentSchemas", "minContains", "maxContains"}
_SINCE_2019 |= {"unevaluatedItems", "unevaluatedProperties"}


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _is_list_of(kind: Any, value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, kind) for each in value)


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


_IS_VALID: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(_ONE_SCHEMA, lambda value: isinstance(value, dict | bool)),
    **dict.fromkeys(_SCHEMA_LISTS, lambda value: _is_list_of(dict | bool, value)),
    **dict.fromkeys(
        _SCHEMA_MAPS,
        lambda value: isinstance(value, dict) and _is_list_of(dict | bool, [*value.values()]),
    ),
    **dict.fromkeys(_COUNTS, lambda value: _is_number(value) and value >= 0 and value % 1 == 0),
    **dict.fromkeys(BOUNDS, _is_number),
    **dict.fromkeys(("pattern", "format", *_REFERENCES), lambda value: isinstance(value, str)),
    "multipleOf": lambda value: _is_number(value) and value != 0,
    "type": lambda value: all(each in (*TYPES, "integer") for each in as_list(value)),
    "required": lambda value: _is_list_of(str, value),
    "uniqueItems": lambda value: isinstance(value, bool),
    "enum": lambda value: isinstance(value, list),
    "const": lambda value: True,
}

_BASE64 = "^(?:{0}{{4}})*(?:{0}{{2}}==|{0}{{3}}=)?$"
_UUID = "^{0}{{8}}-{0}{{4}}-{1}{0}{{3}}-[89abAB]{0}{{3}}-{0}{{12}}$"
# Formats of pydantic and OpenAPI that llguidance lacks. Any others are annotations.
_FORMATS: dict[str, Node] = {
    **{f"uuid{n}": {"pattern": _UUID.format("[0-9a-fA-F]", n)} for n in range(1, 9)},
    **{name: {"pattern": _BASE64.format("[A-Za-z0-9+/]")} for name in ("base64", "byte")},
    "base64url": {"pattern": _BASE64.format("[A-Za-z0-9_-]")},
    "fraction": {"pattern": r"^[+-]?\d+(?:\.\d+|/[1-9]\d*)?$"},
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
}


class Document:
    def __init__(self, given: dict[str, Any], deadline: Deadline) -> None:
        self.definitions: dict[str, Node] = {}
        self.invalid: dict[str, Any] = {}  # a keyword that was left out for its value, if any was
        self._deadline, self._references = deadline, References(given, deadline)
        self._ignored = _SINCE_2019 if "/draft-0" in str(given.get("$schema")) else set()
        self._names: dict[int, str] = {}
        self._unread: list[Any] = []
        name = self._name(given)
        while self._unread:  # not by recursion, since a chain of references may be long
            schema = self._unread.pop()
            self.definitions[self._name(schema)] = self._read(schema)
        self.root: Node = self.definitions[name]

    def walk_in_place(self, node: Node, keywords: tuple[str, ...]) -> Iterator[dict[str, Any]]:
        """The node, and each schema that it reaches through references and these keywords."""
        stack, seen = [node], set()
        while stack:
            node = stack.pop()
            if isinstance(node, dict) and id(node) not in seen:
                seen.add(id(node))
                yield node
                if "$ref" in node:
                    stack.append(self.definitions[node["$ref"]])
                for keyword in reversed(keywords):
                    stack += reversed(as_list(node.get(keyword, [])))

    def _name(self, schema: Any) -> str:
        if id(schema) not in self._names:
            self._names[id(schema)] = str(len(self._names))
            self._unread.append(schema)
        return self._names[id(schema)]

    def _read(self, schema: Any) -> Node:
        self._deadline.check()
        if isinstance(schema, bool):
            return schema
        node: dict[str, Any] = {}
        for keyword, value in _modernize(schema, self._ignored).items():
            if keyword not in _IS_VALID:
                continue
            if not _IS_VALID[keyword](value):
                self.invalid = {keyword: value}
            elif keyword == "allOf":
                node.setdefault("allOf", []).extend(map(self._read, value))
            elif keyword in _REFERENCES:
                node.setdefault("allOf", []).append(self._read_reference(schema, value))
            elif keyword == "format" and not knows_format(value):
                if value in _FORMATS and "pattern" not in schema:
                    node.setdefault("allOf", []).append(_FORMATS[value])
            else:
                node[keyword] = map_subschemas(keyword, value, self._read)
        tag = schema.get("discriminator")
        tag = tag.get("propertyName") if isinstance(tag, dict) else tag
        if isinstance(tag, str) and node.keys() & {"oneOf", "anyOf"}:
            # Its reader picks the branch by the tag, so even a tag with a default must be there.
            node["required"] = list(dict.fromkeys([*node.get("required", []), tag]))
        if list(node) == ["allOf"] and len(node["allOf"]) == 1:
            node = node["allOf"][0]
        return {"anyOf": [node, {"type": "null"}]} if schema.get("nullable") is True else node

    def _read_reference(self, schema: dict[str, Any], reference: str) -> Node:
        if isinstance(target := self._references.resolve(schema, reference), dict | bool):
            return {"$ref": self._name(target)}
        self.invalid = {"$ref": reference}
        return True


def map_subschemas(keyword: str, value: Any, change: Callable[[Node], Node]) -> Any:
    """Only these places hold schemas. Names of properties and values of `enum` are no keywords."""
    if keyword in _ONE_SCHEMA:
        return change(value)
    if keyword in _SCHEMA_LISTS:
        return [change(each) for each in value]
    if keyword in _SCHEMA_MAPS:
        return {name: change(each) for name, each in value.items()}
    return int(value) if keyword in _COUNTS else value


def _modernize(given: dict[str, Any], ignored: set[str]) -> dict[str, Any]:
    """Replaces the forms of older drafts. A null is an absent keyword."""
    schema = {
        keyword: value
        for keyword, value in given.items()
        if keyword not in ignored and (value is not None or keyword == "const")
    }
    if isinstance(schema.get("required"), bool):
        del schema["required"]
    if isinstance(schema.get("items"), list):
        schema["prefixItems"], schema["items"] = schema["items"], schema.get("additionalItems", {})
    for bound, exclusive in zip(BOUNDS[:2], BOUNDS[2:], strict=True):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    for keyword in ("dependencies", "dependentRequired"):
        if isinstance(needs := schema.get(keyword), dict):
            schemas = {n: {"required": v} if isinstance(v, list) else v for n, v in needs.items()}
            if "dependentSchemas" in schema:
                schema["allOf"] = [*as_list(schema.get("allOf", [])), {keyword: needs}]
            else:
                schema["dependentSchemas"] = schemas
    return schema
