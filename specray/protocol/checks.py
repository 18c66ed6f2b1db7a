from typing import NamedTuple


class Check(NamedTuple):
    """One comparison of a fast way to compute something with a plain one."""

    kind: str  # kernel, graph, collective, ranks or speculation
    name: str
    problem: str | None = None  # how it failed, if it did
    error: float | None = None  # the largest difference, relative to the values' size
