"""Plans and results over TCP: a round trip costs a small part of a Ray actor call's.

Both ends prove that they hold a one-time key, which travels through Ray. Messages are MessagePack,
checked against their type; nothing is unpickled.
"""

import contextlib
import math
import secrets
import select
import socket
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec

PlanT = TypeVar("PlanT")
ResultT = TypeVar("ResultT")
_HANDSHAKE_TIMEOUT_S = 5
_IDLE_PERIOD_S = 0.05
_LONGEST_POLL_S = 60
_READ_BYTES = 1 << 16
_HEADER = 4  # bytes of a message's length, which a Connection puts before it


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

    def serve(
        self,
        execute: Callable[[PlanT], Any],
        plan_type: type[PlanT],
        replies: bool,
        after_reply: Callable[[], None] = lambda: None,
    ) -> None:
        """Returns when the engine has gone."""
        decoder = msgspec.msgpack.Decoder(plan_type)
        with self._accept() as connection, contextlib.suppress(EOFError, ConnectionError):
            while True:
                result = execute(decoder.decode(connection.recv_bytes()))
                if replies:
                    connection.send_bytes(msgspec.msgpack.encode(result))
                after_reply()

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

    The thread that waits for a result reads it, which saves waking a second thread in every step.
    Once any worker is lost, `closed` is done and all futures fail.
    """

    def __init__(
        self, endpoints: Sequence[Endpoint], result_type: type[ResultT], send_timeout_s: int = 0
    ) -> None:
        self.closed: Future[None] = Future()
        self._num_answered = 0
        self._decoder = msgspec.msgpack.Decoder(result_type)
        self._sending, self._receiving = threading.Lock(), threading.Lock()
        self._pending: deque[Future[ResultT]] = deque()
        self._sockets = [socket.create_connection(endpoint[:2]) for endpoint in endpoints]
        self._connections = [_wrap(peer) for peer in self._sockets]
        self._buffer = bytearray()
        self._poller = select.poll()
        for peer, connection, endpoint in zip(
            self._sockets, self._connections, endpoints, strict=True
        ):
            _set_timeout(peer, socket.SO_SNDTIMEO, send_timeout_s)
            answer_challenge(connection, endpoint.key)
            deliver_challenge(connection, endpoint.key)
            self._poller.register(connection, select.POLLIN)
        threading.Thread(target=self._receive_while_idle, daemon=True).start()

    @property
    def awaited(self) -> int | None:
        """The number of the plan whose result is due next, if any is."""
        return self._num_answered if self._pending else None

    def submit(self, plan: PlanT) -> Future[ResultT]:
        future: Future[ResultT] = _Reply(self._receive)
        message = msgspec.msgpack.encode(plan)
        with self._sending:
            if not self._connections:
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

    def _receive(self, is_done: Callable[[], bool], timeout_s: float | None) -> None:
        """Read results until `is_done`, or until the time is up."""
        deadline = math.inf if timeout_s is None else time.monotonic() + timeout_s
        if not self._receiving.acquire(timeout=-1 if timeout_s is None else max(timeout_s, 0)):
            return
        try:
            while self._connections and not is_done():
                left_ms = min(max(deadline - time.monotonic(), 0), _LONGEST_POLL_S) * 1000
                if ready := self._poller.poll(left_ms):
                    self._read_results([descriptor for descriptor, _ in ready])
                elif not left_ms:
                    return
        finally:
            self._receiving.release()

    def _read_results(self, readable: list[int]) -> None:
        """It reads only what has arrived, so a worker that stalls in mid-message blocks nobody."""
        buffer = self._buffer
        try:
            # The others never write, so one of them is readable only when its worker has gone.
            is_first = readable == [self._connections[0].fileno()]
            if not (is_first and (part := self._sockets[0].recv(_READ_BYTES))):
                raise EOFError
            buffer += part
            while len(buffer) >= (end := _HEADER + int.from_bytes(buffer[:_HEADER])):
                result = self._decoder.decode(buffer[_HEADER:end])
                del buffer[:end]
                self._num_answered += 1
                self._pending.popleft().set_result(result)
        except (EOFError, OSError, msgspec.DecodeError):
            self._fail()

    def _fail(self) -> None:
        self.close()
        with self._sending:
            for connection, peer in zip(self._connections, self._sockets, strict=True):
                connection.close()
                peer.close()
            self._connections = []
            while self._pending:
                self._pending.popleft().set_exception(ConnectionError("a worker is gone"))
            self.closed.set_result(None)

    def _receive_while_idle(self) -> None:
        """Notices a lost worker, and reads the results that nobody waits for."""
        while self._connections:
            time.sleep(_IDLE_PERIOD_S)
            self._receive(lambda: False, 0)


class _Reply(Future[ResultT]):
    def __init__(self, receive: Callable[[Callable[[], bool], float | None], None]) -> None:
        super().__init__()
        self._receive = receive

    def done(self) -> bool:
        self._receive(super().done, 0)
        return super().done()

    def result(self, timeout: float | None = None) -> ResultT:
        self._receive(super().done, timeout)
        return super().result(0)


def _wrap(peer: socket.socket) -> Connection:
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Connection(peer.dup().detach())


def _set_timeout(peer: socket.socket, option: int, seconds: int) -> None:
    """In the system, since a Connection bypasses Python's own timeouts. 0 waits for ever."""
    peer.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", seconds, 0))
