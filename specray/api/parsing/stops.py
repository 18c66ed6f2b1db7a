"""Finds stop strings, holding back only the text that could still become one."""

from collections.abc import Sequence


class StopFinder:
    def __init__(self, stops: Sequence[str], includes_stop: bool = False) -> None:
        self.found: str | None = None
        self._stops = stops
        self._includes_stop = includes_stop
        self._held = ""

    def feed(self, text: str, may_stop: bool = True) -> str:
        """The text that is now certain. What follows a stop string is never returned."""
        if not self._stops:
            return text
        if self.found:
            return ""
        num_old, text = len(self._held), self._held + text
        if may_stop:
            # A match within the old text alone was passed over, under min_tokens.
            starts = [(text.find(s, max(0, num_old - len(s) + 1)), s) for s in self._stops]
            if matches := [match for match in starts if match[0] >= 0]:
                (start, self.found), self._held = min(matches), ""
                return text[: start + len(self.found) * self._includes_stop]
        end = start_of_partial(text, self._stops)
        self._held = text[end:]
        return text[:end]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def start_of_partial(text: str, markers: Sequence[str]) -> int:
    """Where the longest ending starts that more text could turn into one of the markers."""
    for start in range(max(0, len(text) - max(map(len, markers), default=0)), len(text)):
        if any(marker.startswith(text[start:]) for marker in markers):
            return start
    return len(text)
