"""The Python clients, over gRPC.

A prompt is text, token ids, or a list of chat messages. `options` are those in docs/api.md, and
failures are SpecrayErrors.
"""

import codecs
import os
import ssl
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import grpc
from google.protobuf.json_format import MessageToDict

from specray.api.access import KEY_VARIABLE
from specray.api.completion import Completion
from specray.api.dialects.grpc.convert import read_response, write_prompt, write_settings
from specray.api.params import Prompt, SamplingParams, SpeculationParams
from specray.api.proto import inference_pb2 as pb
from specray.api.proto.inference_pb2_grpc import InferenceStub
from specray.errors import (
    ConfigError,
    InvalidRequestError,
    OverloadedError,
    SpecrayError,
    UnauthenticatedError,
    UnavailableError,
    UnknownModelError,
)

_KINDS = (
    InvalidRequestError,
    OverloadedError,
    UnauthenticatedError,
    UnavailableError,
    UnknownModelError,
)
_ERRORS = {error.grpc_code: error for error in _KINDS}


class _Connection:
    _channels: Any  # the module that opens them

    def __init__(
        self,
        address: str = "127.0.0.1:9000",
        *,
        api_key: str | None = None,
        model: str | None = None,
        tls: bool | str | Path = False,
    ) -> None:
        """`api_key` defaults to the environment's. `model` is needed only to select a profile.

        `tls` is True to trust the system's certificate authorities, or a PEM file of others.
        """
        self._address = address
        self._model = model or ""
        key = api_key or os.environ.get(KEY_VARIABLE)
        self._metadata = (("authorization", f"Bearer {key.strip()}"),) if key else ()
        options = [("grpc.max_receive_message_length", -1)]
        if tls in (False, None):  # an empty path is a mistake, not a wish for plain text
            self._channel = self._channels.insecure_channel(address, options)
        else:
            self._channel = self._channels.secure_channel(address, _credentials(tls), options)
        self._stub: Any = InferenceStub(self._channel)

    def _call(self, method: Any, request: object, timeout: float | None) -> Any:
        return method(request, timeout=timeout, metadata=self._metadata)

    def _request(
        self,
        prompt: Prompt,
        sampling: SamplingParams | None,
        speculation: SpeculationParams | None,
        options: dict[str, Any],
    ) -> pb.GenerateRequest:
        trace = options.pop("trace", False)
        fields = write_prompt(prompt, options) | write_settings(sampling, speculation)
        return pb.GenerateRequest(model=self._model, trace=trace, **fields)

    def _tokenize_request(self, prompt: Prompt, options: dict[str, Any]) -> pb.TokenizeRequest:
        """It takes all options of `generate`, and sends those that can change a prompt."""
        omits = not options.pop("add_special_tokens", True)
        known = pb.TokenizeRequest.DESCRIPTOR.fields_by_name
        fields = {name: x for name, x in write_prompt(prompt, options).items() if name in known}
        return pb.TokenizeRequest(model=self._model, omit_special_tokens=omits, **fields)

    @contextmanager
    def _own_errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            code = error.code().name
            if code == "RESOURCE_EXHAUSTED" and "larger than max" in (error.details() or ""):
                # gRPC's own refusal of a very large request, which no retry would help
                raise InvalidRequestError(f"{self._address}: {error.details()}") from error
            message = f"{self._address} gave {code}: {error.details()}"
            raise _ERRORS.get(code, SpecrayError)(message) from error


class Client(_Connection):
    _channels = grpc

    def generate(
        self,
        prompt: Prompt,
        sampling: SamplingParams | None = None,
        speculation: SpeculationParams | None = None,
        *,
        timeout: float | None = None,
        **options: Any,
    ) -> list[Completion]:
        """The prompt's `n` completions."""
        request = self._request(prompt, sampling, speculation, options)
        with self._own_errors():
            return _choices(self._call(self._stub.Generate, request, timeout))

    def stream(
        self,
        prompt: Prompt,
        sampling: SamplingParams | None = None,
        speculation: SpeculationParams | None = None,
        *,
        timeout: float | None = None,
        **options: Any,
    ) -> Iterator[Completion]:
        """Pieces as they are generated. Leaving the loop early stops the server's work."""
        request = self._request(prompt, sampling, speculation, options)
        call = self._call(self._stub.GenerateStream, request, timeout)
        try:
            with self._own_errors():
                yield from map(read_response, call)
        finally:
            call.cancel()

    def tokenize(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Any
    ) -> list[int]:
        request = self._tokenize_request(prompt, options)
        with self._own_errors():
            return list(self._call(self._stub.Tokenize, request, timeout).token_ids)

    def detokenize(self, token_ids: Sequence[int], *, timeout: float | None = None) -> str:
        request = pb.DetokenizeRequest(token_ids=token_ids)
        with self._own_errors():
            return str(self._call(self._stub.Detokenize, request, timeout).text)

    def status(self, *, timeout: float | None = None) -> dict[str, Any]:
        """What HTTP's /status gives."""
        with self._own_errors():
            return MessageToDict(self._call(self._stub.Status, pb.StatusRequest(), timeout).status)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncClient(_Connection):
    """`Client` for asyncio. Create it within the event loop that will use it."""

    _channels = grpc.aio

    async def generate(
        self,
        prompt: Prompt,
        sampling: SamplingParams | None = None,
        speculation: SpeculationParams | None = None,
        *,
        timeout: float | None = None,
        **options: Any,
    ) -> list[Completion]:
        request = self._request(prompt, sampling, speculation, options)
        with self._own_errors():
            return _choices(await self._call(self._stub.Generate, request, timeout))

    async def stream(
        self,
        prompt: Prompt,
        sampling: SamplingParams | None = None,
        speculation: SpeculationParams | None = None,
        *,
        timeout: float | None = None,
        **options: Any,
    ) -> AsyncIterator[Completion]:
        request = self._request(prompt, sampling, speculation, options)
        call = self._call(self._stub.GenerateStream, request, timeout)
        try:
            with self._own_errors():
                async for response in call:
                    yield read_response(response)
        finally:
            call.cancel()

    async def tokenize(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Any
    ) -> list[int]:
        request = self._tokenize_request(prompt, options)
        with self._own_errors():
            return list((await self._call(self._stub.Tokenize, request, timeout)).token_ids)

    async def detokenize(self, token_ids: Sequence[int], *, timeout: float | None = None) -> str:
        request = pb.DetokenizeRequest(token_ids=token_ids)
        with self._own_errors():
            return str((await self._call(self._stub.Detokenize, request, timeout)).text)

    async def status(self, *, timeout: float | None = None) -> dict[str, Any]:
        with self._own_errors():
            response = await self._call(self._stub.Status, pb.StatusRequest(), timeout)
        return MessageToDict(response.status)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


def _credentials(tls: bool | str | Path) -> grpc.ChannelCredentials:
    path = ssl.get_default_verify_paths().cafile if isinstance(tls, bool) else tls
    if path is None:  # the system has no such file; grpcio brings Mozilla's
        return grpc.ssl_channel_credentials()
    try:
        # grpcio would take any bytes, and then fail each call without naming the file.
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
        return grpc.ssl_channel_credentials(Path(path).read_bytes().removeprefix(codecs.BOM_UTF8))
    except OSError as error:
        raise ConfigError(f"cannot read PEM certificates from {str(path)!r}: {error}") from None


def _choices(response: pb.GenerateResponse) -> list[Completion]:
    return [read_response(choice) for choice in [response, *response.more_choices]]
