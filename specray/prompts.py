"""Reads a sample of prompts from JSON Lines, JSON, CSV or plain text."""

import csv
import io
import json
import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bs4 import UnicodeDammit

from specray.errors import ConfigError

logger = logging.getLogger(__name__)

DEFAULT_TASK = "all"
_PROMPT_KEYS = (
    "messages",
    "conversations",
    "turns",
    "prompt",
    "question",
    "instruction",
    "input",
    "text",
)
_TASK_KEYS = ("task", "category")
_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "function_call"),
    "tool": ("tool", "function", "observation"),
}
_DELIMITERS = "\t;|,"  # the comma is last, since a heading may well hold one


class Sample(NamedTuple):
    line: int
    task: str
    messages: list[dict[str, Any]]


def read_prompts(path: Path) -> list[Sample]:
    text, samples = _read_text(path), []
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        rows = _csv_rows(text)
    elif suffix in (".json", ".jsonl", ".ndjson") or (
        suffix != ".txt" and re.match(r"\s*[\[{]", text)
    ):
        rows = _json_rows(text)
    else:
        rows = ((n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip())
    try:
        for line, row in rows:
            try:
                samples.append(_sample(line, row))
            except ValueError as error:
                raise ConfigError(f"line {line}: {error}") from None
    except ConfigError as error:
        raise ConfigError(f"{path}, {error}") from None
    if not samples:
        raise ConfigError(f"{path} holds no prompts")
    return samples


def pick(samples: Sequence[Sample], per_task: int) -> Iterator[Sample]:
    """Evenly spaced, since files are often sorted."""
    by_task = defaultdict(list)
    for sample in samples:
        by_task[sample.task].append(sample)
    for own in by_task.values():
        count = min(per_task, len(own))
        yield from (own[index * len(own) // count] for index in range(count))


def _read_text(path: Path) -> str:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error}") from None
    # It goes by the byte order mark, or else takes the first of these that fits. Statistical
    # detectors misread short Western texts.
    decoded = UnicodeDammit(raw, user_encodings=["utf-8", "windows-1252"])
    text = re.sub(r"\r\n?", "\n", decoded.unicode_markup or "")
    if "\0" in text:
        raise ConfigError(f"{path} is not text; save it as JSON Lines or CSV, in UTF-8")
    if text and not str(decoded.original_encoding).startswith("utf"):
        _report_not_unicode(path, raw, decoded.original_encoding)
    return text


def _report_not_unicode(path: Path, raw: bytes, encoding: str | None) -> None:
    """Almost any bytes pass for Windows-1252, so only the user can tell whether they are."""
    lines = {n: line for n, line in enumerate(raw.splitlines(), 1) if not line.isascii()}
    not_utf8 = [n for n, line in lines.items() if line.decode(errors="ignore").encode() != line]
    first = min(not_utf8, default=1)
    fault = f"{path}, line {first}: not UTF-8"
    if len(not_utf8) < len(lines):
        raise ConfigError(f"{fault}, though other lines are; save all of it in UTF-8")
    if encoding != "windows-1252":
        raise ConfigError(f"{fault}, UTF-16 or Windows-1252; save the file in UTF-8")
    words = [word.decode(encoding) for word in lines[first].split() if not word.isascii()]
    logger.warning(
        "%s. The file is read as Windows-1252, which gives %.60r there. If that is wrong, its "
        "encoding cannot be read: save it in UTF-8.",
        fault,
        " ".join(words),
    )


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
    header, body = list(map(_key, headings)), io.StringIO("\n".join(lines[first + 1 :]))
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
        if any(cell.strip() for cell in cells) and list(map(_key, cells)) != header:
            yield line, dict(zip(header, cells, strict=False))


def _find_header(lines: list[str]) -> int:
    """The first row that names a prompt column. A title may stand above it."""
    for index, line in enumerate(lines[:20]):
        if any(_key(cell) in _PROMPT_KEYS for cell in re.split(f'["{_DELIMITERS}]', line)):
            return index
    raise ConfigError(f"line 1: no column is headed {', '.join(_PROMPT_KEYS[3:])} or messages")


def _key(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).lower().split()).rstrip(".")


def _sample(line: int, row: Any) -> Sample:
    if not isinstance(row, Mapping):
        row = {"prompt": row}
    fields = {_key(name): value for name, value in row.items()}
    if isinstance(fields.get("body"), Mapping):  # a request of OpenAI's batch files
        fields |= fields["body"]
    key = next((key for key in _PROMPT_KEYS if fields.get(key)), None)
    if key is None:
        raise ValueError(f"no prompt: expected one of {', '.join(_PROMPT_KEYS)}")
    prompt = fields[key]
    if key == "instruction" and isinstance(prompt, str) and fields.get("input"):
        prompt = f"{prompt}\n\n{fields['input']}"
    if key in _PROMPT_KEYS[:3] and isinstance(prompt, str) and prompt.lstrip().startswith("["):
        prompt = json.loads(prompt)  # a list, in a cell
    task = next((fields[key] for key in _TASK_KEYS if fields.get(key) is not None), "")
    return Sample(line, _key(str(task)) or DEFAULT_TASK, _messages(prompt))


def _messages(prompt: Any) -> list[dict[str, Any]]:
    """The conversation up to the last thing that the model answers: a question or a result."""
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str):
        prompt = prompt[0]  # Spec-Bench's later turns follow answers that the file lacks
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(prompt, list) or not all(isinstance(each, Mapping) for each in prompt):
        raise ValueError("a prompt must be text, or a list of messages")
    messages = [_message({_key(name): value for name, value in each.items()}) for each in prompt]
    while messages and messages[-1]["role"] not in ("user", "tool"):
        messages.pop()
    if not messages or (messages[-1]["role"] == "user" and not messages[-1]["content"]):
        raise ValueError("the user says nothing")
    return messages


def _message(fields: dict[str, Any]) -> dict[str, Any]:
    given = _key(str(fields.get("role") or fields.get("from")))
    role = next((role for role, names in _ROLES.items() if given in names), None)
    if role is None:
        raise ValueError(f"the role {given!r} is not one of {', '.join(_ROLES)}")
    content = fields.get("content") or fields.get("value") or ""
    if isinstance(content, list) and all(isinstance(p, Mapping) and "text" in p for p in content):
        content = "\n".join(str(part["text"]) for part in content)  # as the API joins them
    if role == "tool" and not isinstance(content, str):
        content = json.dumps(content, ensure_ascii=False)
    if not isinstance(content, str):
        raise ValueError("a message's content must be text")
    kept = {key: fields[key] for key in ("name", "tool_calls", "tool_call_id") if fields.get(key)}
    return {"role": role, "content": content.strip(), **kept}
