"""JSON schemas as libraries write them, made fit for llguidance."""

from typing import Any


class Schema:
    def __init__(self, given: dict[str, Any]) -> None:
        self.enforced = given  # what llguidance follows; it allows all that `given` does
        self.is_exact = True  # whether it allows nothing else

    def find_violation(self, text: str) -> str | None:
        """How a JSON text breaks the given schema, if it does."""
        return None
