"""Reads a sample of prompts from JSON Lines, JSON, CSV or plain text, however it was saved."""

import codecs
import csv
import io
import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from specray.errors import ConfigError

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
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "developer": "system"}
_DELIMITERS = ",;\t|"
_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]


class Sample(NamedTuple):
    line: int
    task: str
    messages: list[dict[str, str]]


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
        encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), "utf-8-sig")
        try:
            text = raw.decode(encoding)
        except UnicodeDecodeError:
            text = raw.decode("cp1252")  # what Excel writes in the West
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from None
    if "\0" in text:
        raise ConfigError(f"{path} is not text; save it as JSON Lines or CSV, in UTF-8")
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
    first, delimiter, header = _find_header(lines)
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    body = io.StringIO("\n".join(lines[first + 1 :]))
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


def _find_header(lines: list[str]) -> tuple[int, str, list[str]]:
    """The first row that names a prompt column. A title may stand above it."""
    for index, line in enumerate(lines[:20]):
        for delimiter in _DELIMITERS:
            cells = next(
                csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), []
            )
            if set(header := list(map(_key, cells))) & set(_PROMPT_KEYS):
                return index, delimiter, header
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


def _messages(prompt: Any) -> list[dict[str, str]]:
    """The conversation up to its last question."""
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str):
        prompt = prompt[0]  # Spec-Bench's later turns follow answers that the file lacks
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(prompt, list) or not all(isinstance(each, Mapping) for each in prompt):
        raise ValueError("a prompt must be text, or a list of messages")
    messages = [_message({_key(name): value for name, value in each.items()}) for each in prompt]
    while messages and messages[-1]["role"] != "user":
        messages.pop()
    if not messages or not messages[-1]["content"]:
        raise ValueError("the user says nothing")
    return messages


def _message(fields: dict[str, Any]) -> dict[str, str]:
    role = _key(str(fields.get("role") or fields.get("from")))
    content = fields.get("content") or fields.get("value") or ""
    if isinstance(content, list) and all(isinstance(p, Mapping) and "text" in p for p in content):
        content = "".join(str(part["text"]) for part in content)
    if not isinstance(content, str):
        raise ValueError("a message's content must be text")
    role = _ROLES.get(role, role)
    if role not in ("system", "user", "assistant"):
        raise ValueError(f"the role {role!r} is not one of system, user and assistant")
    return {"role": role, "content": content.strip()}
