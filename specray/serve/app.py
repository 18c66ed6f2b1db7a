"""Builds the Serve application."""

from collections.abc import Mapping
from typing import Any

import ray
from ray import serve
from ray.serve.config import RequestRouterConfig

from specray.config import ServeConfig
from specray.errors import ConfigError
from specray.resolve import resolve
from specray.resolved import ResolvedConfig
from specray.serve.admission import SPARE_REQUESTS
from specray.serve.gateway import Gateway, GatewaySettings
from specray.serve.node_labels import live_nodes
from specray.serve.placement import NOMINAL_CPUS, Placement
from specray.serve.ray_compat import HEAD_NODE_RESOURCE
from specray.serve.router import Router
from specray.serve.routing import PrefixRouter
from specray.serve.tuning import Tuning
from specray.validation import parse

_COMMON: dict[str, Any] = {
    "max_ongoing_requests": 100_000,  # the engine does the queueing; Serve's own limit is 5
    "health_check_period_s": 1,
    "graceful_shutdown_wait_loop_s": 0.2,
    "max_constructor_retry_count": 1,  # a model that did not load will not load a second time
    "logging_config": {"enable_access_log": False},
}


def build_app(args: Mapping[str, Any]) -> serve.Application:
    """`args` holds the settings of `specray serve`, apart from its addresses."""
    config = parse(ServeConfig, dict(args), ConfigError)
    cluster = ray.cluster_resources() if ray.is_initialized() else {}
    # A cluster that scales on demand may have no GPU yet, so `device: cuda` is taken at its word.
    has_gpu = config.device == "cuda" or cluster.get("GPU", 0) > 0
    resolved = resolve_for_serving(config, has_gpu)
    return bind(config, resolved, cluster)


def resolve_for_serving(config: ServeConfig, has_gpu: bool) -> ResolvedConfig:
    resolved, _ = resolve(config, has_gpu, config.tensor_parallel_size, config.num_replicas)
    Tuning.of(config, resolved)  # refuses a profile whose proposer is missing
    return resolved


def bind(
    config: ServeConfig, resolved: ResolvedConfig, cluster: Mapping[str, float]
) -> serve.Application:
    placement = Placement.plan(
        config, resolved.target.device == "cuda", bool(resolved.draft), cluster
    )
    nodes, num_replicas = live_nodes(), config.num_replicas
    if cluster and not config.wait_for_nodes:
        placement.check(cluster, nodes)
        num_replicas = config.max_replicas or num_replicas  # these nodes must hold all of them
    placement = placement.separated(nodes, num_replicas)
    common: dict[str, Any] = _COMMON | {"graceful_shutdown_timeout_s": config.drain_timeout_s}
    router: Any = serve.deployment(
        Router,
        ray_actor_options={"num_cpus": NOMINAL_CPUS},
        placement_group_bundles=placement.bundles(),
        placement_group_strategy="PACK",
        placement_group_bundle_label_selector=placement.selectors(),
        request_router_config=RequestRouterConfig(request_router_class=PrefixRouter),  # type: ignore[arg-type]
        health_check_timeout_s=config.hang_timeout_s,
        **_scaling(config, resolved.target.max_num_seqs),
        **common,
    )
    max_answers = config.count_most_answers(resolved.target.max_num_seqs)
    common["max_ongoing_requests"] = max_answers + SPARE_REQUESTS
    gateway: Any = serve.deployment(
        serve.ingress()(Gateway),
        # On the head: it holds the streams, which must outlive any worker node.
        ray_actor_options={"num_cpus": 0, "resources": {HEAD_NODE_RESOURCE: 0.001}},
        user_config={},  # so that taking one out of a Serve config undoes it
        max_surge_percent=100,  # in an update, the new one is there before the old one goes
        **common,
    )
    settings = GatewaySettings.of(config)
    application: serve.Application = gateway.bind(
        resolved,
        settings,
        router.bind(resolved, placement, config.hang_timeout_s, config.log_format),
    )
    return application


def _scaling(config: ServeConfig, max_num_seqs: int) -> dict[str, Any]:
    if config.max_replicas in (None, config.num_replicas):
        return {"num_replicas": config.num_replicas}
    return {
        "autoscaling_config": {
            "min_replicas": config.num_replicas,
            "max_replicas": config.max_replicas,
            "target_ongoing_requests": max_num_seqs / 2,  # a replica takes minutes to start
        }
    }
