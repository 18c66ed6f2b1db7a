"""The schemas of the request bodies, from the models that check them."""

from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import (
    CoreModeRef,
    CoreRef,
    DefsRef,
    GenerateJsonSchema,
    models_json_schema,
)

from specray.api import body, messages, options
from specray.api.dialects.anthropic.requests import CountBody, MessagesBody
from specray.api.dialects.openai import requests as openai
from specray.api.dialects.openapi.schema import REF_TEMPLATE, Schema, enum, nullable
from specray.api.dialects.openapi.validators import amend
from specray.api.dialects.responses import items
from specray.api.dialects.responses.requests import ResponsesBody

_BODIES: tuple[type[BaseModel], ...] = (
    openai.CompletionBody,
    openai.ChatBody,
    openai.TokenizeBody,
    openai.DetokenizeBody,
    ResponsesBody,
    MessagesBody,
    CountBody,
)
# Validators read these, so no field leads to them.
_PARTS: tuple[type[BaseModel], ...] = (
    messages.ChatMessage,
    messages._TextPart,
    options._Prediction,
    openai._ChatSampling,
    items._TextPart,
    items._RefusalPart,
)
# The dialects have classes of the same name.
_PREFIXES = {
    "anthropic.content": "AnthropicInput",
    "anthropic": "Anthropic",
    "responses.items": "ResponsesInput",
    "responses": "Responses",
}


def describe_requests() -> dict[str, Schema]:
    """By the name of the component."""
    models: dict[str, type[BaseModel]] = {}

    class Generator(_Generator):
        def model_schema(self, schema: Any) -> Schema:
            model = schema["cls"]
            known = models.setdefault(_name(f"{model.__module__}.{model.__name__}"), model)
            assert known is model, f"{known} and {model} need different names"
            return super().model_schema(schema)

    _, document = models_json_schema(
        [(model, "validation") for model in _BODIES + _PARTS],
        ref_template=REF_TEMPLATE,
        schema_generator=Generator,
    )
    schemas: dict[str, Schema] = document["$defs"]
    amend(schemas)
    for name, schema in schemas.items():
        del schema["title"]
        schema.pop("description", None)  # a docstring is for those who read the code
        schema.setdefault("additionalProperties", True)
        if issubclass(model := models[name], body.Body):
            _allow_idle_keys(schema, model)
    return schemas


class _Generator(GenerateJsonSchema):
    def get_defs_ref(self, core_mode_ref: CoreModeRef) -> DefsRef:
        core_ref, mode = core_mode_ref
        return super().get_defs_ref((CoreRef(_name(core_ref.partition(":")[0])), mode))

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _name(path: str) -> str:
    """Of the component for the class at this dotted path."""
    module, _, name = path.rpartition(".")
    prefix = next((prefix for part, prefix in _PREFIXES.items() if part in module), "")
    return prefix + name.removeprefix("_").removeprefix(prefix)


def _allow_idle_keys(schema: Schema, model: type[body.Body]) -> None:
    """What `Body` drops before it checks the fields."""
    fields = schema["properties"]
    for name, field in fields.items():
        # A keyword beside `anyOf`, such as a default, stays beside it.
        notes = {key: field.pop(key) for key in ("default", "description") if key in field}
        is_optional = name not in schema.get("required", ())
        fields[name] = (nullable(field) if is_optional and field else field) | notes
    if model in _BODIES:
        neutral = {name: enum(value, None, []) for name, value in body._NEUTRAL.items()}
        fields |= {name: field for name, field in neutral.items() if name not in fields}
    if schema["additionalProperties"] is False:
        ignored = sorted(body._WITHOUT_EFFECT | model.ignored_keys)
        schema["patternProperties"] = {f"^({'|'.join(ignored)})$": {"description": "Ignored."}}
        schema["additionalProperties"] = {"enum": [None, []]}
