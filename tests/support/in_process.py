"""The real Gateway, routes, gRPC methods and EngineService on loopback ports, without Ray.

Only Serve is replaced: its proxy by uvicorn and grpc.aio, and its handle by `LocalHandle`.
"""

import asyncio
import contextlib
import inspect
import pickle
import socket
import threading
from concurrent.futures import Future
from functools import partial
from types import SimpleNamespace

import grpc
import uvicorn
from grpc_health.v1.health_pb2_grpc import add_HealthServicer_to_server
from ray.serve._private.http_util import RequestIdMiddleware
from ray.serve.exceptions import RayServeException

from specray import LLM
from specray.api.proto.inference_pb2_grpc import add_InferenceServicer_to_server
from specray.config import ServeConfig
from specray.errors import SpecrayError
from specray.serve.app import resolve_for_serving
from specray.serve.engine_service import EngineService
from specray.serve.gateway import Gateway, GatewaySettings
from tests.support.engines import LocalWorkers
from tests.support.server import Service


def _copy(value):
    """As if it had gone to another process."""
    return pickle.loads(pickle.dumps(value))


class LocalHandle:
    """Stands for the Routers' DeploymentHandle. The first replica gets every request."""

    def __init__(self, replicas):
        self.replicas = replicas
        self.generate = SimpleNamespace(options=lambda **_: self)

    def remote(self, *arguments):
        return _Stream(self.replicas[0].generate(*_copy(arguments)))

    def broadcast(self, method, *arguments):
        async def call(replica):
            return _copy(await getattr(replica, method)(*_copy(arguments)))

        async def results():
            if not self.replicas:
                raise RayServeException("no replica is up")
            return [SimpleNamespace(get_async=partial(call, each)) for each in self.replicas]

        return SimpleNamespace(_fetch_replica_results_async=results)


class _Stream:
    """Like Serve, it runs the generator whether or not anyone reads."""

    def __init__(self, messages):
        self._queue = asyncio.Queue()
        self.cancel = asyncio.create_task(self._fill(messages)).cancel

    async def _fill(self, messages):
        try:
            async for message in messages:
                self._queue.put_nowait((_copy(message), None))
            raise StopAsyncIteration
        except Exception as error:
            self._queue.put_nowait((None, error))

    async def __anext__(self):
        message, error = await self._queue.get()
        if error:
            raise error
        return message


class _Servicer:
    """Calls the Gateway's methods as Serve does, and sends the status that they have set."""

    def __init__(self, gateway):
        self._gateway = gateway

    def __getattr__(self, name):
        async def call(request, context):
            method = getattr(self._gateway, name)
            takes_context = "grpc_context" in inspect.signature(method).parameters
            result = method(request, context) if takes_context else method(request)
            with contextlib.suppress(SpecrayError):
                if not inspect.isasyncgen(result):
                    return await result
                async with contextlib.aclosing(result):
                    async for response in result:
                        await context.write(response)
                return None
            return await context.abort(context.code(), context.details())

        return call


class InProcessServer(Service):
    """Takes the settings of `specray serve`."""

    def __init__(self, build=LLM, **settings):
        self._build = build
        self.key = settings.get("api_key")
        self._config = ServeConfig(**settings)
        self._resolved = resolve_for_serving(self._config, has_gpu=False)
        self._failures = []

    def __enter__(self):
        started, workers = Future(), LocalWorkers(self._config, self._build)

        def run():
            try:
                asyncio.run(self._serve(workers, started))
            except BaseException as error:
                self._failures.append(error)
                if not started.done():
                    started.set_exception(error)

        self._thread = threading.Thread(target=run, daemon=True)
        self._thread.start()
        started.result(60)
        return self

    def __exit__(self, *exception):
        self._http.should_exit = True
        self._thread.join(60)
        assert self._failures == []

    def reconfigure(self, user_config):
        asyncio.run_coroutine_threadsafe(self.gateway.reconfigure(user_config), self.loop).result()

    async def _serve(self, workers, started):
        resolved, on_failure = self._resolved, self._failures.append
        replica = EngineService("local", resolved, workers.engine, workers, 5, on_failure)
        gateway = Gateway(resolved, GatewaySettings.of(self._config), LocalHandle([replica]))
        self.gateway, self.loop = gateway, asyncio.get_running_loop()
        self.engine = workers.engine
        rpc = grpc.aio.server(options=[("grpc.max_receive_message_length", -1)])
        add_InferenceServicer_to_server(_Servicer(gateway), rpc)
        add_HealthServicer_to_server(_Servicer(gateway), rpc)
        self.grpc_address = f"127.0.0.1:{rpc.add_insecure_port('127.0.0.1:0')}"
        await rpc.start()
        routes = RequestIdMiddleware(gateway.__serve_build_asgi_app__())
        self._http = uvicorn.Server(
            uvicorn.Config(routes, log_config=None, ws="none", timeout_graceful_shutdown=1)
        )
        with socket.create_server(("127.0.0.1", 0)) as listener:
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            started.set_result(None)
            await self._http.serve([listener])
        await rpc.stop(None)
