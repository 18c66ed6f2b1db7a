"""Arms that are servers: any with OpenAI's chat route, or specray's gRPC."""

import contextlib
import json
import re
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any
from urllib.parse import unquote, urlsplit

import httpx
from httpx_sse import aconnect_sse

from specray.address import parse_address
from specray.api.completion import Completion
from specray.api.params import SamplingParams, SpeculationParams
from specray.bench.arm import Arm, Chat, Counts, Event, Totals, read
from specray.bench.keys import hide_key, take_key
from specray.client import AsyncClient
from specray.errors import ConfigError, InvalidRequestError, SpecrayError
from specray.validation import parse

_TIMEOUT_S = 600  # of silence
_PROBE = [{"role": "user", "content": "Hello"}]
# An OSError comes from an SSL_CERT_FILE that cannot be read.
_HTTP_FAULTS = httpx.HTTPError, httpx.InvalidURL, LookupError, OSError, TypeError, ValueError
_ARM = re.compile(r"(?:([^=]+)=)?((https?|grpcs?)://[^\s/]+\S*)(?:\s+(.+))?", re.S)
_LOGIN = re.compile(r"(?<=://)[^/]*@")  # USER:PASSWORD@


class RemoteArm(Arm):
    def __init__(self, name: str, url: str, fields: Mapping[str, Any]) -> None:
        self.name = name
        self.host = urlsplit(url).hostname or ""
        self._fields = dict(fields)
        self.key = take_key(self._fields)


def parse_arm(text: str) -> RemoteArm:
    """Its errors never quote the text, which may hold a key."""
    if not (match := _ARM.fullmatch(text.strip())):
        raise ConfigError("it is not [NAME=]URL [JSON], with http, https, grpc or grpcs")
    name, url, scheme, fields = match.groups()
    try:
        own = json.loads(fields or "{}")
    except ValueError as error:
        raise ConfigError(f"its request fields are no JSON: {error}") from None
    if not isinstance(own, dict):
        raise ConfigError("its request fields must be a JSON object")
    kind = GrpcArm if scheme.startswith("grpc") else HttpArm
    try:
        return kind(name or _LOGIN.sub("", url), url, own)
    except ValueError as error:
        raise ConfigError(str(error)) from None


class HttpArm(RemoteArm):
    def __init__(self, name: str, url: str, fields: Mapping[str, Any]) -> None:
        super().__init__(name, url, fields)
        # Errors quote the URL, so a login is kept apart from it.
        self._url = _LOGIN.sub("", url).rstrip("/").removesuffix("/v1")
        parts = urlsplit(url)
        login = unquote(parts.username or ""), unquote(parts.password or "")
        self._login = login if any(login) else None
        self._is_strict = False  # it refuses what vLLM has added to OpenAI's fields

    async def open(self) -> None:
        with self._own_errors():
            self._client = httpx.AsyncClient(
                base_url=self._url,
                auth=self._login,
                headers={"Authorization": f"Bearer {self.key}"} if self.key else None,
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
                    said = hide_key(text.decode(errors="replace"), self.key)
                    raise kind(f"status {code}: {said}")
                async for message in source.aiter_sse():
                    if message.data not in ("", "[DONE]"):
                        if "error" in (chunk := message.json()):
                            said = hide_key(str(chunk["error"]), self.key)
                            raise SpecrayError(f"the stream ended with {said}")
                        yield _read_chunk(chunk)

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
        except _HTTP_FAULTS as error:
            raise SpecrayError(f"{self._url} gave {error!r}") from None


def _read_chunk(chunk: Mapping[str, Any]) -> Event:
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


class GrpcArm(RemoteArm):
    def __init__(self, name: str, url: str, fields: Mapping[str, Any]) -> None:
        super().__init__(name, url, fields)
        self._address = parse_address(url)

    async def open(self) -> None:
        self._client = AsyncClient(
            self._address.target,
            api_key=self.key or "none",  # without one, the client would send the environment's
            model=self._fields.pop("model", None),
            tls=self._address.tls,
        )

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
