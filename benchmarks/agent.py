"""An agent's loop of ten turns on the default pair, against plain decoding.

python -m benchmarks.agent [--runs 3] [--activation-dtype bfloat16] [--show]

The user's requests are fixed. The replies are the model's own, and its calls run on a workspace in
memory. Both arms answer each turn, with separate prefix caches, and must give the same tokens.
A call is required after each request, since so small a model often answers without one.
"""

import argparse
import json
import uuid
from collections.abc import Iterator
from typing import Any

from benchmarks.harness import PLAIN, Timed, serving, timed
from benchmarks.prediction import FILE
from specray import Client, SamplingParams

NUM_TURNS = 10
SYSTEM = f"""\
You are a coding agent in a small Python project. Use the tools to look at the project and to \
change it, one step at a time. When a tool has answered, tell the user briefly what happened.

The file that is open, inventory.py:
```python
{FILE}```"""
REQUESTS = [
    "List the files in the directory tests.",
    "Search the project for the word scarce.",
    "Rename the method scarce to low_stock. Write the whole new inventory.py with write_file.",
    "Run the tests in tests/test_inventory.py.",
    "Commit the change, with a message that says what it does.",
]
TOOLS = {
    "list_files": ("List the files in a directory.", ["directory"]),
    "search": ("Find the lines of the project that contain a word.", ["word"]),
    "write_file": ("Replace the whole content of a file.", ["path", "content"]),
    "run_tests": ("Run the tests in a file.", ["path"]),
    "commit": ("Commit all changes.", ["message"]),
}


class Workspace:
    def __init__(self) -> None:
        test = "def test_scarce():\n    assert Inventory('none').scarce() == []\n"
        self.files = {"inventory.py": FILE, "tests/test_inventory.py": test}

    def list_files(self, directory: str) -> str:
        return "\n".join(path for path in self.files if path.startswith(directory.strip("./")))

    def search(self, word: str) -> str:
        return "\n".join(
            f"{path}:{number}: {line.strip()}"
            for path, text in self.files.items()
            for number, line in enumerate(text.splitlines(), start=1)
            if word in line
        )

    def write_file(self, path: str, content: str) -> str:
        self.files[path] = content
        return f"Wrote {len(content.splitlines())} lines to {path}."

    def run_tests(self, path: str) -> str:
        """What a model wrote is never run."""
        if "def scarce" in self.files["inventory.py"]:
            return f"{path}: 1 passed"
        return f"{path}: 1 failed. AttributeError: 'Inventory' object has no attribute 'scarce'"

    def commit(self, message: str) -> str:
        return f"Committed 1 file: {message}"


def describe_tools() -> list[dict[str, Any]]:
    tools = []
    for name, (description, keys) in TOOLS.items():
        properties = {key: {"type": "string"} for key in keys}
        schema = {"type": "object", "properties": properties, "required": keys}
        function = {"name": name, "description": description, "strict": True}
        function["parameters"] = schema | {"additionalProperties": False}
        tools.append({"type": "function", "function": function})
    return tools


def run_loop(client: Client) -> Iterator[tuple[Timed, Timed]]:
    """Each turn with speculation, and plain."""
    messages: list[dict[str, Any]] = [{"role": "system", "content": SYSTEM}]
    requests, workspace, tools = iter(REQUESTS * 2), Workspace(), describe_tools()
    sampling, salt = SamplingParams(temperature=0, max_tokens=800), uuid.uuid4().hex
    for _ in range(NUM_TURNS):
        options = {"tools": tools, "parallel_tool_calls": False}
        if messages[-1]["role"] != "tool":
            messages.append({"role": "user", "content": next(requests)})
            options["tool_choice"] = "required"
        fast, plain = (
            timed(client.stream(messages, sampling, arm, cache_salt=f"{salt} {arm}", **options))
            for arm in (None, PLAIN)
        )
        assert fast.answer.token_ids == plain.answer.token_ids, "the tokens differ"
        yield fast, plain
        calls = fast.answer.tool_calls
        made = [{"id": c.id, "function": {"name": c.name, "arguments": c.arguments}} for c in calls]
        messages.append({"role": "assistant", "content": fast.answer.text, "tool_calls": made})
        for call in calls:
            try:
                result = getattr(workspace, call.name)(**json.loads(call.arguments))
            except (TypeError, AttributeError) as error:
                result = f"Wrong arguments: {error}"
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def report(client: Client, shows_replies: bool) -> None:
    print("| Turn | Reply | Prompt | Cached | Tokens | Tokens a step | Decoding, to plain |")
    turns = []
    for number, (fast, plain) in enumerate(run_loop(client), start=1):
        turns.append((fast, plain))
        answer, usage = fast.answer, fast.answer.usage
        print(
            f"| {number} | {', '.join(call.name for call in answer.tool_calls) or 'text'} "
            f"| {usage.prompt_tokens} | {usage.cached_tokens / usage.prompt_tokens:.1%} "
            f"| {usage.completion_tokens} "
            f"| {usage.completion_tokens / answer.speculation.target_steps:.2f} "
            f"| {fast.tokens_per_s / plain.tokens_per_s:.2f} |",
            flush=True,
        )
        if shows_replies:
            print(repr(answer.text), *(call.arguments for call in answer.tool_calls))
    rates, totals = [], []
    for arm in zip(*turns, strict=True):
        rates.append(sum(turn.decode_tokens for turn in arm) / sum(turn.decode_s for turn in arm))
        totals.append(sum(turn.first_token_s + turn.decode_s for turn in arm))
    print(f"Decoding: {rates[0]:.1f} tokens/s against {rates[1]:.1f}: {rates[0] / rates[1]:.2f}")
    print(f"End to end: {totals[0]:.0f} s against {totals[1]:.0f}: {totals[1] / totals[0]:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--show", action="store_true", help="print the replies")
    parser.add_argument("--activation-dtype", default="float32")
    arguments = parser.parse_args()
    with serving(["--activation-dtype", arguments.activation_dtype]) as client:
        for _ in range(arguments.runs):
            report(client, arguments.show)


if __name__ == "__main__":
    main()
