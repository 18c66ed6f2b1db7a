"""The requests that benchmarks/limits.py sends. Each is built only when its turn comes."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from specray.api import limits
from specray.api.proto import inference_pb2 as pb
from specray.api.schemas.optional import MAX_OPTIONAL
from specray.api.schemas.recursion import MAX_NAMES, MAX_REFERENCE_LEVELS
from specray.protocol.grammars import MAX_FORCED_BYTES

CONTEXT = 4096
# It shows only one tool's name, so that many tools still fit in the context.
TEMPLATE = (
    "{% if tools %}Call {{ tools[0].function.name }} within <tool_call>.{% endif %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}assistant: "
)
TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
USER = {"role": "user", "content": "Hi"}
Json = dict[str, Any]


class Call(NamedTuple):
    target: str  # a path, or the name of a gRPC method
    content: bytes


class Case(NamedTuple):
    name: str
    build: Callable[[], Call]
    is_past_limit: bool = False


def post(path: str, **body: Any) -> Call:
    return Call(path, json.dumps(body, separators=(",", ":")).encode())


def complete(**fields: Any) -> Call:
    return post(TEXT, **{"prompt": "Hi", "max_tokens": 8} | fields)


def chat(**fields: Any) -> Call:
    return post(CHAT, **{"messages": [USER], "max_tokens": 8} | fields)


def generate(method: str = "Generate", **fields: Any) -> Call:
    request = pb.GenerateRequest(**{"sampling": {"max_tokens": 8}} | fields)
    return Call(method, request.SerializeToString())


def follow(schema: Json) -> Call:
    return complete(structured_outputs={"json": schema})


def list_tools(schemas: list[Json], strict: bool = False) -> list[Json]:
    functions = (
        {"name": f"t{i}", "parameters": schema, "strict": strict}
        for i, schema in enumerate(schemas)
    )
    return [{"function": function} for function in functions]


def object_of(size: int, is_required: bool) -> Json:
    names = [f"{i:x}" for i in range(size)]
    properties = {name: {} for name in names}
    return {"type": "object", "properties": properties, "required": names * is_required}


def chain_of(size: int) -> Json:
    definitions = {f"d{i}": {"items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(size // 2 - 1)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{len(definitions)}": {}}}


def described(size: int, count: int) -> list[Json]:
    """Different schemas of `size` bytes in all."""
    return [{"description": f"{i:x<{size // count - 250}}"} for i in range(count)]


def dictating(size: int) -> Json:
    items = [{"type": "boolean"}, *[{"const": "x" * 96}] * (size // 100)]
    return {"type": "array", "prefixItems": items, "minItems": len(items), "items": False}


def costly(number: int) -> Json:
    """llguidance refuses it, and its closest rewrite is too large."""
    options = [{"required": [f"a{number}_{i}"], "not": {"required": [f"b{i}"]}} for i in range(9)]
    return {"allOf": [{"oneOf": options[i:] + options[:i]} for i in range(9)]}


def nested(depth: int) -> Call:
    lists = b"[" * (depth - 1) + b"]" * (depth - 1)
    return Call(TEXT, b'{"prompt":"Hi","metadata":%s}' % lists)


def agent_turns(count: int) -> list[Json]:
    code = 'if (a[0] == "b") { c(1, 2); }\n' * 20
    call = {"type": "tool_use", "id": "a", "name": "edit", "input": {"path": "a.c", "text": code}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": code}
    turn = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    return [USER, *turn * count]


def with_arguments(size: int) -> Call:
    arguments = json.dumps({"a": [[]] * (size // 40)})
    calls = [{"function": {"name": "f", "arguments": arguments}}] * 20
    return chat(messages=[USER, {"role": "assistant", "tool_calls": calls}, USER])


# Each limit, and a request of a given size in its unit, or of as many items as 16 MiB hold.
LIMITS: dict[str, tuple[int, Callable[[int], Call]]] = {
    "bytes": (limits.MAX_BODY_BYTES, lambda n: complete(user="a" * n)),
    "bytes, gRPC": (limits.MAX_BODY_BYTES, lambda n: generate(prompt="a" * n)),
    "items: lists": (limits.MAX_ITEMS, lambda n: complete(metadata=[[]] * (n // 2))),
    "items: chat": (
        limits.MAX_ITEMS,
        lambda n: chat(messages=[{"role": "assistant"}] * min(n // 3, 700_000)),
    ),
    "items: Responses": (
        limits.MAX_ITEMS,
        lambda n: post(RESPONSES, input=[USER] * min(n // 5, 500_000)),
    ),
    "items: Messages": (
        limits.MAX_ITEMS,
        lambda n: post(MESSAGES, messages=[USER] * min(n // 5, 500_000), max_tokens=8),
    ),
    "items: gRPC": (limits.MAX_ITEMS, lambda n: generate(messages=[{"role": "user"}] * (n // 3))),
    "items: arguments": (limits.MAX_ITEMS, with_arguments),
    "token ids": (limits.MAX_TOKEN_IDS, lambda n: complete(prompt=[100] * n)),
    "token ids, gRPC": (limits.MAX_TOKEN_IDS, lambda n: generate(prompt_token_ids=[100] * n)),
    "token ids, /detokenize": (
        limits.MAX_TOKEN_IDS,
        lambda n: post("/detokenize", tokens=[97] * n),
    ),
    "keys": (limits.MAX_KEYS, lambda n: complete(**{f"k{i}": 1 for i in range(n)})),
    "digits": (limits.MAX_DIGITS, lambda n: complete(metadata=[10**n] * 4000)),
    "nesting": (limits.MAX_NESTING, nested),
    "prompt": (CONTEXT, lambda n: complete(prompt="a" * n)),
    "prompts times n": (limits.MAX_CHOICES, lambda n: complete(prompt=["Hi"] * (n // 8), n=8)),
    "schema": (limits.MAX_GRAMMAR_BYTES, lambda n: follow({"enum": _words(n // 12)})),
    "regex": (
        limits.MAX_GRAMMAR_BYTES,
        lambda n: complete(structured_outputs={"regex": "|".join(_words(n // 9))}),
    ),
    "forced tools": (
        limits.MAX_GRAMMAR_BYTES,
        lambda n: chat(tools=list_tools(described(n, 200)), tool_choice="required"),
    ),
    "dictated text": (MAX_FORCED_BYTES, lambda n: follow(dictating(n))),
    "names": (MAX_NAMES, lambda n: follow(object_of(n, is_required=True))),
    "optional properties": (MAX_OPTIONAL, lambda n: follow(object_of(n, is_required=False))),
    "references": (MAX_REFERENCE_LEVELS, lambda n: follow(chain_of(n))),
    "tools": (1024, lambda n: chat(tools=list_tools([{}] * n))),
    "stop strings": (64, lambda n: complete(stop=[f"{i:x<1024}" for i in range(n)])),
    "logit_bias": (
        1024,
        lambda n: complete(logit_bias=dict.fromkeys(range(n), 1)),
    ),
    "stop_token_ids": (1024, lambda n: complete(stop_token_ids=[7] * n)),
}

_LONG = {"n": 32, "max_tokens": 400, "ignore_eos": True}
_PROMPT = "a" * (CONTEXT - 20)
# Bodies of very many items, all of which are to be refused.
CROWDED: dict[str, Callable[[], Call]] = {
    "500,000 floats as the prompt": lambda: complete(prompt=[0.5] * 500_000),
    "3 million prompts": lambda: complete(prompt=["a"] * 3_000_000),
    "8 million ids": lambda: complete(prompt=[1] * 8_000_000),
    "500,000 messages": lambda: chat(messages=[USER] * 500_000),
    "5 million lists in metadata": lambda: chat(metadata=[[]] * 5_000_000),
    "8,000 optional properties": lambda: follow(object_of(8000, is_required=False)),
}
LARGE: dict[str, Callable[[], Call]] = {
    "a million ids": lambda: complete(prompt=[200] * 1_000_000),
    "an agent's 5,000 turns": lambda: post(MESSAGES, messages=agent_turns(5000), max_tokens=8),
    "/tokenize": lambda: post("/tokenize", prompt="a" * 7 * CONTEXT),
    "1,000 prompts with one schema": lambda: complete(
        prompt=["Hi"] * 1000, max_tokens=1, structured_outputs={"json": described(250_000, 1)[0]}
    ),
    "30 costly strict tools": lambda: chat(tools=list_tools([*map(costly, range(30))], True)),
    "32 x 400 logprobs": lambda: complete(logprobs=20, **_LONG),
    "32 x 400 logprobs, chat": lambda: chat(logprobs=True, top_logprobs=20, **_LONG),
    "32 x 400 logprobs, gRPC": lambda: generate(prompt="Hi", sampling=_LONG | {"logprobs": 20}),
    "3,000 logprobs, Responses stream": lambda: post(
        RESPONSES, input="Hi", top_logprobs=20, max_output_tokens=3000, ignore_eos=True, stream=True
    ),
    "4 x prompt_logprobs": lambda: complete(prompt=_PROMPT, prompt_logprobs=20, n=4),
    "4 x echo, stream": lambda: complete(prompt=_PROMPT, echo=True, logprobs=20, n=4, stream=True),
    "prompt_logprobs, gRPC stream": lambda: generate(
        "GenerateStream", prompt=_PROMPT, prompt_logprobs=20
    ),
}


def list_cases() -> Iterator[Case]:
    """Refusals come first, since memory that a process has once had hides later growth."""
    for name, (limit, build) in LIMITS.items():
        yield Case(f"10 x {name}", partial(build, 10 * limit), is_past_limit=True)
    yield from (Case(name, build, is_past_limit=True) for name, build in CROWDED.items())
    for name, (limit, build) in LIMITS.items():
        yield Case(f"0.99 x {name}", partial(build, limit * 99 // 100))
    yield from (Case(name, build) for name, build in LARGE.items())


def _words(count: int) -> list[str]:
    return [f"{i:08}" for i in range(count)]
