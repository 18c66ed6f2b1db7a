"""Splits an answer's text into reasoning, content and tool calls, as it arrives."""

import contextlib
from collections.abc import Sequence

from specray.api.chat_format import ChatFormat
from specray.api.parsing.parts import Parts
from specray.api.parsing.reader import EndOfTextError, Reader, Reading
from specray.api.parsing.stops import StopFinder
from specray.api.reasoning_formats import HARMONY
from specray.api.tool_formats.base import ToolFormat
from specray.api.tool_formats.harmony import Harmony, read_body


class ChatParser:
    """What it finds is in `parts`. What is not a valid call of a listed tool stays content."""

    def __init__(self, chat_format: ChatFormat, stops: StopFinder) -> None:
        self._format = chat_format
        self._reader = Reader()
        self.parts = Parts(self._reader, chat_format.tools, chat_format.max_calls, stops)
        is_harmony = chat_format.reasoning is HARMONY
        self._reading = self._read_messages() if is_harmony else self._read_reply()

    def feed(self, text: str) -> None:
        self._reader.add(text)
        next(self._reading)

    def end(self, is_cut: bool) -> None:
        """`is_cut` says that a length limit ended the text."""
        self._reader.has_ended, self._reader.is_cut = True, is_cut
        with contextlib.suppress(EndOfTextError):
            next(self._reading)
        self.parts.end_text()

    def _read_messages(self) -> Reading[None]:
        if self._format.start != "reply":
            yield from read_body(self._reader, self.parts, self._format.start == "reasoning")
        while True:
            yield from Harmony().read_calls(self._reader, self.parts)

    def _read_reply(self) -> Reading[None]:
        reader, parts = self._reader, self.parts
        reasoning, calls, start = self._format.reasoning, self._format.calls, self._format.start
        may_reason = reasoning and start == "reply" and self._format.may_reason
        if reasoning and may_reason and (yield from self._opens([reasoning.opening])):
            yield from reader.expect(reasoning.opening)
            start = "reasoning"
        if reasoning and start == "reasoning":
            parts.is_reasoning = True
            yield from reader.through([reasoning.closing], parts.add_reasoning)
            parts.is_reasoning = False
            yield from reader.skip_space()
        if calls:
            yield from self._read_answer(calls)
        yield from reader.until([], parts.add_text)

    def _read_answer(self, calls: ToolFormat) -> Reading[None]:
        """Returns where no more calls can come."""
        reader, parts = self._reader, self.parts
        while True:
            while (yield from self._opens(calls.openings)):
                if not (yield from self._read_calls(calls)):
                    break
            if self._format.has_format or not calls.follows_text:
                return
            yield from reader.until(calls.openings, parts.add_text)

    def _read_calls(self, calls: ToolFormat) -> Reading[bool]:
        """Returns whether they were valid."""
        reader = self._reader
        with self.parts.calls_or_text():
            yield from reader.skip_space()
            yield from calls.read_calls(reader, self.parts)
            yield from reader.skip_space()
            while (yield from reader.accept(*calls.trailers)):
                yield from reader.skip_space()
            return True
        return False

    def _opens(self, markers: Sequence[str]) -> Reading[bool]:
        """Whether whitespace and a marker come next. Both stay unread."""
        space = yield from self._reader.skip_space()
        try:
            found = yield from self._reader.sees(*markers)
        except EndOfTextError:
            self.parts.add_text(space)
            raise
        self._reader.unread(space)
        return bool(found)
