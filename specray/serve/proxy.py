"""What runs inside Serve's proxy: the gRPC services, and a repair of its cancellation."""

import asyncio
import functools
from typing import Any

from grpc_health.v1.health_pb2_grpc import add_HealthServicer_to_server
from ray.serve._private.proxy_response_generator import ProxyResponseGenerator

from specray.api.proto.inference_pb2_grpc import add_InferenceServicer_to_server


def add_servicers(servicer: Any, server: Any) -> None:
    """For Serve's `grpc_servicer_functions`."""
    add_InferenceServicer_to_server(servicer, server)
    add_HealthServicer_to_server(servicer, server)
    _cancel_abandoned_streams()


@functools.cache
def _cancel_abandoned_streams() -> None:
    """Serve passes a cancellation on only if it comes while the proxy waits for the replica.

    One that comes during a write, as it must once a client has stopped reading, is lost, and the
    answer would be generated to its end.
    """
    initialize = ProxyResponseGenerator.__init__

    def initialize_and_watch(generator: Any, response: Any, **options: Any) -> None:
        initialize(generator, response, **options)
        if call := asyncio.current_task():
            call.add_done_callback(lambda _: generator._done or response.cancel())

    ProxyResponseGenerator.__init__ = initialize_and_watch  # type: ignore[method-assign,assignment]
