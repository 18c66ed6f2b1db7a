"""The Gateway deployment: both protocols on one side, token ids on the other."""

import asyncio
import os
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any, NamedTuple

from fastapi import FastAPI
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from specray.api.access import KEY_VARIABLE, ApiKey, Capacity
from specray.api.completion import Completion
from specray.api.frontend import Frontend
from specray.api.generation import Generation
from specray.api.limits import MAX_CHOICES
from specray.api.openai.routes import build_routes
from specray.api.query import Query
from specray.api.tokenizer import Tokenizer
from specray.blueprint import Blueprint
from specray.config import Profile
from specray.errors import InvalidRequestError, SpecrayError, UnavailableError, UnknownModelError
from specray.models import hub
from specray.serve.grpc_methods import GrpcMethods
from specray.serve.metrics import Page

_LIVENESS_PERIOD_S = 2.0
_BROADCAST_TIMEOUT_S = 5.0


class GatewaySettings(NamedTuple):
    model_name: str
    profiles: dict[str, Profile]
    api_key: ApiKey
    num_replicas: int
    max_queued_requests: int


class Gateway(GrpcMethods):
    def __init__(
        self, blueprint: Blueprint, settings: GatewaySettings, router: DeploymentHandle[Any]
    ) -> None:
        name, spec = settings.model_name, blueprint.target.model
        self._profiles = {name: ""} | {
            f"{name}:{profile}": profile for profile in settings.profiles
        }
        self.model_names = list(self._profiles)
        self.api_key = settings.api_key or ApiKey(os.environ.get(KEY_VARIABLE))
        tokenizer = Tokenizer(hub.fetch_metadata(spec.name, spec.revision))
        self.frontend = Frontend(blueprint, tokenizer, settings.profiles)
        self._router: Any = router
        per_replica = blueprint.target.max_num_seqs + settings.max_queued_requests
        self._capacity = Capacity(settings.num_replicas * per_replica)
        self._page = Page(name, settings.num_replicas)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return build_routes(self)

    def find_profile(self, model: str | None) -> str:
        if (profile := self._profiles.get(model or self.model_names[0])) is None:
            served = ", ".join(map(repr, self.model_names))
            raise UnknownModelError(f"the model {model!r:.100} is not served here, only {served}")
        return profile

    async def generate(self, query: Query) -> AsyncGenerator[list[Completion], None]:
        profile = self.find_profile(query.model)
        if query.num_choices > MAX_CHOICES:
            raise InvalidRequestError(
                f"prompts times n is {query.num_choices}, above {MAX_CHOICES}"
            )
        with self._capacity.hold(query.num_choices):
            # Tokenizing a long prompt here would hold up every other stream.
            generation = await asyncio.to_thread(self.frontend.start, query, profile)
            try:
                async with aclosing(self._relay(generation, query.streams)) as batches:
                    async for batch in batches:
                        yield batch
            except (RayError, RayServeException) as error:
                raise UnavailableError("the engine was lost; send the request again") from error

    async def status(self) -> dict[str, Any]:
        replicas = await self._ask_all("status")
        workers = [worker for replica in replicas for worker in replica.pop("workers")]
        return {
            "model": self.model_names[0],
            "models": self.model_names,
            "ready": bool(replicas),
            "replicas": replicas,
            "workers": workers,
        }

    async def metrics(self) -> bytes:
        return self._page.render(dict(await self._ask_all("metrics")))

    async def _ask_all(self, method: str, *arguments: object) -> list[Any]:
        """The answers of the Routers that are alive."""
        try:
            async with asyncio.timeout(_BROADCAST_TIMEOUT_S):
                asking = self._router.broadcast(method, *arguments)
                answers = await asking.results_async(return_exceptions=True)
        except (RayError, RayServeException, TimeoutError):
            return []
        return [answer for answer in answers if not isinstance(answer, BaseException)]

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
                    await self._ask_all("abort", stopped)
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
