"""Reads a sample of prompts from a file, in any of the shapes that datasets have."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from specray.errors import ConfigError
from specray.prompts.rows import PROMPT_KEYS, normalize_key, read_rows

DEFAULT_TASK = "all"
_TASK_KEYS = ("task", "category")
_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "function_call"),
    "tool": ("tool", "function", "observation"),
}


class Sample(NamedTuple):
    line: int
    task: str
    messages: list[dict[str, Any]]


def read_prompts(path: Path) -> list[Sample]:
    rows, samples = read_rows(path), []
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


def _sample(line: int, row: Any) -> Sample:
    if not isinstance(row, Mapping):
        row = {"prompt": row}
    fields = {normalize_key(name): value for name, value in row.items()}
    if isinstance(fields.get("body"), Mapping):  # a request of OpenAI's batch files
        fields |= fields["body"]
    key = next((key for key in PROMPT_KEYS if fields.get(key)), None)
    if key is None:
        raise ValueError(f"no prompt: expected one of {', '.join(PROMPT_KEYS)}")
    prompt = fields[key]
    if key == "instruction" and isinstance(prompt, str) and fields.get("input"):
        prompt = f"{prompt}\n\n{fields['input']}"
    if key in PROMPT_KEYS[:3] and isinstance(prompt, str) and prompt.lstrip().startswith("["):
        prompt = json.loads(prompt)  # a list, in a cell
    task = next((fields[key] for key in _TASK_KEYS if fields.get(key) is not None), "")
    return Sample(line, normalize_key(str(task)) or DEFAULT_TASK, _messages(prompt))


def _messages(prompt: Any) -> list[dict[str, Any]]:
    """The conversation up to the last thing that the model answers: a question or a result."""
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str):
        prompt = prompt[0]  # Spec-Bench's later turns follow answers that the file lacks
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(prompt, list) or not all(isinstance(each, Mapping) for each in prompt):
        raise ValueError("a prompt must be text, or a list of messages")
    messages = [
        _message({normalize_key(name): value for name, value in each.items()}) for each in prompt
    ]
    while messages and messages[-1]["role"] not in ("user", "tool"):
        messages.pop()
    if not messages or (messages[-1]["role"] == "user" and not messages[-1]["content"]):
        raise ValueError("the user says nothing")
    return messages


def _message(fields: dict[str, Any]) -> dict[str, Any]:
    given = normalize_key(str(fields.get("role") or fields.get("from")))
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
