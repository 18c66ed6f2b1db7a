"""The gRPC methods. Serve calls the one that has the RPC's name."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, contextmanager

import grpc
from google.protobuf.message import Message
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from ray.serve.grpc_util import RayServegRPCContext as Context

from specray.api.backend import Backend
from specray.api.dialects.grpc.convert import (
    read_list,
    read_options,
    read_prompt,
    read_request,
    write_response,
)
from specray.api.dialects.grpc.limits import check_items
from specray.api.full_collections import full_collections
from specray.api.limits import check_size
from specray.api.offload import are_large, offload_if
from specray.api.proto import inference_pb2 as pb
from specray.api.record import ID_HEADER, RequestRecord
from specray.errors import SpecrayError, UnknownModelError

_SERVICE_NAMES = ("", "specray.v1.Inference")
_WATCH_PERIOD_S = 1.0


class GrpcMethods(Backend):
    async def Generate(
        self, request: pb.GenerateRequest, grpc_context: Context
    ) -> pb.GenerateResponse:
        with self._guarded("Generate", request, grpc_context):
            batches = self.generate(await asyncio.to_thread(read_request, request, streams=False))
            pieces = [piece async for batch in batches for piece in batch]
            return await offload_if(are_large(pieces), write_response, pieces)

    async def GenerateStream(
        self, request: pb.GenerateRequest, grpc_context: Context
    ) -> AsyncIterator[pb.GenerateResponse]:
        with self._guarded("GenerateStream", request, grpc_context):
            query = await asyncio.to_thread(read_request, request, streams=True)
            async with aclosing(self.generate(query)) as batches:
                async for batch in batches:
                    for piece in batch:
                        yield await offload_if(are_large([piece]), write_response, [piece])

    async def Tokenize(
        self, request: pb.TokenizeRequest, grpc_context: Context
    ) -> pb.TokenizeResponse:
        with self._guarded("Tokenize", request, grpc_context):
            self.find_profile(request.model or None)

            def tokenize() -> pb.TokenizeResponse:
                check_items(request)
                given = read_prompt(request), read_options(request), not request.omit_special_tokens
                return pb.TokenizeResponse(token_ids=self.frontend.tokenize(*given))

            return await asyncio.to_thread(tokenize)

    async def Detokenize(
        self, request: pb.DetokenizeRequest, grpc_context: Context
    ) -> pb.DetokenizeResponse:
        with self._guarded("Detokenize", request, grpc_context):
            check_items(request)
            token_ids = await asyncio.to_thread(read_list, request.token_ids)
            text = await asyncio.to_thread(self.frontend.detokenize, token_ids)
            return pb.DetokenizeResponse(text=text)

    async def Status(self, request: pb.StatusRequest, grpc_context: Context) -> pb.StatusResponse:
        with self._guarded("Status", request, grpc_context):
            response = pb.StatusResponse()
            response.status.update(await self.status())
            return response

    async def Check(
        self, request: HealthCheckRequest, grpc_context: Context
    ) -> HealthCheckResponse:
        with _errors(grpc_context):
            if request.service not in _SERVICE_NAMES:
                raise UnknownModelError(f"there is no service {request.service!r:.100}")
        return await self._health(request.service)

    async def Watch(self, request: HealthCheckRequest) -> AsyncIterator[HealthCheckResponse]:
        last = None
        while True:
            if (health := await self._health(request.service)) != last:
                yield (last := health)
            await asyncio.sleep(_WATCH_PERIOD_S)

    async def _health(self, service: str) -> HealthCheckResponse:
        if service not in _SERVICE_NAMES:
            return HealthCheckResponse(status="SERVICE_UNKNOWN")
        return HealthCheckResponse(status="SERVING" if await self.is_ready() else "NOT_SERVING")

    @contextmanager
    def _guarded(self, method: str, request: Message, context: Context) -> Iterator[None]:
        metadata = dict(context.invocation_metadata())
        record = RequestRecord.begin(f"gRPC {method}", metadata)
        context.set_trailing_metadata([(ID_HEADER, record.id)])
        with _errors(context):
            try:
                self.api_key.check(metadata.get("authorization"))
                check_size(num_bytes := request.ByteSize())  # which serialises it, so only once
                full_collections.note_request(num_bytes)
                yield
            except BaseException as error:
                record.note_failure(error)
                raise
            finally:
                record.end()
                if method != "Status":  # like /status, it is polled
                    self.report(record)


@contextmanager
def _errors(context: Context) -> Iterator[None]:
    """Sets the call's status, then raises, since Serve sends OK for a call that returns.

    Serve logs what is raised, so that holds no message: a message may quote a prompt.
    """
    try:
        yield
    except SpecrayError as error:
        context.set_code(grpc.StatusCode[error.grpc_code])
        context.set_details(error.brief)
        raise SpecrayError(error.code) from None
