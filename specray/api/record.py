"""What is known of one request, for its log line, its metrics and its span.

It holds nothing that a client wrote, apart from the id: no prompt, no key and no error's message.
"""

import logging
import time
import traceback
import uuid
from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import Self

from specray.api.completion import Completion
from specray.errors import SpecrayError
from specray.protocol.jobs import Job

logger = logging.getLogger(__name__)

ID_HEADER = "x-request-id"
CANCELLED = "cancelled"
_MAX_ID_LEN = 128
_TRACE_HEADERS = "traceparent", "tracestate"


class RequestRecord:
    """Times are those of `time.monotonic`. Each is None if the request did not get that far."""

    def __init__(self, route: str, headers: Mapping[str, str]) -> None:
        self.id = headers.get(ID_HEADER, "")[:_MAX_ID_LEN] or str(uuid.uuid4())
        self.route = route
        self.trace_headers = {name: headers[name] for name in _TRACE_HEADERS if name in headers}
        self.model: str | None = None  # only a name that is served
        self.profile = ""
        self.error: str | None = None  # its code, or CANCELLED
        self.num_resumed = 0
        self.arrived_at = self.ended_at = time.monotonic()
        self.queued_at: float | None = None  # it has been checked and tokenized
        self.admitted_at: float | None = None  # an engine has begun to read it
        self.first_token_at: float | None = None
        self.prompt_tokens = self.num_choices = 0
        self._latest: dict[int, Completion] = {}  # by choice; its counts are totals

    @classmethod
    def begin(cls, route: str, headers: Mapping[str, str]) -> Self:
        """Makes the record of the request that the calling task serves."""
        _current.set(record := cls(route, headers))
        return record

    @classmethod
    def current(cls) -> "RequestRecord":
        """A request that is not recorded gets one that nobody reads."""
        return _current.get(None) or cls("", {})

    def note_jobs(self, jobs: Sequence[Job]) -> None:
        self.queued_at, self.num_choices = time.monotonic(), len(jobs)
        self.prompt_tokens = sum(len(job.prompt_ids) for job in jobs if not job.sampling.choice)

    def note_pieces(self, pieces: Iterable[Completion]) -> None:
        self._latest.update((piece.index, piece) for piece in pieces)

    def note_start(self, admitted_ago_s: float, first_token_ago_s: float) -> None:
        """Only the first counts, if the request is resumed."""
        if self.admitted_at is None:
            now = time.monotonic()
            self.admitted_at, self.first_token_at = now - admitted_ago_s, now - first_token_ago_s

    def note_failure(self, error: BaseException) -> None:
        if self.error:
            return
        if isinstance(error, SpecrayError):
            self.error = error.code
        elif isinstance(error, Exception):
            self.error = SpecrayError.code
            # Without the exception's message, which may quote the prompt.
            frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
            details = {"fields": {"id": self.id}, "frames": frames}
            logger.error("A request failed with %s.", type(error).__name__, extra=details)
        elif not self.num_choices:
            self.error = CANCELLED

    def end(self) -> None:
        self.ended_at = time.monotonic()
        num_ended = sum(bool(each.finish_reason) for each in self._latest.values())
        if not self.error and num_ended < self.num_choices:
            self.error = CANCELLED

    @property
    def outcome(self) -> str:
        return self.error or ",".join(self.finish_reasons) or "ok"

    @property
    def finish_reasons(self) -> list[str]:
        return sorted({each.finish_reason for each in self._latest.values() if each.finish_reason})

    @property
    def queue_s(self) -> float | None:
        if self.queued_at is None or self.admitted_at is None:
            return None
        return self.admitted_at - self.queued_at

    @property
    def first_token_s(self) -> float | None:
        return None if self.first_token_at is None else self.first_token_at - self.arrived_at

    @property
    def total_s(self) -> float:
        return self.ended_at - self.arrived_at

    def count_tokens(self) -> dict[str, int]:
        """Over all choices. Empty if the request has reached no engine."""
        if self.queued_at is None:
            return {}
        pieces = self._latest.values()
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": sum(each.usage.completion_tokens for each in pieces),
            "drafted_tokens": sum(each.speculation.drafted_tokens for each in pieces),
            "accepted_tokens": sum(each.speculation.accepted_tokens for each in pieces),
        }


_current: ContextVar[RequestRecord] = ContextVar("request_record")
