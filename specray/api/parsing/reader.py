"""Lets a parser be written as if it had the whole text, though the text comes in pieces.

A parser is a generator that calls these methods with `yield from`, and is suspended when it needs
more text. Only whitespace is read again, so the time is linear. No result depends on the cuts.
"""

import functools
import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeAlias, TypeVar

from specray.api.parsing.stops import start_of_partial

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]
_SPACE = re.compile(r"\s*")


class EndOfTextError(Exception):
    """A parser needed more text than there will be."""


class FormatError(Exception):
    """The text is not what the format has at this place."""


class Reader:
    def __init__(self) -> None:
        self.has_ended = False
        self.is_cut = False  # a length limit ended the text
        self._text = ""
        self._at = 0
        self._recorded: list[str] = []

    def add(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def take_recorded(self) -> str:
        """All that has been consumed since the last call."""
        recorded, self._recorded = "".join(self._recorded), []
        return recorded

    def peek(self) -> Reading[str]:
        """The next character, which stays unread."""
        while self._at == len(self._text):
            yield from self._wait()
        return self._text[self._at]

    def consume(self, length: int) -> str:
        """Text that `peek` or `sees` has shown to be there."""
        text = self._text[self._at : self._at + length]
        self._at += len(text)
        self._recorded.append(text)
        return text

    def unread(self, text: str) -> None:
        """Takes back the text that was consumed last."""
        if len(text) <= self._at:
            self._at -= len(text)
        else:
            self._text, self._at = text + self._text[self._at :], 0

    def sees(self, *markers: str) -> Reading[str]:
        """The marker that comes next and stays unread, or "". No marker may begin with another."""
        while True:
            ahead = self._text[self._at : self._at + max(map(len, markers), default=0)]
            if found := next(filter(ahead.startswith, markers), ""):
                return found
            if not any(marker.startswith(ahead) for marker in markers):
                return ""
            if self.has_ended and not self.is_cut:
                return ""
            yield from self._wait()

    def accept(self, *markers: str) -> Reading[str]:
        """Consumes the marker that comes next, if one does."""
        return self.consume(len((yield from self.sees(*markers))))

    def expect(self, *markers: str) -> Reading[str]:
        """Consumes whitespace, and then one of the markers."""
        yield from self.skip_space()
        if found := (yield from self.accept(*markers)):
            return found
        raise FormatError

    def span(self, characters: re.Pattern[str]) -> Reading[str]:
        """Consumes the longest run that matches a pattern of the form `[...]*`."""
        run = yield from self._read_run(characters)
        if self.is_cut:  # the run is whole only if something follows it
            yield from self.peek()
        return run

    def skip_space(self) -> Reading[str]:
        return self._read_run(_SPACE)

    def until(self, markers: Sequence[str], receive: Callable[[str], object]) -> Reading[str]:
        """Passes on the text before the first marker, as it comes. The marker stays unread.

        If the text is cut within what may be a marker, that part is dropped.
        """
        pattern = _any_of(tuple(markers))
        while not (match := pattern.search(self._text, self._at)):
            rest = self._text[self._at :]
            is_whole = self.has_ended and not self.is_cut
            receive(self.consume(len(rest) if is_whole else start_of_partial(rest, markers)))
            yield from self._wait()
        receive(self.consume(match.start() - self._at))
        return match[0]

    def through(self, markers: Sequence[str], receive: Callable[[str], object]) -> Reading[str]:
        """Like `until`, but consumes the marker."""
        return self.consume(len((yield from self.until(markers, receive))))

    def _read_run(self, characters: re.Pattern[str]) -> Reading[str]:
        pieces = []
        while True:
            match = characters.match(self._text, self._at)
            pieces.append(self.consume(len(match[0]) if match else 0))
            if self._at < len(self._text) or self.has_ended:
                return "".join(pieces)
            yield

    def _wait(self) -> Reading[None]:
        if self.has_ended:
            raise EndOfTextError
        yield


@functools.cache
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)) or "(?!)")
