"""The OpenAPI description. FastAPI's own has no bodies, since the routes read those themselves."""

from importlib.metadata import version
from typing import NamedTuple

from fastapi import FastAPI

from specray import errors
from specray.api.dialects.http_errors import ANTHROPIC_PATH
from specray.api.dialects.openapi.replies import describe_replies
from specray.api.dialects.openapi.requests import describe_requests
from specray.api.dialects.openapi.schema import INTEGER, OBJECT, STRING, Schema, any_of, enum, ref

_ABOUT = (
    "In a request, a null is an absent field, and an unknown key is refused unless it cannot "
    "change the answer. A request that fits its schema can still get a 400: for its size, for "
    "fields that contradict each other, or for what the model cannot do. Replies may gain fields. "
    "The key is needed only if the server has one."
)
_EVENTS = "With `stream`, server-sent events. The stream's schema is that of each event's `data`."
_ERRORS = {
    errors.InvalidRequestError: "A bad or unsupported field, or a limit.",
    errors.UnauthenticatedError: "A missing or wrong key.",
    errors.UnknownModelError: "An unknown model.",
    errors.TooLargeError: "A request that is too large.",
    errors.OverloadedError: "A full queue.",
    errors.SpecrayError: "A fault in the server.",
    errors.UnavailableError: "No replica could answer. Sending it again may work.",
}
_REQUEST_ID = {
    "description": "The request's id in the log. One is made if the request has none.",
    "schema": STRING,
}
_RETRY_AFTER = {"Retry-After": {"description": "In seconds.", "schema": INTEGER}}
_ERROR_HEADERS = {
    401: {"WWW-Authenticate": {"schema": enum("Bearer")}},
    429: _RETRY_AFTER,
    503: _RETRY_AFTER,
}


class _Operation(NamedTuple):
    id: str
    summary: str
    reply: Schema
    body: str | None = None  # the name of its schema; a route with a body takes POST
    event: Schema | None = None
    needs_key: bool = True
    media_type: str = "application/json"


def _chunks(name: str) -> Schema:
    return any_of(ref(name), ref("Error"), enum("[DONE]"))


_OPERATIONS = {
    "/v1/completions": _Operation(
        "createCompletion",
        "Continue a prompt",
        ref("Completion"),
        "CompletionBody",
        _chunks("CompletionChunk"),
    ),
    "/v1/chat/completions": _Operation(
        "createChatCompletion",
        "Answer a conversation",
        ref("ChatCompletion"),
        "ChatBody",
        _chunks("ChatChunk"),
    ),
    "/v1/responses": _Operation(
        "createResponse",
        "Answer in the format of OpenAI's Responses",
        ref("Response"),
        "ResponsesBody",
        ref("ResponseEvent"),
    ),
    "/v1/messages": _Operation(
        "createMessage",
        "Answer in the format of Anthropic's Messages",
        ref("Message"),
        "AnthropicMessagesBody",
        ref("MessageEvent"),
    ),
    "/v1/messages/count_tokens": _Operation(
        "countTokens",
        "Count the tokens of a Messages request",
        ref("TokenCount"),
        "AnthropicCountBody",
    ),
    "/tokenize": _Operation("tokenize", "Turn text into tokens", ref("Tokens"), "TokenizeBody"),
    "/detokenize": _Operation("detokenize", "Turn tokens into text", ref("Text"), "DetokenizeBody"),
    "/v1/models": _Operation("listModels", "The model's names and profiles", ref("Models")),
    "/v1/models/{name}": _Operation("getModel", "One name or profile", ref("Model")),
    "/status": _Operation("getStatus", "The replicas and their processes", ref("Status")),
    "/health": _Operation("getHealth", "Whether it can serve", ref("Health"), needs_key=False),
    "/version": _Operation("getVersion", "specray's version", ref("Version"), needs_key=False),
    "/metrics": _Operation(
        "getMetrics", "Metrics for Prometheus", STRING, needs_key=False, media_type="text/plain"
    ),
    "/openapi.json": _Operation("getDescription", "This description", OBJECT, needs_key=False),
    "/": _Operation(
        "getPage", "A page for browsers", STRING, needs_key=False, media_type="text/html"
    ),
}


def describe(app: FastAPI) -> Schema:
    """An OpenAPI 3.1 document. The files that the page loads are no part of it."""
    served = {*app.openapi()["paths"], *(getattr(route, "path", None) for route in app.routes)}
    return {
        "openapi": "3.1.0",
        "info": {"title": "specray", "version": version("specray"), "description": _ABOUT},
        "paths": {
            path: {"post" if operation.body else "get": _describe_operation(path, operation)}
            for path, operation in _OPERATIONS.items()
            if path in served
        },
        "security": [{"bearer": []}, {"apiKey": []}],
        "components": {
            "schemas": describe_requests() | describe_replies(),
            "securitySchemes": {
                "bearer": {"type": "http", "scheme": "bearer"},
                "apiKey": {"type": "apiKey", "in": "header", "name": "x-api-key"},
            },
            "parameters": {"RequestId": {"name": "X-Request-Id", "in": "header", **_REQUEST_ID}},
            "headers": {"RequestId": _REQUEST_ID},
        },
    }


def _describe_operation(path: str, operation: _Operation) -> Schema:
    parameters: list[Schema] = [{"$ref": "#/components/parameters/RequestId"}]
    responses = {"200": _response("The reply.", operation.reply, operation.media_type)}
    described: Schema = {"operationId": operation.id, "summary": operation.summary}
    statuses = {401, 500} if operation.needs_key else {500}
    if operation.body:
        content = {"application/json": {"schema": ref(operation.body)}}
        described["requestBody"] = {"required": True, "content": content}
        statuses |= {400, 404, 413, 429}
    if operation.event:
        responses["200"]["description"] += f" {_EVENTS}"
        responses["200"]["content"]["text/event-stream"] = {"schema": operation.event}
        statuses.add(503)
    if "{name}" in path:
        parameters.append({"name": "name", "in": "path", "required": True, "schema": STRING})
        statuses.add(404)
    if not operation.needs_key:
        described["security"] = []
    if path == "/health":
        responses["503"] = _response("No request can be served.", operation.reply)
    body = ref("AnthropicError" if path.startswith(ANTHROPIC_PATH) else "Error")
    for error, cause in _ERRORS.items():
        if (status := error.http_status) in statuses:
            responses[str(status)] = _response(cause, body)
            responses[str(status)]["headers"] |= _ERROR_HEADERS.get(status, {})
    return described | {"parameters": parameters, "responses": responses}


def _response(description: str, schema: Schema, media_type: str = "application/json") -> Schema:
    return {
        "description": description,
        "headers": {"X-Request-Id": {"$ref": "#/components/headers/RequestId"}},
        "content": {media_type: {"schema": schema}},
    }
