"""What `specray serve` does: check, download, start Ray, deploy, and clean up afterwards."""

import contextlib
import io
import logging
import re
from collections.abc import Callable, Iterator
from typing import Any

import psutil
import ray
import torch
from ray import serve
from ray.serve.config import HTTPOptions, gRPCOptions

from specray.config import CommandConfig
from specray.errors import ConfigError, SpecrayError
from specray.models import hub
from specray.serve import loopback, proxy
from specray.serve.app import bind, resolve_for_serving
from specray.serve.local import local_ray, starting
from specray.serve.ports import address
from specray.serve.tls import load_certificate

_APP_NAME = "specray"
_SERVICERS = ["specray.serve.proxy.add_servicers"]


@contextlib.contextmanager
def launch(config: CommandConfig, report: Callable[[str], None]) -> Iterator[None]:
    """The server answers for as long as the block runs."""
    load_certificate(config.ssl_certfile, config.ssl_keyfile)
    options = {
        "logging_level": logging.ERROR,
        "runtime_env": {
            "worker_process_setup_hook": loopback.HOOK,
            "env_vars": {
                loopback.PUBLIC_ADDRESS: address(config.host, config.grpc_port),
                proxy.PREPARE_VARIABLE: proxy.PREPARE,
            },
        },
    }
    with contextlib.ExitStack() as stack:
        if config.ray_address:
            stack.enter_context(_joined_ray(config.ray_address, **options))
            resolved = resolve_for_serving(config, "GPU" in ray.cluster_resources())
        else:
            resolved = resolve_for_serving(config, torch.cuda.is_available())
            target, draft = resolved.target, resolved.draft
            for source in filter(None, [target.model, target.head, draft.model if draft else None]):
                report(f"Fetching {source.name}")
                hub.fetch_weights(source)
            report("Starting Ray")
            stack.enter_context(local_ray(**options))
        application = bind(config, resolved, ray.cluster_resources())
        report("Loading the weights")
        stack.enter_context(_deployed(application, config))
        if not config.ray_address:
            public = set() if loopback.is_loopback(config.host) else {config.port, config.grpc_port}
            loopback.check_listeners(psutil.Process().children(recursive=True), public)
        yield


@contextlib.contextmanager
def _joined_ray(ray_address: str, **options: Any) -> Iterator[None]:
    try:
        ray.init(ray_address, **options)
    except Exception as error:
        raise ConfigError(f"cannot join the Ray at {ray_address}: {error}") from None
    try:
        if serve.status().proxies:
            raise ConfigError(
                f"Serve already runs on {ray_address}, on its own ports; use `serve deploy` there"
            )
        yield
    finally:
        ray.shutdown()


@contextlib.contextmanager
def _deployed(application: serve.Application, config: CommandConfig) -> Iterator[None]:
    logging.getLogger("ray.serve").disabled = True  # this process's commentary; replicas have logs
    certfile, keyfile = load_certificate(config.ssl_certfile, config.ssl_keyfile) or (None, None)
    try:
        with starting("Ray Serve"):
            serve.start(
                http_options=HTTPOptions(
                    host=config.host, port=config.port, ssl_certfile=certfile, ssl_keyfile=keyfile
                ),
                grpc_options=gRPCOptions(port=config.grpc_port, grpc_servicer_functions=_SERVICERS),
                logging_config={"log_level": "WARNING", "enable_access_log": False},
            )
            try:
                serve.run(application, name=_APP_NAME)
            except RuntimeError as error:
                raise _explain(error) from None
        yield
    finally:
        if config.ray_address:  # a local Ray ends as a whole, which waits for no request
            # Ray reports the controller's end as a fault.
            with contextlib.redirect_stdout(io.StringIO()):
                serve.shutdown()


def _explain(error: RuntimeError) -> SpecrayError:
    """`serve.run` leaves out why a constructor failed; the deployment's status has it."""
    application = serve.status().applications.get(_APP_NAME)
    deployments = application.deployments.values() if application else []
    messages = "\n".join(deployment.message for deployment in deployments)
    if causes := re.findall(rf"{ConfigError.__name__}: (.+)", messages):
        return ConfigError(causes[-1])
    return SpecrayError(f"the server did not start: {error}\n{messages}")
