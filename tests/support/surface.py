"""Reads the public surface from the product, as lines of text: one for each promise."""

import dataclasses
import inspect
from importlib import import_module

import pydantic
import typer
from google.protobuf.descriptor_pb2 import FieldDescriptorProto

import specray
from specray.api.dialects.app import build_routes
from specray.api.dialects.openai import requests
from specray.api.proto import inference_pb2
from specray.cli import app
from specray.config import CommandConfig, EngineConfig, Profile, ServeConfig


def _parameters(owner, function):
    """Positional ones by their place, so that only an addition at the end is allowed."""
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.name != "self":
            where = {each.KEYWORD_ONLY: "keyword", each.VAR_KEYWORD: "**"}.get(each.kind, place)
            default = "" if each.default is each.empty else f"={each.default!r}"
            yield f"{owner}({where}: {each.name}{default})"


def _fields(owner, model, inherited=()):
    for name, field in model.model_fields.items():
        if name not in inherited:
            default = field.get_default(call_default_factory=True)
            if isinstance(default, pydantic.BaseModel):
                default = {}
            yield f"{owner}.{name}" + ("" if field.is_required() else f"={default!r}")


def python():
    for name in specray.__all__:
        value = getattr(specray, name)
        yield name
        if issubclass(value, pydantic.BaseModel):
            yield from _fields(name, value)
        elif dataclasses.is_dataclass(value):
            yield from _parameters(name, value)
        elif not issubclass(value, Exception):
            yield from _parameters(name, value)
            for method, function in inspect.getmembers(value, inspect.isfunction):
                if not method.startswith("_") or method.endswith(("enter__", "exit__")):
                    awaited = inspect.iscoroutinefunction(function)
                    awaited |= inspect.isasyncgenfunction(function)
                    yield f"{'async ' * awaited}{name}.{method}"
                    if not method.startswith("_"):
                        yield from _parameters(f"{name}.{method}", function)
    parts = import_module(specray.Completion.__module__)
    for name in ("Usage", "SpeculationStats", "TokenLogprob", "Candidate", "ToolCall", "Origin"):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(getattr(parts, name)))


def config():
    yield from _fields("engine", EngineConfig)
    yield from _fields("server", ServeConfig, EngineConfig.model_fields)
    yield from _fields("command", CommandConfig, ServeConfig.model_fields)
    yield from _fields("profile", Profile)


def commands():
    for name, command in typer.main.get_command(app).commands.items():
        for place, each in enumerate(command.params):
            default = "" if each.default is None else f"={each.default}"
            if each.param_type_name == "argument":
                yield f"{name} {place}: {each.name}{default}" + " (required)" * each.required
            else:
                yield from (f"{name} {flag}{default}" for flag in each.opts + each.secondary_opts)


def http(backend):
    for path, methods in build_routes(backend).openapi()["paths"].items():
        yield from (f"{method.upper()} {path}" for method in methods)
    common = requests.GenerationBody.model_fields
    yield from _fields("generation", requests.GenerationBody)
    yield from _fields("completions", requests.CompletionBody, common.keys() - {"max_tokens"})
    yield from _fields("chat", requests.ChatBody, common)
    yield from _fields("stream_options", requests.StreamOptions)
    yield from _fields("tokenize", requests.TokenizeBody)
    yield from _fields("detokenize", requests.DetokenizeBody)


def proto():
    for service in inference_pb2.DESCRIPTOR.services_by_name.values():
        for each in service.methods:
            result = "stream " * each.server_streaming + each.output_type.name
            yield f"{each.full_name}({each.input_type.name}) -> {result}"
    for message in inference_pb2.DESCRIPTOR.message_types_by_name.values():
        for field in message.fields:
            kind = FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
            kind = field.message_type.name if field.message_type else kind
            label = "repeated " if field.is_repeated else "optional " * field.has_presence
            yield f"{message.name}.{field.name} = {field.number}: {label}{kind}"


def metrics(server):
    """With all labels of each: a further one would change what a query returns."""
    return {f"{each.name}{{{','.join(sorted(each.labels))}}}" for each in server.samples()}


def status(server):
    body = server.status()
    yield from body
    for name in ("replicas", "workers"):
        yield from (f"{name}[].{key}" for key in body[name][0])
