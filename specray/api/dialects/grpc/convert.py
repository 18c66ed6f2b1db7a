"""Between protobuf messages and the package's own types, for both server and client."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from google.protobuf.message import Message

from specray.api.completion import (
    Candidate,
    Completion,
    Origin,
    SpeculationStats,
    TokenLogprob,
    ToolCall,
    Usage,
)
from specray.api.limits import load_json
from specray.api.messages import ChatMessage
from specray.api.options import AllowedTools, Options, Tool
from specray.api.params import Prompt, SamplingParams, SpeculationParams
from specray.api.proto import inference_pb2 as pb
from specray.api.query import Query
from specray.errors import InvalidRequestError
from specray.validation import parse

PromptRequest = pb.GenerateRequest | pb.TokenizeRequest


def read_request(request: pb.GenerateRequest, streams: bool) -> Query:
    speculation = _fields(request.speculation)
    if speculation.pop("auto_num_tokens", False):
        speculation["num_tokens"] = "auto"
    sampling = parse(SamplingParams, _fields(request.sampling), InvalidRequestError)
    return Query(
        [(read_prompt(request), sampling)],
        parse(SpeculationParams, speculation, InvalidRequestError),
        read_options(request),
        request.model or None,
        streams,
        request.trace,
    )


def read_prompt(request: PromptRequest) -> Prompt:
    fields = _fields(request)
    given = fields.keys() & {"prompt", "messages", "prompt_token_ids"}
    if len(given) != 1:
        raise InvalidRequestError(
            f"set exactly one of prompt, messages and prompt_token_ids, not {len(given)}"
        )
    prompt: Prompt = [_read_message(each) for each in request.messages] or fields[given.pop()]
    return prompt


def read_options(request: PromptRequest) -> Options:
    fields = _fields(request)
    given = {name: value for name, value in fields.items() if name in Options.model_fields}
    given["tools"] = [
        {"function": _decoding(_fields(tool), "parameters")} for tool in request.tools
    ]
    if "tool_name" in fields:
        given["tool_choice"] = {"function": {"name": fields["tool_name"]}}
    if request.allowed_tools:
        tools = [{"function": {"name": name}} for name in request.allowed_tools]
        allowed = {"mode": given.get("tool_choice"), "tools": tools}
        given["tool_choice"] = {"type": "allowed_tools", "allowed_tools": allowed}
    if "structured_outputs" in given:
        given["structured_outputs"] = _fields(given["structured_outputs"])
    return parse(Options, _decoding(given, "chat_template_kwargs"), InvalidRequestError)


def write_prompt(prompt: Prompt, options: Mapping[str, Any]) -> dict[str, Any]:
    """Fields of a request. The options are those of `Options`."""
    fields = _write_options(parse(Options, dict(options), InvalidRequestError))
    if isinstance(prompt, str):
        return fields | {"prompt": prompt}
    if prompt and isinstance(prompt[0], Mapping):
        return fields | {"messages": list(map(_write_message, prompt))}
    return fields | {"prompt_token_ids": prompt}


def write_settings(
    sampling: SamplingParams | None, speculation: SpeculationParams | None
) -> dict[str, Any]:
    fields = {"sampling": sampling.model_dump(exclude_none=True)} if sampling else {}
    if sampling and (sampling.seed or 0) >= 2**63:  # the same bits, as the server reads them
        fields["sampling"]["seed"] -= 2**64
    if speculation:
        settings = fields["speculation"] = speculation.model_dump(exclude_none=True)
        if speculation.num_tokens == "auto":
            settings["auto_num_tokens"] = bool(settings.pop("num_tokens"))
        if speculation.proposers == ():  # on the wire, an empty list is an unset one
            settings["proposers"] = ["none"]
    return fields


def write_response(completion: Completion) -> pb.GenerateResponse:
    fields = asdict(completion)
    del fields["deltas"], fields["stop_string"], fields["text_offsets"]
    return pb.GenerateResponse(**fields)


def read_response(response: pb.GenerateResponse) -> Completion:
    return Completion(
        response.index,
        response.text,
        list(response.token_ids),
        list(map(_read_logprob, response.logprobs)),
        response.finish_reason or None,
        Usage(**_all_fields(response.usage)),
        SpeculationStats(**_all_fields(response.speculation)),
        response.reasoning,
        [ToolCall(**_all_fields(call)) for call in response.tool_calls],
        [Origin(**_all_fields(origin)) for origin in response.origins],
        list(map(_read_logprob, response.prompt_logprobs)),
    )


def _read_logprob(entry: pb.TokenLogprob) -> TokenLogprob:
    return TokenLogprob(
        entry.token_id,
        entry.token,
        entry.logprob if entry.HasField("logprob") else None,
        [Candidate(each.token_id, each.token, each.logprob) for each in entry.top],
        entry.rank or None,
    )


def _read_message(message: pb.Message) -> dict[str, Any]:
    calls = [
        {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
        for call in message.tool_calls
    ]
    return _fields(message) | {"content": message.content, "tool_calls": calls}


def _write_message(given: object) -> dict[str, Any]:
    message = parse(ChatMessage, given, InvalidRequestError)
    calls = [
        {
            "id": each.id,
            "name": each.function.name,
            "arguments": json.dumps(each.function.arguments),
        }
        for each in message.tool_calls or ()
    ]
    fields = message.model_dump(exclude={"reasoning_content"})
    return fields | {
        "tool_calls": calls,
        "reasoning": message.reasoning or message.reasoning_content,
    }


def _write_options(options: Options) -> dict[str, Any]:
    fields = options.model_dump(exclude_unset=True, by_alias=True, exclude={"response_format"})
    if options.response_format and options.response_format.type != "text":
        named = options.response_format.json_schema
        fields["structured_outputs"] = {"json": named.content} if named else {"json_object": True}
    if isinstance(options.tool_choice, Tool):
        fields["tool_name"] = fields.pop("tool_choice")["function"]["name"]
    if isinstance(options.tool_choice, AllowedTools):
        names = fields["allowed_tools"] = [each.name for each in options.callable_tools]
        # On the wire, an empty list is an unset one.
        fields["tool_choice"] = options.tool_choice.allowed_tools.mode if names else "none"
    if "structured_outputs" in fields:
        fields["structured_outputs"] = _encoding(fields["structured_outputs"], "json")
    functions = [tool.function.model_dump() for tool in options.tools]
    fields["tools"] = [_encoding(function, "parameters") for function in functions]
    return _encoding(fields, "chat_template_kwargs")


# JSON travels as text: a protobuf Struct would lose the order of a schema's keys, and its integers.
def _encoding(fields: dict[str, Any], name: str) -> dict[str, Any]:
    return fields if fields.get(name) is None else fields | {name: json.dumps(fields[name])}


def _decoding(fields: dict[str, Any], name: str) -> dict[str, Any]:
    return fields | {name: load_json(fields[name], name)} if name in fields else fields


def _fields(message: Message) -> dict[str, Any]:
    """Those that are set, with plain lists and dicts."""
    fields = {}
    for field, value in message.ListFields():
        container = dict if isinstance(value, Mapping) else list
        fields[field.name] = container(value) if field.is_repeated else value
    return fields


def _all_fields(message: Message) -> dict[str, Any]:
    return {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields}
