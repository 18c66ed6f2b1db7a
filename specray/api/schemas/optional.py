"""Finds an object with more optional properties in a row than llguidance can choose among.

Its parser tracks each property that may come next, and compiling them takes quadratic time.
"""

import itertools
from typing import Any

from specray.errors import InvalidRequestError

MAX_OPTIONAL = 1000  # rank 0's matchers have room for this many


class TooManyOptionalError(InvalidRequestError):
    pass


def check_optional(schema: dict[str, Any]) -> None:
    stack: list[Any] = [schema]
    while stack:
        value = stack.pop()
        if isinstance(value, dict) and (length := _measure_longest_run(value)) > MAX_OPTIONAL:
            raise TooManyOptionalError(
                f"an object in the schema has {length:,} optional properties in a row, above "
                f"{MAX_OPTIONAL:,}; require some, or group them in nested objects"
            )
        children = value.values() if isinstance(value, dict) else value
        stack += [each for each in children if isinstance(each, dict | list)]


def _measure_longest_run(schema: dict[str, Any]) -> int:
    properties, required = schema.get("properties"), schema.get("required")
    if not isinstance(properties, dict):
        return 0
    names = required if isinstance(required, list) else []
    is_required = {name for name in names if isinstance(name, str)}.__contains__
    runs = itertools.groupby(properties, is_required)
    return max((len(list(run)) for are_required, run in runs if not are_required), default=0)
