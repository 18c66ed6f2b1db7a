"""What each process asks of Ray, and whether the cluster has it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from specray.config import ServeConfig
from specray.errors import ConfigError
from specray.serve.node_labels import (
    FOR_DRAFTERS,
    NOT_FOR_DRAFTERS,
    Node,
    Selector,
    count_places,
    exclusions,
)

# What a process reserves without `cpus_per_worker`. It is small, since they then share all cores.
NOMINAL_CPUS = 0.05
_WORKER_ENV = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}


@dataclass(frozen=True)
class Placement:
    """A replica's placement group has a bundle for the Router, then one for each rank."""

    num_replicas: int
    num_ranks: int
    num_drafters: int
    cpus_per_worker: int | None
    on_gpus: bool
    drafters_share: bool  # each drafter is on a rank's GPU, so within its bundle
    draft_ahead: bool | None  # None leaves it to where the workers land
    target_labels: Selector
    draft_labels: Selector
    rank_exclusion: Selector = field(default_factory=dict)  # keeps ranks off the drafters' nodes

    @classmethod
    def plan(
        cls, config: ServeConfig, on_gpus: bool, has_drafters: bool, cluster: Mapping[str, float]
    ) -> "Placement":
        num_ranks = config.tensor_parallel_size
        num_drafters = config.num_draft_workers if has_drafters else 0
        most = (config.max_replicas or config.num_replicas) * (num_ranks + num_drafters)
        own = cluster.get("GPU", 0) >= most or bool(config.draft_labels)
        share = config.draft_gpu == "shared" or (config.draft_gpu == "auto" and not own)
        return cls(
            config.num_replicas,
            num_ranks,
            num_drafters,
            config.cpus_per_worker,
            on_gpus,
            on_gpus and share,
            config.draft_ahead,
            NOT_FOR_DRAFTERS | config.target_labels,
            config.draft_labels,
        )

    def bundles(self) -> list[dict[str, float]]:
        ranks = [self._resources(1 + self._num_drafters_on(rank)) for rank in range(self.num_ranks)]
        return [{"CPU": NOMINAL_CPUS}, *ranks]

    def selectors(self) -> list[Selector]:
        """One for each bundle."""
        return [self.target_labels, *[self.rank_exclusion | self.target_labels] * self.num_ranks]

    def separated(self, nodes: Sequence[Node], num_replicas: int) -> "Placement":
        """Keeps ranks and drafters off each other's nodes, if that leaves room for `num_replicas`.

        A placement group's selector is binding: Serve has no way to state a preference.
        """
        if self.drafters_share or not self.num_drafters:
            return self
        if not self.draft_labels:
            num_places = count_places(nodes, FOR_DRAFTERS, self._resources(1))
            fit = num_places >= num_replicas * self.num_drafters
            return replace(self, draft_labels=FOR_DRAFTERS) if fit else self
        options = [
            replace(self, rank_exclusion=exclusion)
            for exclusion in exclusions(self.draft_labels)
            if exclusion.keys().isdisjoint(self.target_labels)
        ]
        if not self._has_room(nodes, self.num_replicas):
            # The ranks' nodes are yet to come. With more labels than one, they might match some.
            only_label = len(self.draft_labels) == 1 and self.target_labels == NOT_FOR_DRAFTERS
            return options[0] if options and only_label else self
        best = max(options, key=lambda each: each._count_rank_places(nodes), default=self)
        return best if best._has_room(nodes, num_replicas) else self

    def check(self, cluster: Mapping[str, float], nodes: Sequence[Node]) -> None:
        """Raises if the cluster is too small, since Ray would wait for resources in silence."""
        outside = 0 if self.drafters_share else self.num_drafters
        replica = self.bundles() + [self._resources(1)] * outside
        for name in ("GPU", "CPU"):
            needed = self.num_replicas * sum(bundle.get(name, 0) for bundle in replica)
            if round(needed, 4) > (present := cluster.get(name, 0)):
                raise ConfigError(
                    f"{self.num_replicas} replica(s) of {self.num_ranks} rank(s) and "
                    f"{self.num_drafters} drafter(s) need {needed:g} {name}s, but Ray has "
                    f"{present:g}: {needed - present:g} missing. If nodes are to come, set "
                    "wait_for_nodes"
                )
        if not self._has_room(nodes, self.num_replicas):
            raise ConfigError(
                f"{self.num_replicas * self.num_ranks} rank(s) need {self.bundles()[-1]} each, but "
                f"the nodes that match {self.target_labels} have room for "
                f"{self._count_rank_places(nodes)}. If nodes are to come, set wait_for_nodes"
            )

    def drafts_ahead(self, on_own_nodes: bool) -> bool:
        """Where drafter and target share compute, drafting ahead would only slow the target."""
        if self.draft_ahead is not None:
            return self.draft_ahead
        return (
            not self.drafters_share if self.on_gpus else bool(self.cpus_per_worker or on_own_nodes)
        )

    def rank_options(self, rank: int) -> dict[str, Any]:
        return self._options(1 / 2 if self._num_drafters_on(rank) else 1, self._in_bundle(rank))

    def drafter_options(self, index: int) -> dict[str, Any]:
        if not self.drafters_share:
            # Outside the group, so that it restarts alone, wherever there is room.
            return self._options(1, "DEFAULT") | {"label_selector": self.draft_labels or None}
        rank = index % self.num_ranks
        return self._options(
            math.floor(50 / self._num_drafters_on(rank)) / 100, self._in_bundle(rank)
        )

    def _has_room(self, nodes: Sequence[Node], num_replicas: int) -> bool:
        return self._count_rank_places(nodes) >= num_replicas * self.num_ranks

    def _count_rank_places(self, nodes: Sequence[Node]) -> int:
        """By the last rank's bundle, which is the smallest."""
        return count_places(nodes, self.selectors()[-1], self.bundles()[-1])

    def _num_drafters_on(self, rank: int) -> int:
        return len(range(rank, self.num_drafters, self.num_ranks)) if self.drafters_share else 0

    def _resources(self, num_workers: int) -> dict[str, float]:
        cpus = {"CPU": num_workers * (self.cpus_per_worker or NOMINAL_CPUS)}
        return cpus | {"GPU": 1} if self.on_gpus else cpus

    def _options(self, num_gpus: float, strategy: object) -> dict[str, Any]:
        return {
            "num_cpus": self.cpus_per_worker or NOMINAL_CPUS,
            "num_gpus": num_gpus if self.on_gpus else 0,
            "scheduling_strategy": strategy,
            "runtime_env": {"env_vars": _WORKER_ENV} if self.on_gpus else None,
        }

    def _in_bundle(self, rank: int) -> PlacementGroupSchedulingStrategy:
        group = ray.util.get_current_placement_group()
        assert group, "only a Router, within its placement group, starts workers"
        return PlacementGroupSchedulingStrategy(group, 1 + rank)
