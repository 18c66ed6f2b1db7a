"""Builds the Serve application."""

from collections.abc import Mapping
from typing import Any

import ray
from ray import serve

from specray.api.access import ApiKey
from specray.blueprint import Blueprint
from specray.config import ServeConfig
from specray.errors import ConfigError
from specray.resolve import resolve
from specray.serve.gateway import Gateway, GatewaySettings
from specray.serve.placement import SLIVER, Placement
from specray.serve.router import Router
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
    blueprint = make_blueprint(config, has_gpu)
    placement = Placement.plan(config, blueprint.target.device == "cuda", cluster)
    return bind(config, blueprint, placement)


def make_blueprint(config: ServeConfig, has_gpu: bool) -> Blueprint:
    return resolve(config, has_gpu, config.tensor_parallel_size, config.num_replicas)[0]


def bind(config: ServeConfig, blueprint: Blueprint, placement: Placement) -> serve.Application:
    router: Any = serve.deployment(
        Router,
        num_replicas=config.num_replicas,
        ray_actor_options={"num_cpus": SLIVER},
        placement_group_bundles=placement.bundles(),
        placement_group_strategy="PACK",
        **_COMMON,
    )
    gateway: Any = serve.deployment(
        serve.ingress()(Gateway), ray_actor_options={"num_cpus": 0}, **_COMMON
    )
    settings = GatewaySettings(
        config.served_model_name or config.model,
        config.profiles,
        ApiKey(config.api_key.get_secret_value() if config.api_key else None),
        config.num_replicas,
        config.max_queued_requests,
    )
    application: serve.Application = gateway.bind(
        blueprint, settings, router.bind(blueprint, placement)
    )
    return application
