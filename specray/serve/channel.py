"""Plans and results over TCP: a round trip costs a small part of a Ray actor call's.

Both ends prove that they hold a one-time key, which travels through Ray. Messages are MessagePack,
checked against their type; nothing is unpickled.
"""

import contextlib
import secrets
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge, wait
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec

PlanT = TypeVar("PlanT")
ResultT = TypeVar("ResultT")
_HANDSHAKE_TIMEOUT_S = 5


class Endpoint(NamedTuple):
    host: str
    port: int
    key: bytes


class Listener:
    """A worker's end. It serves one engine, and listens no longer once that has connected."""

    def __init__(self, host: str) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._socket = socket.create_server((host, 0), family=family)
        self.endpoint = Endpoint(host, self._socket.getsockname()[1], secrets.token_bytes(32))

    def serve(self, execute: Callable[[PlanT], Any], plan_type: type[PlanT], replies: bool) -> None:
        """Returns when the engine has gone."""
        decoder = msgspec.msgpack.Decoder(plan_type)
        with self._accept() as connection, contextlib.suppress(EOFError, ConnectionError):
            while True:
                result = execute(decoder.decode(connection.recv_bytes()))
                if replies:
                    connection.send_bytes(msgspec.msgpack.encode(result))

    def _accept(self) -> Connection:
        with self._socket:
            while True:
                with self._socket.accept()[0] as peer:
                    _set_timeout(peer, socket.SO_RCVTIMEO, _HANDSHAKE_TIMEOUT_S)
                    connection = _wrap(peer)
                    try:
                        deliver_challenge(connection, self.endpoint.key)
                        answer_challenge(connection, self.endpoint.key)
                    except (AuthenticationError, AssertionError, EOFError, OSError):
                        connection.close()
                        continue
                    _set_timeout(peer, socket.SO_RCVTIMEO, 0)
                    return connection


class Channel(Generic[PlanT, ResultT]):
    """The engine's end: an executor. Every worker gets each plan, and the first one answers.

    Once any worker is lost, `closed` is done and all futures fail.
    """

    def __init__(
        self, endpoints: Sequence[Endpoint], result_type: type[ResultT], send_timeout_s: int = 0
    ) -> None:
        self.closed: Future[None] = Future()
        self._num_answered = 0
        self._decoder = msgspec.msgpack.Decoder(result_type)
        self._lock = threading.Lock()
        self._pending: deque[Future[ResultT]] = deque()
        self._sockets = [socket.create_connection(endpoint[:2]) for endpoint in endpoints]
        self._connections = [_wrap(peer) for peer in self._sockets]
        for peer, connection, endpoint in zip(
            self._sockets, self._connections, endpoints, strict=True
        ):
            _set_timeout(peer, socket.SO_SNDTIMEO, send_timeout_s)
            answer_challenge(connection, endpoint.key)
            deliver_challenge(connection, endpoint.key)
        threading.Thread(target=self._receive, daemon=True).start()

    @property
    def awaited(self) -> int | None:
        """The number of the plan whose result is due next, if any is."""
        return self._num_answered if self._pending else None

    def submit(self, plan: PlanT) -> Future[ResultT]:
        future: Future[ResultT] = Future()
        message = msgspec.msgpack.encode(plan)
        with self._lock:
            if self.closed.done():
                future.set_exception(ConnectionError("a worker is gone"))
                return future
            self._pending.append(future)
            try:
                for connection in self._connections:
                    connection.send_bytes(message)
            except OSError:
                self.close()
        return future

    def close(self) -> None:
        for peer in self._sockets:
            with contextlib.suppress(OSError):
                peer.shutdown(socket.SHUT_RDWR)  # which wakes every thread that waits on it

    def _receive(self) -> None:
        first = self._connections[0]
        try:
            # The others never write, so one of them is readable only when its worker has gone.
            while wait(self._connections) == [first]:
                result = self._decoder.decode(first.recv_bytes())
                self._num_answered += 1
                self._pending.popleft().set_result(result)
        except (EOFError, OSError):
            pass
        finally:
            self.close()
            with self._lock:
                for connection, peer in zip(self._connections, self._sockets, strict=True):
                    connection.close()
                    peer.close()
                while self._pending:
                    self._pending.popleft().set_exception(ConnectionError("a worker is gone"))
                self.closed.set_result(None)


def _wrap(peer: socket.socket) -> Connection:
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Connection(peer.dup().detach())


def _set_timeout(peer: socket.socket, option: int, seconds: int) -> None:
    """In the system, since a Connection bypasses Python's own timeouts. 0 waits for ever."""
    peer.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", seconds, 0))
