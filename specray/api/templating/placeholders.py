"""Keeps special tokens' names in a request apart from those that a template writes."""

import re
import secrets
from typing import Any


class Placeholders:
    """They stand for the names while a template runs, and cannot be guessed."""

    def __init__(self, special: re.Pattern[str]) -> None:
        self.names: list[str] = []
        self._special = special
        self._mark = secrets.token_hex(8)

    def hide(self, value: Any) -> Any:
        """A copy of a JSON value."""
        if isinstance(value, dict):
            return {self.hide(key): self.hide(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self.hide, value))
        return self._hide_text(value) if isinstance(value, str) else value

    def show(self, text: str) -> str:
        """Templates change the case of some values, such as a parameter's type."""
        return re.sub(rf"(?i){self._mark}(\d+)x", lambda match: self.names[int(match[1])], text)

    def _hide_text(self, text: str) -> str:
        """Templates put keys and names into tags, whose brackets could complete a token's name."""
        text = self._special.sub(lambda match: self._placeholder(match[0]), text)
        if not text or text.isidentifier():  # a template may look for it, as a role or a key
            return text
        if self._special.match(f"<{text}>"):
            text = self._placeholder(text[0]) + text[1:]
        if self._special.search(f"{text}>"):
            text = text[:-1] + self._placeholder(text[-1])
        return text

    def _placeholder(self, name: str) -> str:
        self.names.append(name)
        return f"{self._mark}{len(self.names) - 1}x"
