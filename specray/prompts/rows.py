"""Splits a file of JSON Lines, JSON, CSV or plain text into rows, each with its line's number."""

import csv
import io
import json
import logging
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bs4 import UnicodeDammit

from specray.errors import ConfigError

logger = logging.getLogger(__name__)

PROMPT_KEYS = (
    "messages",
    "conversations",
    "turns",
    "prompt",
    "question",
    "instruction",
    "input",
    "text",
)
_DELIMITERS = "\t;|,"  # the comma is last, since a heading may well hold one


def read_rows(path: Path) -> Iterator[tuple[int, Any]]:
    """The iterator's errors name a line, but not the file."""
    text, suffix = _read_text(path), path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        return _csv_rows(text)
    if suffix in (".json", ".jsonl", ".ndjson") or (
        suffix != ".txt" and re.match(r"\s*[\[{]", text)
    ):
        return _json_rows(text)
    return ((n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip())


def _read_text(path: Path) -> str:
    try:
        # It goes by the byte order mark, or else takes the first of these that fits.
        decoded = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "windows-1252"])
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error}") from None
    text, encoding = decoded.unicode_markup or "", decoded.original_encoding or "utf-8"
    if "\0" in text:
        raise ConfigError(f"{path} is not text; save it as JSON Lines or CSV, in UTF-8")
    if not encoding.startswith("utf"):  # almost any bytes pass, so only the user can tell
        logger.warning(
            "%s is not in UTF-8 throughout. Read as %s, it has the words %.60r. If they are wrong, "
            "its encoding cannot be read: save all of it in UTF-8.",
            path,
            encoding,
            " ".join(word for word in text.split() if not word.isascii()),
        )
    return re.sub(r"\r\n?", "\n", text)


def _json_rows(text: str) -> Iterator[tuple[int, Any]]:
    """Values one after another, or the items of one array. Either may span lines."""
    decoder, gap = json.JSONDecoder(), re.compile(r"[\s,]*")
    at, end = len(text) - len(text.lstrip()), len(text.rstrip())
    if text[at : at + 1] == "[" and text[end - 1] == "]" and _is_json(text):
        at, end = at + 1, end - 1
    line, counted = 1, 0
    while (at := gap.match(text, at).end()) < end:  # type: ignore[union-attr]  # it always matches
        line, counted = line + text.count("\n", counted, at), at
        try:
            row, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            # An unclosed row fails only where the next begins; an unclosed array, anywhere.
            where = (
                error.lineno if text[at] == "[" and at == len(text) - len(text.lstrip()) else line
            )
            raise ConfigError(f"line {where}: not valid JSON: {error.msg}") from None
        yield line, row


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def _csv_rows(text: str) -> Iterator[tuple[int, Any]]:
    lines = text.split("\n")
    first, sniffer = _find_header(lines), csv.Sniffer()
    sniffer.preferred = list(_DELIMITERS)
    # Only the header is sniffed, since prompts hold every separator. The added comma is for a
    # header of one column.
    delimiter = sniffer.sniff(lines[first] + ",", _DELIMITERS).delimiter
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    headings = next(csv.reader([lines[first]], delimiter=delimiter, skipinitialspace=True))
    header, body = list(map(normalize_key, headings)), io.StringIO("\n".join(lines[first + 1 :]))
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        line = first + 2 + reader.line_num
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise ConfigError(f"line {line}: not valid CSV: {error}") from None
        if cells is None:
            return
        if any(cell.strip() for cell in cells[len(header) :]):
            raise ConfigError(
                f"line {line}: {len(cells)} cells under {len(header)} headings; put quotes around "
                f"a prompt that holds a {delimiter!r}"
            )
        if any(cell.strip() for cell in cells) and list(map(normalize_key, cells)) != header:
            yield line, dict(zip(header, cells, strict=False))


def _find_header(lines: list[str]) -> int:
    """The first row that names a prompt column. A title may stand above it."""
    for index, line in enumerate(lines[:20]):
        if any(normalize_key(cell) in PROMPT_KEYS for cell in re.split(f'["{_DELIMITERS}]', line)):
            return index
    raise ConfigError(f"line 1: no column is headed {', '.join(PROMPT_KEYS[3:])} or messages")


def normalize_key(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).lower().split()).rstrip(".")
