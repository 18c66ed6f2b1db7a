"""The Gateway deployment: both protocols on one side, token ids on the other."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, contextmanager
from typing import Any

import grpc
from fastapi import FastAPI
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.grpc_util import RayServegRPCContext
from ray.serve.handle import DeploymentHandle

from specray.api.backend import Query
from specray.api.completion import Completion, join
from specray.api.frontend import Frontend
from specray.api.generation import Generation
from specray.api.openai.routes import build_routes
from specray.api.proto.convert import read_request, write_response
from specray.api.proto.inference_pb2 import (
    GenerateRequest,
    GenerateResponse,
    StatusRequest,
    StatusResponse,
)
from specray.api.tokenizer import Tokenizer
from specray.blueprint import Blueprint
from specray.config import Profile
from specray.errors import SpecrayError, UnavailableError, UnknownModelError
from specray.models import hub

_LIVENESS_PERIOD_S = 2.0
_STATUS_TIMEOUT_S = 5.0


class Gateway:
    def __init__(
        self,
        blueprint: Blueprint,
        model_name: str,
        profiles: dict[str, Profile],
        router: DeploymentHandle[Any],
    ) -> None:
        self._profiles = {model_name: ""} | {f"{model_name}:{name}": name for name in profiles}
        self.model_names = list(self._profiles)
        self._router: Any = router
        spec = blueprint.target.model
        tokenizer = Tokenizer(hub.fetch_metadata(spec.name, spec.revision))
        self._frontend = Frontend(blueprint, tokenizer, profiles)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return build_routes(self)

    async def Generate(
        self, request: GenerateRequest, grpc_context: RayServegRPCContext
    ) -> GenerateResponse:
        with _grpc_errors(grpc_context):
            batches = self.generate(read_request(request, streams=False))
            completions = join([piece async for batch in batches for piece in batch])
        first, *others = map(write_response, completions)
        first.more_choices.extend(others)
        return first

    async def GenerateStream(
        self, request: GenerateRequest, grpc_context: RayServegRPCContext
    ) -> AsyncIterator[GenerateResponse]:
        with _grpc_errors(grpc_context):
            async with aclosing(self.generate(read_request(request, streams=True))) as batches:
                async for batch in batches:
                    for piece in batch:
                        yield write_response(piece)

    async def Status(self, request: StatusRequest) -> StatusResponse:
        return StatusResponse(status=await self.status())  # type: ignore[arg-type]

    async def generate(self, query: Query) -> AsyncGenerator[list[Completion], None]:
        profile = self._profiles.get(query.model or self.model_names[0])
        if profile is None:
            served = ", ".join(map(repr, self.model_names))
            raise UnknownModelError(
                f"the model {query.model!r:.100} is not served here, only {served}"
            )
        prompts = [(prompt, query.sampling) for prompt in query.prompts]
        # Tokenizing a long prompt here would hold up every other stream.
        generation = await asyncio.to_thread(
            self._frontend.start, prompts, query.speculation, query.hints, profile
        )
        try:
            async with aclosing(self._relay(generation, query.streams)) as batches:
                async for batch in batches:
                    yield batch
        except (RayError, RayServeException) as error:
            raise UnavailableError("the engine was lost; send the request again") from error

    async def status(self) -> dict[str, Any]:
        try:
            async with asyncio.timeout(_STATUS_TIMEOUT_S):
                answers = await self._router.broadcast("status").results_async(
                    return_exceptions=True
                )
        except (RayError, RayServeException, TimeoutError):
            answers = []
        replicas = [answer for answer in answers if isinstance(answer, dict)]
        workers = [worker for replica in replicas for worker in replica.pop("workers")]
        return {
            "model": self.model_names[0],
            "ready": bool(replicas),
            "replicas": replicas,
            "workers": workers,
        }

    async def _relay(
        self, generation: Generation, streams: bool
    ) -> AsyncGenerator[list[Completion], None]:
        streams = streams or generation.has_stop_strings
        messages = self._router.generate.options(stream=True).remote(generation.jobs, streams)
        try:
            message = await self._first(messages)
            while True:
                if isinstance(message, SpecrayError):
                    raise message
                yield generation.feed(message)
                if generation.finished:
                    return
                if stopped := generation.take_stopped():
                    aborting = self._router.broadcast("abort", stopped)
                    await aborting.results_async(return_exceptions=True)
                message = await anext(messages)
        finally:
            messages.cancel()

    async def _first(self, messages: AsyncIterator[Any]) -> Any:
        """With no Router alive, Serve would hold the call for ever."""
        first = asyncio.ensure_future(anext(messages))
        try:
            while not (await asyncio.wait([first], timeout=_LIVENESS_PERIOD_S))[0]:
                if not (await self.status())["ready"] and not first.done():
                    raise UnavailableError("no engine is running; try again shortly")
            return first.result()
        finally:
            first.cancel()


@contextmanager
def _grpc_errors(context: RayServegRPCContext) -> Iterator[None]:
    """Serve sends the code only if the call also raises."""
    try:
        yield
    except SpecrayError as error:
        context.set_code(grpc.StatusCode[error.grpc_code])
        context.set_details(str(error))
        raise
