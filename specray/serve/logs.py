"""How specray's processes write their logs, and the line for a request."""

import json
import logging
import os
import re
import sys
import traceback
from datetime import UTC, datetime

from specray.api.record import RequestRecord
from specray.printable import printable

FILE_VARIABLE = "SPECRAY_LOG_FILE"
_PLAIN_VALUE = re.compile(r"[\w./:,@+-]+", re.ASCII)

logger = logging.getLogger(__name__)
format_in_use = "text"  # a Router passes it on to its workers


def forward_unchanged() -> None:
    """Must come before Ray is imported. It would prefix workers' lines, and merge similar ones."""
    os.environ.setdefault("RAY_DISABLE_WORKER_LOG_PREFIX", "1")
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")


def configure(role: str, log_format: str) -> None:
    """Call this once in each process. Ray forwards a worker's stderr to `specray serve`."""
    global format_in_use
    format_in_use = log_format
    own = logging.getLogger("specray")
    own.setLevel(logging.INFO)
    own.handlers = [logging.StreamHandler(sys.__stderr__)]  # Serve may have replaced sys.stderr
    formatter = LineFormatter(role, log_format)
    own.handlers[0].setFormatter(formatter)
    if path := os.environ.get(FILE_VARIABLE):
        try:
            own.addHandler(logging.FileHandler(path, encoding="utf-8"))
            own.handlers[1].setFormatter(formatter)
        except OSError as error:
            logger.warning("%s cannot be opened: %s", FILE_VARIABLE, error)


def log_request(record: RequestRecord, trace_id: str | None) -> None:
    counts = record.count_tokens()
    num_drafted = counts.get("drafted_tokens")
    fields = {
        "id": record.id,
        "route": record.route,
        "model": record.model,
        "outcome": record.outcome,
        **counts,
        "acceptance": counts["accepted_tokens"] / num_drafted if num_drafted else None,
        "queue_s": record.queue_s,
        "first_token_s": record.first_token_s,
        "total_s": record.total_s,
        "resumed": record.num_resumed or None,
        "trace_id": trace_id,
    }
    known = {name: _round(value) for name, value in fields.items() if value is not None}
    logger.info("request", extra={"fields": known})


class LineFormatter(logging.Formatter):
    """As JSON, every record is one line. As text, only a traceback takes more."""

    def __init__(self, role: str, log_format: str) -> None:
        super().__init__()
        self._role = role
        self._is_json = log_format == "json"

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields = getattr(record, "fields", {})
        error = record.exc_info and record.exc_info[1]
        trace = "".join(traceback.format_exception(error)).rstrip() if error else ""
        trace = getattr(record, "frames", trace)
        if self._is_json:
            head = {"time": time, "level": record.levelname, "role": self._role}
            line = head | {"pid": record.process, "message": record.getMessage(), **fields}
            return json.dumps(line | ({"traceback": trace} if trace else {}))
        words = [time, record.levelname, f"{self._role}[{record.process}]"]
        words.append(printable(record.getMessage()))
        words += (f"{name}={_quote(value)}" for name, value in fields.items())
        return "\n".join(filter(None, [" ".join(words), trace]))


def _round(value: object) -> object:
    return round(value, 4) if isinstance(value, float) else value


def _quote(value: object) -> str:
    is_plain = isinstance(value, str) and _PLAIN_VALUE.fullmatch(value)
    return str(value) if is_plain else json.dumps(value, separators=(",", ":"))
