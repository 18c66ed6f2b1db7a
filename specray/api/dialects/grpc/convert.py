"""Between protobuf messages and the package's own types, for both server and client."""

import json
from collections.abc import Iterable, Mapping, Sequence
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
    join,
)
from specray.api.dialects.grpc.limits import check_items
from specray.api.json_input import counting_together, load_json
from specray.api.messages import ChatMessage
from specray.api.options import AllowedTools, Options, Tool
from specray.api.params import Prompt, SamplingParams, SpeculationParams
from specray.api.proto import inference_pb2 as pb
from specray.api.query import Query
from specray.errors import InvalidRequestError
from specray.validation import parse

PromptRequest = pb.GenerateRequest | pb.TokenizeRequest
_SLICE_LEN = 1 << 16


def read_list(values: Sequence[Any]) -> list[Any]:
    """A repeated field. Other threads run between its slices."""
    items: list[Any] = []
    for start in range(0, len(values), _SLICE_LEN):
        items += values[start : start + _SLICE_LEN]
    return items


def read_request(request: pb.GenerateRequest, streams: bool) -> Query:
    check_items(request)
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
    fields = _fields(request, skipped=("messages", "prompt_token_ids"))
    given = {name: value for name, value in fields.items() if name in Options.model_fields}
    with counting_together():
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


def write_response(pieces: Iterable[Completion]) -> pb.GenerateResponse:
    """All choices that the pieces belong to, the first one outermost."""
    first, *others = join(pieces)
    response = pb.GenerateResponse()
    _write_choice(response, first)
    for choice in others:
        _write_choice(response.more_choices.add(), choice)
    return response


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


def _write_choice(response: pb.GenerateResponse, choice: Completion) -> None:
    """In place and item by item, since one call that took all would hold the GIL throughout."""
    response.index, response.finish_reason = choice.index, choice.finish_reason or ""
    response.text, response.reasoning = choice.text, choice.reasoning
    response.token_ids.extend(choice.token_ids)
    response.usage.CopyFrom(pb.Usage(**asdict(choice.usage)))
    response.speculation.CopyFrom(pb.SpeculationStats(**asdict(choice.speculation)))
    for call in choice.tool_calls:
        response.tool_calls.add(**asdict(call))
    for origin in choice.origins:
        response.origins.add(**asdict(origin))
    for entry in choice.logprobs:
        _write_logprob(response.logprobs.add(), entry)
    for entry in choice.prompt_logprobs:
        _write_logprob(response.prompt_logprobs.add(), entry)


def _write_logprob(message: pb.TokenLogprob, entry: TokenLogprob) -> None:
    message.token_id, message.token = entry.token_id, entry.token
    if entry.logprob is not None:
        message.logprob = entry.logprob
    if entry.rank is not None:
        message.rank = entry.rank
    for each in entry.top:
        message.top.add(token_id=each.token_id, token=each.token, logprob=each.logprob)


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
    return _fields(message) | {"content": message.content, "tool_calls": calls or None}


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


def _fields(message: Message, skipped: Sequence[str] = ()) -> dict[str, Any]:
    """Those that are set, with plain lists and dicts."""
    fields = {}
    for field, value in message.ListFields():
        if field.name not in skipped:
            read = dict if isinstance(value, Mapping) else read_list
            fields[field.name] = read(value) if field.is_repeated else value
    return fields


def _all_fields(message: Message) -> dict[str, Any]:
    return {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields}
