"""The Gateway deployment: both protocols on one side, token ids on the other."""

import asyncio
import os
from collections.abc import AsyncGenerator
from contextlib import aclosing
from time import monotonic
from typing import Any, NamedTuple

from fastapi import FastAPI
from ray.serve.handle import DeploymentHandle

from specray.api.access import KEY_VARIABLE, ApiKey, Capacity
from specray.api.completion import Completion
from specray.api.dialects.app import build_routes
from specray.api.frontend import Frontend
from specray.api.limits import MAX_CHOICES
from specray.api.query import Query
from specray.api.tokenizer import Tokenizer
from specray.config import Profile, ServeConfig
from specray.errors import InvalidRequestError, UnavailableError, UnknownModelError
from specray.resolved import ResolvedConfig
from specray.serve.grpc_methods import GrpcMethods
from specray.serve.metrics import MetricsExporter
from specray.serve.relay import Relay, RetryPolicy

_DRAIN_POLL_S = 0.1
_LIMIT_TTL_S = 5.0  # how long the replicas' max_model_len is remembered
_LIMIT_TIMEOUT_S = 1.0


class GatewaySettings(NamedTuple):
    model_names: tuple[str, ...]
    profiles: dict[str, Profile]
    api_key: ApiKey
    max_replicas: int
    max_queued_requests: int
    retries: RetryPolicy

    @classmethod
    def of(cls, config: ServeConfig) -> "GatewaySettings":
        return cls(
            config.model_names,
            config.profiles,
            ApiKey(config.api_key.get_secret_value() if config.api_key else None),
            config.max_replicas or config.num_replicas,
            config.max_queued_requests,
            RetryPolicy(config.hang_timeout_s, config.max_retries, config.recovery_timeout_s),
        )


class Gateway(GrpcMethods):
    def __init__(
        self, resolved: ResolvedConfig, settings: GatewaySettings, router: DeploymentHandle[Any]
    ) -> None:
        names, spec = settings.model_names, resolved.target.model
        self._profiles = dict.fromkeys(names, "") | {
            f"{name}:{profile}": profile for name in names for profile in settings.profiles
        }
        self.model_names = list(self._profiles)
        self.api_key = settings.api_key or ApiKey(os.environ.get(KEY_VARIABLE))
        tokenizer = Tokenizer.fetch(spec.tokenizer or spec, spec)
        self.frontend = Frontend(resolved, tokenizer, settings.profiles)
        self._relay = Relay(router, spec.identity, settings.retries)
        self._draining = False
        self._max_model_len, self._limit_expires = self.frontend.max_model_len, 0.0
        per_replica = resolved.target.max_num_seqs + settings.max_queued_requests
        self._capacity = Capacity(settings.max_replicas * per_replica)
        self._exporter = MetricsExporter(names[0])

    def __serve_build_asgi_app__(self) -> FastAPI:
        return build_routes(self)

    def find_profile(self, model: str | None) -> str:
        if (profile := self._profiles.get(model or self.model_names[0])) is None:
            served = ", ".join(map(repr, self.model_names))
            raise UnknownModelError(f"the model {model!r:.100} is not served here, only {served}")
        return profile

    async def generate(self, query: Query) -> AsyncGenerator[list[Completion], None]:
        profile = self.find_profile(query.model)
        if self._draining:
            raise UnavailableError("the server is shutting down")
        if query.num_choices > MAX_CHOICES:
            raise InvalidRequestError(
                f"prompts times n is {query.num_choices}, above {MAX_CHOICES}", param="n"
            )
        with self._capacity.hold(query.num_choices):
            # Tokenizing a long prompt here would hold up every other stream.
            generation = await asyncio.to_thread(self.frontend.start, query, profile)
            async with aclosing(self._relay.generate(generation, query.streams)) as batches:
                async for batch in batches:
                    yield batch

    async def max_model_len(self) -> int:
        """The least of the replicas' limits, which their caches may put below the configured one.

        While no replica answers, it is the last limit known.
        """
        if monotonic() >= self._limit_expires and (
            limits := await self._relay.ask_all("max_model_len", timeout_s=_LIMIT_TIMEOUT_S)
        ):
            self._max_model_len, self._limit_expires = min(limits), monotonic() + _LIMIT_TTL_S
        return self._max_model_len

    async def status(self) -> dict[str, Any]:
        replicas = await self._relay.ask_all("status")
        workers = [worker for replica in replicas for worker in replica.pop("workers")]
        return {
            "model": self.model_names[0],
            "models": self.model_names,
            "ready": bool(replicas) and not self._draining,
            "requests": self._capacity.num_held,
            "replicas": replicas,
            "workers": workers,
        }

    async def metrics(self) -> bytes:
        by_replica = dict(await self._relay.ask_all("metrics"))
        return self._exporter.render(by_replica, self._relay.num_resumed)

    async def drain(self) -> None:
        """Refuse new requests, and return when the last has ended. No route leads here."""
        self._draining = True
        while self._capacity.num_held:
            await asyncio.sleep(_DRAIN_POLL_S)
