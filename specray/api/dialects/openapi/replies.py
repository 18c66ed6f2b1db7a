"""The schemas of the replies, and of the data of their events."""

from dataclasses import fields

from specray.api.completion import SpeculationStats
from specray.api.dialects.openapi.schema import (
    BOOLEAN,
    INTEGER,
    NULL,
    NUMBER,
    OBJECT,
    STRING,
    Schema,
    any_of,
    array,
    enum,
    mapping,
    nullable,
    record,
    ref,
)

_SPECULATION = {"speculation": ref("SpeculationStats")}
_OUTPUT_COUNTS = "reasoning_tokens", "accepted_prediction_tokens", "rejected_prediction_tokens"
_LOGPROBS = array(ref("TokenLogprob"))


def describe_replies() -> dict[str, Schema]:
    """By the name of the component."""
    stats = _counts(*(field.name for field in fields(SpeculationStats)))
    return {"SpeculationStats": stats} | _openai() | _responses() | _anthropic() | _server()


def _counts(*names: str) -> Schema:
    return record(**dict.fromkeys(names, INTEGER))


def _openai() -> dict[str, Schema]:
    text = nullable(STRING)
    candidate = {"token": STRING, "logprob": NUMBER, "bytes": array(INTEGER)}
    ranked = record(logprob=NUMBER, rank=INTEGER, decoded_token=STRING)
    of_prompt = {"prompt_logprobs": array(nullable(mapping(ranked)))}
    origins = {"origins": array(record(text=STRING, source=STRING))}
    ending = {"index": INTEGER, "finish_reason": enum("stop", "length", "tool_calls", None)}

    of_text = record(
        tokens=array(STRING),
        text_offset=array(INTEGER),
        token_logprobs=array(nullable(NUMBER)),
        top_logprobs=array(nullable(mapping(NUMBER))),
    )
    text_choice = record(of_prompt | origins, text=STRING, logprobs=nullable(of_text), **ending)

    reasoning = {"reasoning": STRING, "reasoning_content": STRING}
    opening, role = {"id": STRING, "type": enum("function")}, {"role": enum("assistant")}
    call = record(**opening, function=record(name=STRING, arguments=STRING))
    more = record(opening, index=INTEGER, function=record({"name": STRING}, arguments=STRING))
    message = record(reasoning | {"tool_calls": array(call)}, **role, content=text)
    delta = record(reasoning | role | {"tool_calls": array(more)}, content=text)
    ending["logprobs"] = nullable(record(content=_LOGPROBS))

    def reply(kind: str, choice: Schema, optional: Schema, is_whole: bool) -> Schema:
        head = {"id": STRING, "object": enum(kind), "created": INTEGER, "model": STRING}
        head["choices"] = array(choice)
        if is_whole:
            return record(optional, **head, usage=ref("Usage"), **_SPECULATION)
        return record(optional | _SPECULATION | {"usage": nullable(ref("Usage"))}, **head)

    model = {"id": STRING, "object": enum("model"), "created": INTEGER, "owned_by": STRING}
    whole_choice = record(origins, message=message, **ending)
    chunk_choice = record(origins, delta=delta, **ending)
    return {
        "Error": record(error=ref("ErrorDetails")),
        "ErrorDetails": record(message=STRING, type=STRING, param=text, code=text),
        "Usage": record(
            **dict.fromkeys(("prompt_tokens", "completion_tokens", "total_tokens"), INTEGER),
            prompt_tokens_details=_counts("cached_tokens"),
            completion_tokens_details=_counts(*_OUTPUT_COUNTS),
        ),
        "TokenLogprob": record(**candidate, top_logprobs=array(record(**candidate))),
        "Completion": reply("text_completion", text_choice, {}, is_whole=True),
        "CompletionChunk": reply("text_completion", text_choice, {}, is_whole=False),
        "ChatCompletion": reply("chat.completion", whole_choice, of_prompt, is_whole=True),
        "ChatChunk": reply("chat.completion.chunk", chunk_choice, of_prompt, is_whole=False),
        "Model": record(**model, max_model_len=INTEGER),
        "Models": record(object=enum("list"), data=array(ref("Model"))),
        "Tokens": record(count=INTEGER, max_model_len=INTEGER, tokens=array(INTEGER)),
        "Text": record(prompt=STRING),
    }


