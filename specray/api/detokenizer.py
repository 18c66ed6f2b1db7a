"""Bytes in, text out, holding back only what a later token could still change."""

import codecs
from collections.abc import Sequence


class Detokenizer:
    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = False
        self._stops = stops
        # It holds three bytes at most. tokenizers' DecodeStream holds all invalid ones for ever.
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""  # what may be the start of a stop string

    def feed(self, token: bytes, may_stop: bool = True, final: bool = False) -> str:
        """The text that is now certain. A stop string, and all after it, is never returned."""
        num_old = len(self._held)
        text = self._held + self._decoder.decode(token, final)
        if may_stop:
            # A match within the old text alone was passed over, under min_tokens.
            starts = (text.find(stop, max(0, num_old - len(stop) + 1)) for stop in self._stops)
            if found := [start for start in starts if start >= 0]:
                self.stopped = True
                return text[: min(found)]
        end = len(text) if final else start_of_partial(text, self._stops)
        self._held = text[end:]
        return text[:end]


def start_of_partial(text: str, markers: Sequence[str]) -> int:
    """Where the longest ending starts that more text could turn into one of the markers."""
    for start in range(max(0, len(text) - max(map(len, markers), default=0)), len(text)):
        if any(marker.startswith(text[start:]) for marker in markers):
            return start
    return len(text)
