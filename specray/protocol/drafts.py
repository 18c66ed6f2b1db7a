"""Drafts, and the orders for them."""

from bisect import bisect
from collections.abc import Sequence
from typing import NamedTuple

MAX_NODES = 63  # of one draft; the kernels keep a node's ancestors in the bits of an int64

# A confidence is a proposer's own estimate of a token's chance. The engine calibrates it by bin,
# and the bins are finer where drafts get long.
CONFIDENCE_EDGES = (0.3, 0.4, 0.5, 0.6, 0.7, 0.78, 0.85, 0.9, 0.94, 0.97)


def confidence_bin(confidence: float) -> int:
    return bisect(CONFIDENCE_EDGES, confidence)


class Distribution(NamedTuple):
    """Exactly what one draft token was sampled from, for the `rejection` rule."""

    token_ids: list[int]
    probs: list[float]


class Draft(NamedTuple):
    """A tree of guesses at the tokens from `position` on. Each token is one *node*."""

    seq_id: int
    position: int
    token_ids: list[int]
    confidences: Sequence[float] = ()  # one for each node, or none
    proposer: str = "draft"
    # Each node's parent: an earlier node, or -1 for the token before `position`. Without any, the
    # draft is a chain, in which each node's parent is the one before it.
    parents: Sequence[int] = ()
    distributions: Sequence[Distribution] = ()  # one for each node of a chain, or none

    @property
    def parent_nodes(self) -> Sequence[int]:
        """`parents`, for a chain too."""
        return self.parents or range(-1, len(self.token_ids) - 1)

    def first(self, num_nodes: int) -> "Draft":
        """Parents come before their children, so the first nodes of a tree are a tree."""
        if num_nodes >= len(self.token_ids):
            return self
        seq_id, position, token_ids, confidences, proposer, parents, distributions = self
        cut = slice(num_nodes)
        kept = token_ids[cut], confidences[cut], proposer, parents[cut], distributions[cut]
        return Draft(seq_id, position, *kept)

    def after(self, token_ids: list[int]) -> "Draft | None":
        """What is left once a request's committed tokens are `token_ids`.

        A draft that starts before their end assumes the tokens in between. It is dropped if any of
        those is wrong. Under `rejection`, it is exact only for the step that it was sampled for.
        """
        if len(token_ids) <= self.position:
            return self
        since = token_ids[self.position :]
        if self.distributions:
            return None
        if self.parents:
            return self._subtree(since)
        if len(since) >= len(self.token_ids) or self.token_ids[: len(since)] != since:
            return None
        rest = self.token_ids[len(since) :], self.confidences[len(since) :]
        return Draft(self.seq_id, len(token_ids), *rest, self.proposer)

    def as_chain(self) -> "Draft":
        """The path that takes each node's first child."""
        if not self.parents:
            return self
        path = [-1]
        for node, parent in enumerate(self.parents):
            if parent == path[-1]:
                path.append(node)
        return self._keep(path[1:], self.position, ())

    def _subtree(self, since: list[int]) -> "Draft | None":
        root, edges = -1, list(zip(self.parents, self.token_ids, strict=True))
        for token_id in since:
            if (root, token_id) not in edges:
                return None
            root = edges.index((root, token_id))
        numbers = {root: -1}  # each kept node's new number
        for node, parent in enumerate(self.parents):
            if parent in numbers:
                numbers[node] = len(numbers) - 1
        nodes = list(numbers)[1:]
        parents = [numbers[self.parents[node]] for node in nodes]
        return self._keep(nodes, self.position + len(since), parents) if nodes else None

    def _keep(self, nodes: list[int], position: int, parents: Sequence[int]) -> "Draft":
        token_ids = [self.token_ids[node] for node in nodes]
        confidences = [self.confidences[node] for node in nodes] if self.confidences else ()
        return Draft(self.seq_id, position, token_ids, confidences, self.proposer, parents)


class DraftOrder(NamedTuple):
    """Asks a draft model or a head for a draft that follows the request's last committed token."""

    seq_id: int
    num_tokens: int  # at most; with 0, a draft model only reads the committed tokens
    # To stop when unsure: `min_survivals[n - 1]` is the survival that n tokens need for one more to
    # be drafted, and `chances` is the chance of acceptance for each bin of confidence.
    min_survivals: Sequence[float] = ()
    chances: Sequence[float] = ()
    assumed: Sequence[int] = ()  # when drafting ahead: the draft that the target is verifying

    def at_most(self, num_tokens: int) -> "DraftOrder":
        return self if self.num_tokens <= num_tokens else self._replace(num_tokens=num_tokens)
