"""What the request models' validators accept and refuse, which their field types do not show.

tests/serve/test_openapi.py compares the result with the server.
"""

from copy import deepcopy

from specray.api.dialects.openapi.schema import (
    INTEGER,
    NULL,
    OBJECT,
    STRING,
    Schema,
    any_of,
    array,
    enum,
    nullable,
    record,
    ref,
)
from specray.api.dialects.responses import items
from specray.api.dialects.responses.requests import _REFUSED, RENAMED
from specray.api.limits import MAX_CHOICES
from specray.config import MAX_DRAFT_LEN

Schemas = dict[str, Schema]


def amend(schemas: Schemas) -> None:
    """Changes pydantic's schemas in place. A dialect takes fields from those amended before it."""
    _amend_parts(schemas)
    _amend_openai(schemas)
    _amend_responses(schemas)
    _amend_anthropic(schemas)


def _amend_parts(schemas: Schemas) -> None:
    refusal = record(type=enum("refusal"), refusal=STRING) | {"additionalProperties": True}
    text = any_of(STRING, array(any_of(ref("TextPart"), refusal)))
    _set(schemas["Prediction"], content=text)
    _set(schemas["ChatMessage"], content=text, refusal=STRING)
    schemas["ChatMessage"]["anyOf"] = [_is("role", "assistant"), _has("content"), _has("refusal")]
    _set(schemas["Called"], arguments={"description": "JSON text or an object, as a rule."})

    formats = schemas["StructuredOutputs"]
    _set(formats, json=any_of(OBJECT, STRING))
    formats["oneOf"] = list(map(_has, formats["properties"]))
    _require_exactly_for(schemas["ResponseFormat"], "json_schema", "json_schema")

    speculation = schemas["SpeculationParams"]
    listed = speculation["properties"]["proposers"]["anyOf"][0]
    name = rf"\s*({'|'.join(listed['items']['enum'])})\s*"
    in_one_string = STRING | {"pattern": rf"^(\s*none\s*|{name}(,{name})*)$"}
    length = INTEGER | {"minimum": 0, "maximum": MAX_DRAFT_LEN}
    _set(
        speculation,
        proposers=nullable(any_of(listed, enum(["none"]), in_one_string)),
        num_tokens=nullable(any_of(length, enum("auto"))),
    )


def _amend_openai(schemas: Schemas) -> None:
    completion, chat = schemas["CompletionBody"], schemas["ChatBody"]
    formats = schemas["StructuredOutputs"]["properties"]
    for body in (completion, chat):
        fields = body["properties"]
        del fields["stop"]["items"]["minLength"]  # an empty string is no stop
        _set(body, stop=any_of(fields["stop"]["items"], fields["stop"]))
        _set(body, prediction=any_of(STRING, ref("Prediction")))
        _set(body, **{f"guided_{kind}": formats[kind] for kind in ("json", "regex", "choice")})
        fields["logit_bias"]["propertyNames"] = {"pattern": "^[0-9]+$"}

    ids = array(INTEGER, minItems=1)
    batches = (array(each, minItems=1, maxItems=MAX_CHOICES) for each in (STRING, ids))
    _set(completion, prompt=any_of(STRING, ids, *batches))
    messages = array(ref("ChatMessage"), minItems=1)
    _set(chat, messages=messages, echo=enum(False), **schemas.pop("ChatSampling")["properties"])
    chat["properties"]["max_tokens"] = deepcopy(chat["properties"]["max_completion_tokens"])

    tokenize = schemas["TokenizeBody"]
    _copy(chat, tokenize, "messages", "tools", "tool_choice", "reasoning_effort")
    tokenize["oneOf"] = [_has("prompt"), _has("messages")]


def _amend_responses(schemas: Schemas) -> None:
    body, chat = schemas["ResponsesBody"], schemas["ChatBody"]
    fields = body["properties"]
    # Its other fields are checked as chat's.
    others = chat["properties"].keys() - fields.keys() - {"stream_options"}
    _copy(chat, body, *sorted(others), "temperature", "top_p")
    _set(body, **dict.fromkeys([*_REFUSED, *RENAMED], enum(False)), n=enum(1))
    _set(body, input=any_of(STRING, fields["input"]))
    body["additionalProperties"] = False

    _tag(schemas["ResponsesInputTextPart"], *items._TEXT_TYPES)
    _tag(schemas["ResponsesInputRefusalPart"], "refusal")
    _tag(schemas["ResponsesInputReasoning"], "reasoning")
    _tag(schemas["ResponsesInputCall"], "function_call")
    _tag(schemas["ResponsesInputCallOutput"], "function_call_output")
    _set(schemas["ResponsesInputMessage"], type=enum("message"))
    parts = array(any_of(ref("ResponsesInputTextPart"), ref("ResponsesInputRefusalPart")))
    text = any_of(STRING, parts)
    _set(schemas["ResponsesInputMessage"], content=text)
    _set(schemas["ResponsesInputReasoning"], content=text, summary=text)
    _set(schemas["ResponsesInputCallOutput"], output=text)
    schemas["ResponsesPlainFormat"]["required"] = ["type"]
    schemas["ResponsesFunctionTool"]["required"].remove("type")


def _amend_anthropic(schemas: Schemas) -> None:
    chat = schemas["ChatBody"]
    for body in (schemas["AnthropicMessagesBody"], schemas["AnthropicCountBody"]):
        _copy(chat, body, "cache_salt", "chat_template_kwargs", "prediction", "structured_outputs")
        _copy(chat, body, "stop", "logit_bias")
        _set(body, stop_sequences=chat["properties"]["stop"], n=enum(1), logprobs=NULL)
        _set(body, system=any_of(STRING, body["properties"]["system"]))
    for name in ("AnthropicInputTurn", "AnthropicInputToolResult"):
        _set(schemas[name], content=any_of(STRING, schemas[name]["properties"]["content"]))
    schemas["AnthropicInputTurn"]["allOf"] = [
        {"if": _has_block(kinds), "then": _is("role", role)}
        for role, kinds in [
            ("user", _is("type", "tool_result")),
            ("assistant", _is("type", "thinking", "redacted_thinking", "tool_use")),
        ]
    ]
    _require_exactly_for(schemas["AnthropicToolChoice"], "tool", "name")


def _set(schema: Schema, **fields: Schema) -> None:
    schema["properties"] |= {name: deepcopy(field) for name, field in fields.items()}


def _copy(source: Schema, target: Schema, *names: str) -> None:
    _set(target, **{name: source["properties"][name] for name in names})


def _tag(schema: Schema, *types: str) -> None:
    _set(schema, type=enum(*types))
    schema["required"] = ["type", *schema.get("required", ())]


def _require_exactly_for(schema: Schema, kind: str, name: str) -> None:
    schema |= {"if": _is("type", kind), "then": _has(name), "else": {"not": _has(name)}}


def _is(name: str, *values: str) -> Schema:
    return {"required": [name], "properties": {name: enum(*values)}}


def _has_block(block: Schema) -> Schema:
    return {"properties": {"content": {"type": "array", "contains": block}}}


def _has(name: str) -> Schema:
    """A null is an absent field."""
    return {"required": [name], "properties": {name: {"not": NULL}}}
