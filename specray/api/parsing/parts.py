"""Collects the parts of an answer as a parser finds them."""

import itertools
import json
import secrets
import string
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from specray.api.completion import Delta, ToolCall
from specray.api.limits import is_too_deep
from specray.api.parsing.reader import EndOfTextError, FormatError, Reader
from specray.api.parsing.stops import StopFinder
from specray.api.schemas import Schema
from specray.errors import InvalidRequestError

_ID_LENGTH = 9  # Mistral's templates take nothing but nine letters and digits


class CallableTool(NamedTuple):
    name: str
    parameters: dict[str, Any]  # the schema as given, which tells the types of untyped values
    schema: Schema | None = None  # if the arguments must fit: the tool is strict, or forced


class Parts:
    def __init__(
        self,
        reader: Reader,
        tools: Mapping[str, CallableTool],
        max_calls: int | None,
        stops: StopFinder,
    ) -> None:
        self.num_calls = 0
        self.is_reasoning = False
        self.may_stop = True
        self._reader = reader
        self._tools = tools
        self._max_calls = max_calls
        self._stops = stops
        self._deltas: list[Delta] = []
        self._calls: list[ToolCall] = []
        self._call = Delta("call", "")  # the one that is being read
        self._arguments: list[str] = []

    def take(self) -> tuple[list[Delta], list[ToolCall]]:
        """What is new since the last call, with one delta for each part."""
        groups = itertools.groupby(self._deltas, lambda delta: delta._replace(text=""))
        deltas = [part._replace(text="".join(d.text for d in group)) for part, group in groups]
        calls, self._deltas, self._calls = self._calls, [], []
        return deltas, calls

    def add_text(self, text: str) -> None:
        if text := self._stops.feed(text, self.may_stop):
            self._deltas.append(Delta("text", text))

    def end_text(self) -> None:
        if text := self._stops.flush():
            self._deltas.append(Delta("text", text))

    def add_reasoning(self, text: str) -> None:
        self._add(Delta("reasoning", text))

    @contextmanager
    def calls_or_text(self) -> Iterator[None]:
        """What the block consumes after its last complete call is text, if the block fails.

        Half a call is dropped instead if a length limit has cut it off.
        """
        self._reader.take_recorded()
        try:
            yield
        except (FormatError, EndOfTextError) as error:
            if isinstance(error, EndOfTextError) and self._reader.is_cut:
                raise
            self.add_text(self._reader.take_recorded())

    def check_name(self, name: str) -> None:
        if name not in self._tools:
            raise FormatError

    def open_call(self, name: str) -> CallableTool:
        """Starts the arguments with their `{`. Raises if the request lists no such tool."""
        self.check_name(name)
        characters = string.ascii_letters + string.digits
        call_id = "".join(secrets.choice(characters) for _ in range(_ID_LENGTH))
        self._call, self._arguments = Delta("call", "", call_id, name), []
        self.add_arguments("{")
        return self._tools[name]

    def add_arguments(self, text: str) -> None:
        """More of the JSON between the arguments' braces."""
        self._arguments.append(text)
        if self.num_calls != self._max_calls:
            self._add(self._call._replace(text=text))

    def close_call(self) -> None:
        """Only a valid call gets its `}`, so no client can take a broken one as whole."""
        name, arguments = self._call.name, "".join(self._arguments) + "}"
        try:
            value = json.loads(arguments, parse_constant=int)  # which refuses NaN and Infinity
        except (ValueError, RecursionError):
            raise FormatError from None
        if is_too_deep(value):
            raise FormatError
        self._reader.take_recorded()
        if self.num_calls == self._max_calls or self._stops.found:
            return
        schema = self._tools[name].schema
        if schema and (violation := schema.find_violation(arguments)):
            raise InvalidRequestError(
                f"the model's call of {name} breaks the tool's schema: {violation}", param="tools"
            )
        self.add_arguments("}")
        self._calls.append(ToolCall(self.num_calls, self._call.call_id, name, arguments))
        self.num_calls += 1

    def _add(self, delta: Delta) -> None:
        if delta.text and not self._stops.found:
            self.end_text()  # a stop string does not span two parts
            self._deltas.append(delta)
