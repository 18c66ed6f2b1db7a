"""Between protobuf messages and the package's own types, for both server and client."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from google.protobuf.message import Message

from specray.api.backend import Query
from specray.api.completion import Candidate, Completion, SpeculationStats, TokenLogprob, Usage
from specray.api.params import ChatMessage, Hints, Prompt, SamplingParams, SpeculationParams
from specray.api.proto import inference_pb2 as pb
from specray.errors import InvalidRequestError
from specray.validation import parse


def read_request(request: pb.GenerateRequest, streams: bool) -> Query:
    fields = _fields(request)
    given = fields.keys() & {"prompt", "messages", "prompt_token_ids"}
    if len(given) != 1:
        raise InvalidRequestError(
            f"set exactly one of prompt, messages and prompt_token_ids, not {len(given)}"
        )
    messages = [
        parse(ChatMessage, {"role": each.role, "content": each.content}, InvalidRequestError)
        for each in request.messages
    ]
    conversation = [message.model_dump(exclude_none=True) for message in messages]
    token_ids = list(request.prompt_token_ids)
    prompt: Prompt = conversation or token_ids or request.prompt
    speculation = _fields(request.speculation)
    if speculation.pop("auto_num_tokens", False):
        speculation["num_tokens"] = "auto"
    return Query(
        request.model or None,
        [prompt],
        parse(SamplingParams, _fields(request.sampling), InvalidRequestError),
        parse(SpeculationParams, speculation, InvalidRequestError),
        parse(Hints, {name: fields.get(name) for name in Hints.model_fields}, InvalidRequestError),
        streams,
    )


def write_request(
    prompt: Prompt,
    sampling: SamplingParams | None,
    speculation: SpeculationParams | None,
    **fields: Any,
) -> pb.GenerateRequest:
    if isinstance(prompt, str):
        fields["prompt"] = prompt
    else:
        is_chat = prompt and isinstance(prompt[0], Mapping)
        fields["messages" if is_chat else "prompt_token_ids"] = prompt
    if sampling:
        fields["sampling"] = sampling.model_dump(exclude_none=True)
    if speculation:
        settings = fields["speculation"] = speculation.model_dump(exclude_none=True)
        if speculation.num_tokens == "auto":
            settings["auto_num_tokens"] = bool(settings.pop("num_tokens"))
        if speculation.proposers == ():  # on the wire, an empty list is an unset one
            settings["enabled"] = False
    return pb.GenerateRequest(**fields)


def write_response(completion: Completion) -> pb.GenerateResponse:
    return pb.GenerateResponse(**asdict(completion))


def read_response(response: pb.GenerateResponse) -> Completion:
    usage, stats = response.usage, response.speculation
    logprobs = [
        TokenLogprob(
            entry.token_id,
            entry.token,
            entry.logprob,
            [Candidate(each.token_id, each.token, each.logprob) for each in entry.top],
        )
        for entry in response.logprobs
    ]
    return Completion(
        response.index,
        response.text,
        list(response.token_ids),
        logprobs,
        response.finish_reason or None,
        Usage(**{field.name: getattr(usage, field.name) for field in usage.DESCRIPTOR.fields}),
        SpeculationStats(stats.target_steps, stats.drafted_tokens, stats.accepted_tokens),
    )


def _fields(message: Message) -> dict[str, Any]:
    """Those that are set, with plain lists and dicts."""
    return {
        field.name: (dict if isinstance(value, Mapping) else list)(value)
        if field.is_repeated
        else value
        for field, value in message.ListFields()
    }
