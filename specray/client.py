"""The Python client, over gRPC."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import grpc
from google.protobuf.json_format import MessageToDict

from specray.api.completion import Completion
from specray.api.params import Prompt, SamplingParams, SpeculationParams
from specray.api.proto.convert import read_response, write_request
from specray.api.proto.inference_pb2 import StatusRequest
from specray.api.proto.inference_pb2_grpc import InferenceStub
from specray.errors import InvalidRequestError, SpecrayError, UnavailableError

_ERRORS = {error.grpc_code: error for error in (InvalidRequestError, UnavailableError)}


class Client:
    """A prompt is text, token ids, or a list of chat messages. Failures are SpecrayErrors."""

    def __init__(self, address: str = "127.0.0.1:9000", *, model: str | None = None) -> None:
        """`model` is needed only to select a profile."""
        self._model = model
        self._address = address
        self._channel = grpc.insecure_channel(address, [("grpc.max_receive_message_length", -1)])
        self._stub = InferenceStub(self._channel)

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
        request = write_request(prompt, sampling, speculation, model=self._model, **options)
        with self._own_errors():
            response = self._stub.Generate(request, timeout=timeout)
        return [read_response(choice) for choice in [response, *response.more_choices]]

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
        request = write_request(prompt, sampling, speculation, model=self._model, **options)
        call = self._stub.GenerateStream(request, timeout=timeout)
        try:
            with self._own_errors():
                yield from map(read_response, call)
        finally:
            call.cancel()

    def status(self, *, timeout: float | None = None) -> dict[str, Any]:
        """What HTTP's /status gives."""
        with self._own_errors():
            return MessageToDict(self._stub.Status(StatusRequest(), timeout=timeout).status)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @contextmanager
    def _own_errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            code = error.code().name
            message = f"{self._address} gave {code}: {error.details()}"
            raise _ERRORS.get(code, SpecrayError)(message) from error
