"""Refuses a schema on which llguidance would overflow the stack, and so end the process.

It recurses along references, and over an object's properties. Both bounds here are upper bounds
that need no reference to be resolved, so they hold however llguidance resolves them.
"""

from typing import Any

from specray.errors import InvalidRequestError

MAX_REFERENCE_LEVELS = 1200
MAX_NAMES = 12_000


def check_recursion(schema: dict[str, Any]) -> None:
    # A path follows each reference once at most. One text is one reference within one `$id`.
    levels: dict[tuple[int, str], int] = {}
    names: set[str] = set()
    stack: list[tuple[Any, int, int]] = [(schema, 0, 0)]
    while stack:
        value, depth, scope = stack.pop()
        if isinstance(value, list):
            stack += [(each, depth, scope) for each in value if isinstance(each, dict | list)]
        elif isinstance(value, dict):
            if any(isinstance(value.get(keyword), str) for keyword in ("$id", "id")):
                scope = id(value)
            if isinstance(reference := value.get("$ref"), str):
                # The two outermost levels only lead to a definition, as `$defs` and its name do.
                levels[scope, reference] = max(levels.get((scope, reference), 1), depth - 1)
            if isinstance(required := value.get("required"), list):
                names.update(name for name in required if isinstance(name, str))
            names.update(value)
            stack += [(each, depth + 1, scope) for each in value.values()]
    if sum(levels.values()) > MAX_REFERENCE_LEVELS:
        raise InvalidRequestError(
            f"the schema has too many different references ({len(levels):,}); "
            "split it, or write some of the definitions in place"
        )
    if len(names) > MAX_NAMES:
        raise InvalidRequestError(f"the schema has more than {MAX_NAMES:,} different names")
