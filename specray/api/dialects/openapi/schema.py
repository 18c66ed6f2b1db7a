"""Short spellings of JSON Schema, for the OpenAPI description."""

from collections.abc import Mapping
from typing import Any

Schema = dict[str, Any]
REF_TEMPLATE = "#/components/schemas/{model}"

STRING: Schema = {"type": "string"}
INTEGER: Schema = {"type": "integer"}
NUMBER: Schema = {"type": "number"}
BOOLEAN: Schema = {"type": "boolean"}
OBJECT: Schema = {"type": "object"}
NULL: Schema = {"type": "null"}


def ref(name: str) -> Schema:
    return {"$ref": REF_TEMPLATE.format(model=name)}


def enum(*values: object) -> Schema:
    return {"enum": list(values)}


def array(items: Schema, **keywords: object) -> Schema:
    return {"type": "array", "items": items, **keywords}


def mapping(values: Schema) -> Schema:
    return {"type": "object", "additionalProperties": values}


def record(optional: Mapping[str, Schema] | None = None, /, **required: Schema) -> Schema:
    return OBJECT | {"properties": {**required, **(optional or {})}, "required": list(required)}


def any_of(*options: Schema) -> Schema:
    """Nested unions are flattened, and no option stands twice."""
    flat: list[Schema] = []
    for option in options:
        flat += [each for each in option.get("anyOf", [option]) if each not in flat]
    return {"anyOf": flat}


def nullable(schema: Schema) -> Schema:
    return any_of(schema, NULL)
