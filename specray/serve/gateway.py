"""The Gateway deployment: both protocols on one side, token ids on the other."""

import asyncio
import logging
import math
import os
import sys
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
from specray.api.record import RequestRecord
from specray.api.tokenizer import Tokenizer
from specray.config import ServeConfig
from specray.errors import ConfigError, InvalidRequestError, UnavailableError, UnknownModelError
from specray.resolved import ResolvedConfig
from specray.serve import logs
from specray.serve.exporter import MetricsExporter
from specray.serve.grpc_methods import GrpcMethods
from specray.serve.ray_compat import free_failed_batches
from specray.serve.readiness import Readiness
from specray.serve.relay import Relay, RetryPolicy
from specray.serve.tuning import REFUSED, Tuning, apply_user_config

logger = logging.getLogger(__name__)

_DRAIN_POLL_S = 0.1
_LIMIT_TTL_S = 5.0  # how long the replicas' max_model_len is remembered
_LIMIT_TIMEOUT_S = 1.0
_READINESS_WAIT_S = 0.3


class GatewaySettings(NamedTuple):
    config: ServeConfig  # without its key, since Ray stores this
    api_key: ApiKey

    @classmethod
    def of(cls, config: ServeConfig) -> "GatewaySettings":
        key = ApiKey(config.api_key.get_secret_value() if config.api_key else None)
        return cls(config.model_copy(update={"api_key": None}), key)


class Gateway(GrpcMethods):
    def __init__(
        self, resolved: ResolvedConfig, settings: GatewaySettings, router: DeploymentHandle[Any]
    ) -> None:
        # By default a thread that reads a large request makes the loop wait 5 ms at each call.
        sys.setswitchinterval(0.0005)
        free_failed_batches()
        config, spec = settings.config, resolved.target.model
        logs.configure("gateway", config.log_format)
        self._config, self._resolved = config, resolved
        self.api_key = settings.api_key or ApiKey(os.environ.get(KEY_VARIABLE))
        self.frontend = Frontend(resolved, Tokenizer.fetch(spec.tokenizer or spec, spec))
        self._tune(Tuning.of(config, resolved))
        self._refusal: str | None = None  # of the last user_config
        retries = RetryPolicy(config.hang_timeout_s, config.max_retries, config.recovery_timeout_s)
        self._relay = Relay(router, spec.identity, retries)
        self._readiness = Readiness(self._has_replica, _READINESS_WAIT_S)
        self._draining = False
        self._max_model_len, self._limit_expires = self.frontend.max_model_len, 0.0
        self._capacity = Capacity(config.count_most_answers(resolved.target.max_num_seqs))
        self._exporter = MetricsExporter(config.model_names[0])
        self._spans = None
        if config.otlp_traces_endpoint:
            from specray.serve.tracing import SpanWriter  # OpenTelemetry is slow to import

            self._spans = SpanWriter(config.otlp_traces_endpoint)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return build_routes(self, self._config.allowed_origins)

    async def reconfigure(self, user_config: object) -> None:
        """Serve calls this. It never raises, since Serve would then stop the Gateway."""
        self._refusal = await self.retune(user_config)
        if self._refusal:
            logger.error(REFUSED, self._refusal)

    async def retune(self, user_config: object) -> str | None:
        """Applies all of the settings, or none and says why. No route leads here."""
        try:
            tuning = Tuning.of(apply_user_config(self._config, user_config), self._resolved)
        except ConfigError as error:
            return error.brief
        if tuning != self._tuning:
            self._tune(tuning)
            logger.info("New requests use new settings.", extra={"fields": tuning.describe()})
        return None

    def find_profile(self, model: str | None) -> str:
        name = model or self.model_names[0]
        if (profile := self._profiles.get(name)) is None:
            served = ", ".join(map(repr, self.model_names))
            raise UnknownModelError(f"the model {model!r:.100} is not served here, only {served}")
        record = RequestRecord.current()
        record.model, record.profile = name, profile
        return profile

    async def generate(self, query: Query) -> AsyncGenerator[list[Completion], None]:
        record = RequestRecord.current()
        try:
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
                record.note_jobs(generation.jobs)
                async with aclosing(self._relay.generate(generation, query.streams)) as batches:
                    async for batch in batches:
                        yield batch
        except Exception as error:  # a stream that has begun sends it as an event
            record.note_failure(error)
            raise

    def report(self, record: RequestRecord) -> None:
        self._exporter.count(record)
        trace_id = self._spans.write(record) if self._spans else None
        if self._config.log_requests:
            logs.log_request(record, trace_id)

    async def count_refusals(self, code: str, count: int) -> None:
        """For requests that Serve's proxy has refused, and that never came here."""
        self._exporter.num_errors[code] += count
        details = {"fields": {"outcome": code, "count": count}}
        logger.warning("The proxy has refused requests.", extra=details)

    async def ping(self) -> None:
        """Tells Serve's proxy that the calls which it sent earlier have begun."""

    async def is_ready(self) -> bool:
        return not self._draining and await self._readiness.get()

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
            "speculative_model": self._config.speculative_model,
            "tuning": self._tuning.describe() | {"refusal": self._refusal},
            "ready": bool(replicas) and not self._draining,
            "requests": self._capacity.num_held,
            "replicas": replicas,
            "workers": workers,
        }

    async def metrics(self) -> bytes:
        by_replica = dict(await self._relay.ask_all("metrics"))
        return self._exporter.render(by_replica, self._relay.num_resumed, bool(self._refusal))

    async def drain(self) -> None:
        """Refuse new requests, and return when the last has ended. No route leads here."""
        self._draining = True
        while self._capacity.num_held:
            await asyncio.sleep(_DRAIN_POLL_S)
        if self._spans:
            await asyncio.to_thread(self._spans.flush)

    async def _has_replica(self) -> bool:
        has_replica = bool(await self._relay.ask_all("max_model_len"))
        if self._readiness.last_answer and not has_replica:
            logger.error("No replica can serve.")
        elif self._readiness.last_answer is False and has_replica:
            logger.info("A replica can serve again.")
        return has_replica

    def _tune(self, tuning: Tuning) -> None:
        names, self._tuning = self._config.model_names, tuning
        self._profiles = dict.fromkeys(names, "") | {
            f"{name}:{profile}": profile for name in names for profile in tuning.profiles
        }
        self.model_names = list(self._profiles)
        max_step_s = (tuning.max_step_ms or math.inf) / 1000
        self.frontend.tune(tuning.speculation, tuning.profiles, max_step_s)