def _responses() -> dict[str, Schema]:
    item = {"id": STRING, "status": enum("in_progress", "completed", "incomplete")}
    thought = record(type=enum("reasoning_text"), text=STRING)
    text = record(type=enum("output_text"), text=STRING, annotations=enum([]), logprobs=_LOGPROBS)
    call = {"name": STRING, "arguments": STRING}
    output = any_of(
        record(type=enum("message"), **item, role=enum("assistant"), content=array(text)),
        record(type=enum("reasoning"), **item, summary=enum([]), content=array(thought)),
        record({"namespace": STRING}, type=enum("function_call"), **item, call_id=STRING, **call),
    )
    usage = record(
        **dict.fromkeys(("input_tokens", "output_tokens", "total_tokens"), INTEGER),
        input_tokens_details=_counts("cached_tokens", "cache_write_tokens"),
        output_tokens_details=_counts(*_OUTPUT_COUNTS),
    )
    repeated = ["instructions", "tools", "tool_choice", "parallel_tool_calls", "text", "reasoning"]
    repeated += ["max_output_tokens", "temperature", "top_p", "top_logprobs", "metadata"]
    response = record(
        _SPECULATION,
        id=STRING,
        object=enum("response"),
        created_at=INTEGER,
        completed_at=nullable(INTEGER),
        model=STRING,
        status=enum("in_progress", "completed", "incomplete", "failed"),
        output=array(ref("ResponseItem")),
        usage=nullable(usage),
        error=nullable(record(code=STRING, message=STRING)),
        incomplete_details=nullable(record(reason=enum("max_output_tokens"))),
        store=enum(False),
        background=enum(False),
        previous_response_id=NULL,
        truncation=enum("disabled"),
        **{name: ref(f"ResponsesBody/properties/{name}") for name in repeated},
    )

    def events(names: str, /, **content: Schema) -> Schema:
        types = (f"response.{name}" for name in names.split())
        return record(type=enum(*types), sequence_number=INTEGER, **content)

    in_item = {"item_id": STRING, "output_index": INTEGER}
    in_part = in_item | {"content_index": INTEGER}
    cause = {"code": STRING, "message": STRING, "param": nullable(STRING)}
    event = any_of(
        events("created in_progress completed incomplete failed", response=ref("Response")),
        events(
            "output_item.added output_item.done", output_index=INTEGER, item=ref("ResponseItem")
        ),
        events("content_part.added content_part.done", **in_part, part=any_of(text, thought)),
        events("output_text.delta", **in_part, delta=STRING, logprobs=_LOGPROBS),
        events("output_text.done", **in_part, text=STRING, logprobs=_LOGPROBS),
        events("reasoning_text.delta", **in_part, delta=STRING),
        events("reasoning_text.done", **in_part, text=STRING),
        events("function_call_arguments.delta", **in_item, delta=STRING),
        events("function_call_arguments.done", **in_item, **call),
        record(type=enum("error"), sequence_number=INTEGER, **cause, error=ref("ErrorDetails")),
    )
    return {"Response": response, "ResponseItem": output, "ResponseEvent": event}


def _anthropic() -> dict[str, Schema]:
    block = any_of(
        record(type=enum("text"), text=STRING),
        record(type=enum("thinking"), thinking=STRING, signature=STRING),
        record(type=enum("tool_use"), id=STRING, name=STRING, input=OBJECT),
    )
    reasons = ["end_turn", "stop_sequence", "tool_use", "max_tokens"]
    reasons += ["model_context_window_exceeded", "schema_enforcement_failed"]
    ending = {"stop_reason": enum(*reasons, None), "stop_sequence": nullable(STRING)}
    usage = record(
        {"output_tokens_details": _counts("thinking_tokens")},
        **dict.fromkeys(("input_tokens", "output_tokens"), INTEGER),
        **dict.fromkeys(("cache_creation_input_tokens", "cache_read_input_tokens"), INTEGER),
    )
    head = {"id": STRING, "type": enum("message"), "role": enum("assistant"), "model": STRING}
    delta = any_of(
        record(type=enum("text_delta"), text=STRING),
        record(type=enum("thinking_delta"), thinking=STRING),
        record(type=enum("signature_delta"), signature=STRING),
        record(type=enum("input_json_delta"), partial_json=STRING),
    )
    cause = record({"details": record(error_code=STRING)}, type=STRING, message=STRING)
    return {
        "Message": record(_SPECULATION, **head, content=array(block), **ending, usage=usage),
        "MessageEvent": any_of(
            record(type=enum("message_start"), message=ref("Message")),
            record(type=enum("content_block_start"), index=INTEGER, content_block=block),
            record(type=enum("content_block_delta"), index=INTEGER, delta=delta),
            record(type=enum("content_block_stop"), index=INTEGER),
            record(type=enum("message_delta"), delta=record(**ending), usage=usage, **_SPECULATION),
            record(type=enum("message_stop")),
            ref("AnthropicError"),
        ),
        "TokenCount": _counts("input_tokens"),
        "AnthropicError": record(type=enum("error"), error=cause),
    }


def _server() -> dict[str, Schema]:
    curve = record(
        sizes=array(INTEGER), seconds=array(NUMBER), per_context_token=NUMBER, staircase=BOOLEAN
    )
    counts = ["max_model_len", "running", "waiting", "kv_cache_tokens", "kv_cache_tokens_used"]
    replica = record(
        replica=STRING,
        **dict.fromkeys([*counts, "target_passes", "draft_requests"], INTEGER),
        proposers=array(STRING),
        resting=mapping(STRING),
        fallbacks=array(STRING),
        costs=record(
            verify=curve, draft=nullable(curve), per_pair=mapping(NUMBER), later_pass_share=NUMBER
        ),
        verify_s=NUMBER,
        draft_s=NUMBER,
    )
    worker = record(
        role=enum("router", "target", "draft"),
        replica=STRING,
        node=nullable(STRING),
        pid=nullable(INTEGER),
        state=STRING,
    )
    tuning = record(
        num_speculative_tokens=any_of(INTEGER, enum("auto")),
        proposers=array(STRING),
        max_step_ms=nullable(NUMBER),
        profiles=mapping(OBJECT),
        refusal=nullable(STRING),
    )
    return {
        "Status": record(
            model=STRING,
            models=array(STRING),
            speculative_model=nullable(STRING),
            tuning=tuning,
            ready=BOOLEAN,
            requests=INTEGER,
            replicas=array(replica),
            workers=array(worker),
        ),
        "Health": record(ready=BOOLEAN),
        "Version": record(version=STRING),
    }
