"""A Ray for this machine alone: it listens on loopback, calls nobody, and leaves nothing behind."""

import contextlib
import os
import secrets
import sys
from collections.abc import Iterator
from typing import Any

import psutil

from specray.errors import SpecrayError
from specray.serve import loopback, ray_compat

_PRIVACY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or Ray swaps 127.0.0.1 for the LAN's address
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1/",
    "RAY_AUTH_MODE": "token",
    "NCCL_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    loopback.PRIVATE_HOST: "127.0.0.1",
}
# The user's environment overrides these.
_TUNING = {
    # Serve's throughput mode, less its direct ingress, which would open more ports
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_USE_GRPC_BY_DEFAULT": "1",
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(2**31 - 1),  # that transport's cap is 4 MiB
    "RAY_SERVE_FREEZE_GC_ON_STARTUP": "1",
    "RAY_SERVE_LOG_TO_STDERR": "0",
    "PYTHONWARNINGS": "ignore::DeprecationWarning",  # Serve trips over its own
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",  # each round takes a core from a CPU's step
    "RAY_enable_metrics_collection": "0",  # nothing could scrape them
    "RAY_enable_worker_prestart": "0",
    "RAY_task_events_report_interval_ms": "0",  # only the dashboard reads them
    "RAY_worker_niceness": "0",  # at Ray's 15, any other program starves the ranks
    # A busy machine needs longer to start than Ray allows.
    "RAY_gcs_server_port_wait_time_s": "120",
    "RAY_agent_register_timeout_ms": "180000",
    "RAY_worker_register_timeout_seconds": "180",
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
}


def prepare_environment() -> None:
    """Must come before Ray is imported."""
    assert "ray" not in sys.modules, "Ray has already read its environment"
    os.environ.update(local_environment())


def local_environment() -> dict[str, str]:
    # Ray would write a token of its own into the user's home, unless it is given one.
    return _TUNING | dict(os.environ) | _PRIVACY | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}


@contextlib.contextmanager
def starting(part: str) -> Iterator[None]:
    """Turns a failed start into a message. Ray's timeouts have many types, even `Exception`."""
    try:
        yield
    except SpecrayError:
        raise
    except Exception as error:
        # The text of a remote error is a traceback, which ends with the cause.
        cause = str(error).strip().rpartition("\n")[2] or type(error).__name__
        raise SpecrayError(
            f"{part} did not start: {cause.rstrip('.')}. On a busy machine, try again when it has "
            "less to do. Ray's logs are in ray/session_latest/logs, in the temporary folder"
        ) from None


@contextlib.contextmanager
def local_ray(**options: Any) -> Iterator[None]:
    import ray

    try:
        with starting("Ray"):
            ray_compat.init_local(**options)
        yield
    finally:
        children = psutil.Process().children(recursive=True)
        ray.shutdown()
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        psutil.wait_procs(children, timeout=2)
