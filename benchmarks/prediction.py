"""A small edit to a 60-line file, with the file as the prediction, against plain decoding.

python -m benchmarks.prediction
"""

import difflib

from benchmarks.harness import PLAIN, serving, timed
from specray import SamplingParams

FILE = """\
import json
from pathlib import Path


class Inventory:
    def __init__(self, path):
        self.path = Path(path)
        self.items = {}

    def load(self):
        if self.path.exists():
            self.items = json.loads(self.path.read_text())

    def save(self):
        self.path.write_text(json.dumps(self.items))

    def add(self, name, count):
        if count <= 0:
            raise ValueError("count must be positive")
        self.items[name] = self.items.get(name, 0) + count

    def remove(self, name, count):
        if name not in self.items:
            raise KeyError(name)
        if count > self.items[name]:
            raise ValueError("not enough in stock")
        self.items[name] -= count
        if self.items[name] == 0:
            del self.items[name]

    def total(self):
        return sum(self.items.values())

    def scarce(self, limit=5):
        names = []
        for name, count in self.items.items():
            if count < limit:
                names.append(name)
        return sorted(names)

    def report(self):
        lines = []
        for name in sorted(self.items):
            lines.append(f"{name}: {self.items[name]}")
        return lines


def main():
    inventory = Inventory("stock.json")
    inventory.load()
    inventory.add("bolts", 40)
    inventory.add("nuts", 3)
    inventory.remove("bolts", 15)
    for line in inventory.report():
        print(line)
    inventory.save()


if __name__ == "__main__":
    main()
"""
TASK = "Rename the method `scarce` to `low_stock`. Reply with the whole file and nothing else."


def main() -> None:
    chat = [{"role": "user", "content": f"```python\n{FILE}```\n\n{TASK}"}]
    sampling = SamplingParams(temperature=0, max_tokens=600)
    # No other proposer, so that the gain is the prediction's alone.
    with serving(["--proposers", "none"]) as client:
        before = timed(client.stream(chat, sampling, prediction=FILE))
        plain = timed(client.stream(chat, sampling, PLAIN))
        after = timed(client.stream(chat, sampling, prediction=FILE))
    diff = difflib.ndiff(FILE.splitlines(), plain.answer.text.splitlines())
    print("The edit:", *(line for line in diff if line[0] in "+-"), sep="\n")
    print(f"Plain: {len(plain.answer.token_ids)} tokens at {plain.tokens_per_s:.1f} tokens/s")
    for run in (before, after):
        assert run.answer.token_ids == plain.answer.token_ids, "the tokens differ"
        usage = run.answer.usage
        print(
            f"Predicted: {run.tokens_per_s:.1f} tokens/s, "
            f"{run.tokens_per_s / plain.tokens_per_s:.2f} times as fast; "
            f"{usage.accepted_prediction_tokens} accepted, "
            f"{usage.rejected_prediction_tokens} rejected"
        )


if __name__ == "__main__":
    main()
