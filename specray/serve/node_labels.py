"""Ray's label selectors, and which of them keep ranks off the drafters' nodes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import ray

Selector = dict[str, str]  # by label: `value` or `in(a,b)`, either of which `!` negates

# No rank runs on a node with this label. Nodes without it match its negation.
FOR_DRAFTERS: Selector = {"specray/role": "draft"}
NOT_FOR_DRAFTERS: Selector = {"specray/role": "!draft"}


class Node(NamedTuple):
    labels: Mapping[str, str]
    resources: Mapping[str, float]  # in all, whether in use or not

    def matches(self, selector: Selector) -> bool:
        return all(_holds(rule, self.labels.get(label)) for label, rule in selector.items())


def live_nodes() -> list[Node]:
    nodes = ray.nodes() if ray.is_initialized() else []
    return [Node(node["Labels"], node["Resources"]) for node in nodes if node["Alive"]]


def count_places(nodes: Sequence[Node], selector: Selector, bundle: Mapping[str, float]) -> int:
    """How many such bundles fit on the nodes that match."""
    return sum(
        min(int(round(node.resources.get(name, 0) / size, 4)) for name, size in bundle.items())
        for node in nodes
        if node.matches(selector)
    )


def exclusions(selector: Selector) -> list[Selector]:
    """Selectors that each match only nodes that `selector` does not.

    Their union is all such nodes, but a selector cannot say "or".
    """
    return [
        {label: rule[1:] if rule.startswith("!") else f"!{rule}"}
        for label, rule in selector.items()
        if rule
    ]


def _holds(rule: str, value: str | None) -> bool:
    if rule.startswith("!"):
        return not _holds(rule[1:], value)
    if rule.startswith("in("):
        return value in [each.strip() for each in rule[3:-1].split(",")]
    return value == rule
