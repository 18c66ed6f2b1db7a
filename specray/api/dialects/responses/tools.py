"""A request's tools and its choice among them, and their forms in chat."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Literal

from pydantic import FailFast, Field

from specray.api.body import Body
from specray.api.dialects.http import Json
from specray.api.dialects.responses.kinds import by_type
from specray.api.options import Function


def qualify(namespace: str | None, name: str) -> str:
    """The model knows a function in a namespace by this name."""
    return f"{namespace}.{name}" if namespace else name


class _FunctionTool(Function):
    """Without `strict` it is not strict, as in chat, so that both give the same answer."""

    # These matter only to tools that OpenAI hosts.
    ignored_keys = frozenset({"allowed_callers", "defer_loading", "output_schema"})

    type: Literal["function"]


class _Namespace(Body):
    type: Literal["namespace"]
    name: str = Field(pattern=r"^[\w.:-]{1,128}$")
    description: str = ""
    tools: Annotated[
        list[Annotated[_FunctionTool, by_type({"function": _FunctionTool}, "function")]], FailFast()
    ]


Tool = Annotated[
    _FunctionTool | _Namespace,
    by_type({"function": _FunctionTool, "namespace": _Namespace}, default="function"),
]


def list_functions(tools: Iterable[Tool]) -> Iterator[tuple[str | None, Function]]:
    """Each function after its namespace."""
    for tool in tools:
        if isinstance(tool, _Namespace):
            yield from ((tool.name, function) for function in tool.tools)
        else:
            yield None, tool


def to_chat_tools(tools: Iterable[Tool]) -> list[Json]:
    return [
        {"function": each.model_dump(exclude={"type"}) | {"name": qualify(namespace, each.name)}}
        for namespace, each in list_functions(tools)
    ]


class NamedFunction(Body):
    # Some clients list whole tools as the allowed ones.
    ignored_keys = frozenset(Function.model_fields)

    type: Literal["function"]
    name: str
    namespace: str | None = None

    def to_chat(self) -> Json:
        return {"type": "function", "function": {"name": qualify(self.namespace, self.name)}}


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[Annotated[NamedFunction, by_type({"function": NamedFunction})]] = Field(
        max_length=1024, fail_fast=True
    )

    def to_chat(self) -> Json:
        allowed = {"mode": self.mode, "tools": [tool.to_chat() for tool in self.tools]}
        return {"type": "allowed_tools", "allowed_tools": allowed}
