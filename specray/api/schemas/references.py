"""Resolves `$ref` within one schema. Nothing is ever fetched.

The `referencing` package needs to know the draft, and real schemas mix drafts without naming one.
"""

from typing import Any
from urllib.parse import unquote, urljoin

from specray.api.schemas.deadline import Deadline

_HOLD_DATA = {"const", "enum", "default", "example", "examples"}
_HOLD_NAMES = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}


class References:
    def __init__(self, root: dict[str, Any], deadline: Deadline) -> None:
        self._deadline = deadline
        self._targets: dict[tuple[str, str], Any] = {("", ""): root}  # by URI and anchor
        self._bases: dict[int, str] = {}  # each schema's URI, by the schema's identity
        self._id_keyword = "id" if "draft-04" in str(root.get("$schema")) else "$id"
        self._index(root, "")

    def resolve(self, schema: dict[str, Any], reference: str) -> Any:
        """What a reference in `schema` points at, or None."""
        uri, fragment = _join(self._bases.get(id(schema), ""), reference)
        if not fragment.startswith("/"):
            return self._targets.get((uri, fragment))
        target: Any = self._targets.get((uri, ""))
        try:
            for step in fragment.split("/")[1:]:
                name = step.replace("~1", "/").replace("~0", "~")
                target = target[int(name) if isinstance(target, list) else name]
        except (LookupError, TypeError, ValueError):
            return None
        return target

    def _index(self, value: Any, base: str) -> None:
        self._deadline.check()
        if isinstance(value, list):
            for each in value:
                self._index(each, base)
        if not isinstance(value, dict):
            return
        if isinstance(name := value.get(self._id_keyword), str):
            base, anchor = _join(base, name)
            self._targets.setdefault((base, anchor), value)
        if isinstance(name := value.get("$anchor", value.get("$dynamicAnchor")), str):
            self._targets.setdefault((base, name), value)
        self._bases[id(value)] = base
        for keyword, child in value.items():
            if keyword in _HOLD_NAMES and isinstance(child, dict):
                self._index(list(child.values()), base)
            elif keyword not in _HOLD_DATA:
                self._index(child, base)


def _join(base: str, reference: str) -> tuple[str, str]:
    uri, _, fragment = reference.partition("#")
    try:
        return urljoin(base, uri), unquote(fragment)
    except ValueError:
        return uri, unquote(fragment)
