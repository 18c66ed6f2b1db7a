"""Arms that are servers: any with OpenAI's chat route, or specray's gRPC."""

import contextlib
import json
import os
import re
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any

import httpx
from httpx_sse import aconnect_sse

from specray.api.access import KEY_VARIABLE
from specray.api.completion import Completion
from specray.api.params import SamplingParams, SpeculationParams
from specray.bench.arm import Arm, Chat, Counts, Event, Totals, read
from specray.client import AsyncClient
from specray.errors import ConfigError, InvalidRequestError, SpecrayError
from specray.validation import parse

_TIMEOUT_S = 600  # of silence
_PROBE = [{"role": "user", "content": "Hello"}]
_ARM = re.compile(r"(?:([^=]+)=)?((https?|grpc)://[^\s/]+\S*)(?:\s+(.+))?", re.S)


def parse_arm(text: str) -> Arm:
    if not (match := _ARM.fullmatch(text.strip())):
        raise ConfigError(
            f"--arm {text!r} is not [NAME=]URL [JSON], with http://, https:// or grpc://"
        )
    name, url, scheme, fields = match.groups()
    try:
        own = json.loads(fields or "{}")
    except ValueError as error:
        raise ConfigError(f"--arm {text!r}: its request fields are no JSON: {error}") from None
    if not isinstance(own, dict):
        raise ConfigError(f"--arm {text!r}: its request fields must be a JSON object")
    return (GrpcArm if scheme == "grpc" else HttpArm)(name or url, url, own)


class HttpArm(Arm):
    def __init__(self, name: str, url: str, fields: Mapping[str, Any]) -> None:
        self.name = name
        self._url = url.rstrip("/").removesuffix("/v1")
        self._fields = dict(fields)
        self._is_strict = False  # it refuses what vLLM has added to OpenAI's fields

    async def open(self) -> None:
        key = self._fields.pop("api_key", None) or os.environ.get(KEY_VARIABLE)
        with self._own_errors():
            self._client = httpx.AsyncClient(
                base_url=self._url,
                headers={"Authorization": f"Bearer {key.strip()}"} if key else None,
                timeout=_TIMEOUT_S,
                limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            )
            if "model" not in self._fields:
                listing = (await self._client.get("/v1/models")).raise_for_status().json()
                self._fields["model"] = listing["data"][0]["id"]
        try:
            await read(self.stream(_PROBE, {"max_tokens": 2, "cache_salt": "probe"}))
        except InvalidRequestError:
            self._is_strict = True

    async def stream(self, chat: Chat, settings: Mapping[str, Any]) -> AsyncIterator[Event]:
        options = {"include_usage": True, "continuous_usage_stats": True}
        body = {"messages": chat, "stream": True, "stream_options": options, **settings}
        if self._is_strict:
            del options["continuous_usage_stats"]
            body.pop("cache_salt", None)
        with self._own_errors():
            route = "POST", "/v1/chat/completions"
            async with aconnect_sse(self._client, *route, json=body | self._fields) as source:
                if source.response.is_error:
                    code, text = source.response.status_code, await source.response.aread()
                    kind = InvalidRequestError if code in (400, 422) else SpecrayError
                    raise kind(f"status {code}: {text.decode(errors='replace')}")
                async for message in source.aiter_sse():
                    if message.data not in ("", "[DONE]"):
                        yield _read_chunk(message.json())

    async def totals(self) -> Totals | None:
        with contextlib.suppress(SpecrayError), self._own_errors():  # only specray has them
            return Totals.of((await self._client.get("/status")).json())
        return None

    async def close(self) -> None:
        if hasattr(self, "_client"):
            await self._client.aclose()

    @contextlib.contextmanager
    def _own_errors(self) -> Iterator[None]:
        try:
            yield
        except SpecrayError:
            raise
        except (httpx.HTTPError, httpx.InvalidURL, LookupError, TypeError, ValueError) as error:
            raise SpecrayError(f"{self._url} gave {error!r}") from None


def _read_chunk(chunk: Mapping[str, Any]) -> Event:
    if "error" in chunk:
        raise SpecrayError(f"the stream ended with {chunk['error']}")
    usage, timings = chunk.get("usage") or {}, chunk.get("timings") or {}
    steps = (chunk.get("speculation") or {}).get("target_steps")
    if "draft_n_accepted" in timings:  # llama.cpp's
        steps = timings["predicted_n"] - timings["draft_n_accepted"]
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    has_tokens = any(
        choice.get("finish_reason")  # the last token may have no text
        or any(value for key, value in (choice.get("delta") or {}).items() if key != "role")
        for choice in chunk.get("choices") or ()
    )
    counts = Counts(usage.get("completion_tokens"), usage.get("prompt_tokens"), cached, steps)
    return Event(has_tokens, counts)


class GrpcArm(Arm):
    def __init__(self, name: str, url: str, fields: Mapping[str, Any]) -> None:
        self.name = name
        self._address = url.removeprefix("grpc://").rstrip("/")
        self._fields = dict(fields)

    async def open(self) -> None:
        own = {name: self._fields.pop(name, None) for name in ("api_key", "model")}
        self._client = AsyncClient(self._address, **own)

    async def stream(self, chat: Chat, settings: Mapping[str, Any]) -> AsyncIterator[Event]:
        sampling, speculation, options = split_fields({**settings, **self._fields})
        async for piece in self._client.stream(chat, sampling, speculation, **options):
            yield describe(piece)

    async def totals(self) -> Totals:
        return Totals.of(await self._client.status(timeout=_TIMEOUT_S))

    async def close(self) -> None:
        if hasattr(self, "_client"):
            await self._client.close()


def split_fields(
    fields: dict[str, Any],
) -> tuple[SamplingParams, SpeculationParams, dict[str, Any]]:
    """An HTTP request's fields, as the Python interfaces take them."""
    sampling = {name: fields.pop(name) for name in SamplingParams.model_fields if name in fields}
    speculation = parse(SpeculationParams, fields.pop("speculation", {}), InvalidRequestError)
    return parse(SamplingParams, sampling, InvalidRequestError), speculation, fields


def describe(piece: Completion) -> Event:
    usage = piece.usage
    counts = usage.completion_tokens, usage.prompt_tokens, usage.cached_tokens
    return Event(True, Counts(*counts, piece.speculation.target_steps))
