"""What runs inside Serve's proxy: the gRPC services, and a repair of its cancellation."""

from typing import Any

from grpc_health.v1.health_pb2_grpc import add_HealthServicer_to_server

from specray.api.proto.inference_pb2_grpc import add_InferenceServicer_to_server
from specray.serve.ray_compat import cancel_abandoned_streams


def add_servicers(servicer: Any, server: Any) -> None:
    """For Serve's `grpc_servicer_functions`."""
    add_InferenceServicer_to_server(servicer, server)
    add_HealthServicer_to_server(servicer, server)
    cancel_abandoned_streams()
