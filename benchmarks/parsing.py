"""The time that the Gateway spends on a reply's tokens, by its length. The replies are synthetic.

python -m benchmarks.parsing

Tokens go one at a time through decoding, the parser and the stop strings, as in a stream.
"""

import time

from specray.api.answer_text import AnswerText, TextOptions
from specray.api.chat_format import ChatFormat
from specray.api.parsing.parts import CallableTool
from specray.api.reasoning_formats import HARMONY, THINK
from specray.api.tokenizer import Tokenizer
from specray.api.tool_formats import FORMATS
from specray.api.tool_formats.base import ToolFormat
from specray.config import DEFAULT_DRAFT_MODEL
from specray.models import hub

LENGTHS = 1_000, 10_000, 100_000  # tokens
TOOLS = {"write": CallableTool("write", {"properties": {"text": {"type": "string"}}})}
LINE = 'if a < b: print({"é": "\\n"})\n'


def write_replies(calls: ToolFormat, chat_format: ChatFormat) -> dict[str, tuple[str, str]]:
    """Each is a start, and a text that repeats."""
    call = calls.write_calls([("write", {"text": "X"})])
    start = call[: call.index("X")]
    line = calls.write_calls([("write", {"text": f"X{LINE}X"})]).split("X")[1]
    assert chat_format.reasoning
    return {
        "Content": (chat_format.reasoning.answer_opening, LINE),
        "Reasoning": (chat_format.reasoning.opening, LINE),
        "One long argument": (start, line),
        "Many calls": ("", call + calls.separator * (not calls.opening)),
        "Calls that never close": ("", start),
        "Whitespace": ("", " \n"),
    }


def time_reply(tokenizer: Tokenizer, chat_format: ChatFormat, token_ids: list[int]) -> float:
    text = AnswerText(TextOptions(chat_format, ["Observation:"]), (), tokenizer)
    start = time.perf_counter()
    for token_id in token_ids:
        text.feed(token_id, may_stop=True)
        text.take()
    text.end(is_cut=False)
    text.take()
    return time.perf_counter() - start


def main() -> None:
    tokenizer = Tokenizer(hub.fetch_metadata(DEFAULT_DRAFT_MODEL))
    slowest: dict[str, list[float]] = {}
    for kind in FORMATS:
        chat_format = ChatFormat(HARMONY if kind.name == "harmony" else THINK, kind(), TOOLS)
        for name, (start, repeated) in write_replies(kind(), chat_format).items():
            head, unit = (tokenizer.encode(text, False) for text in (start, repeated))
            times = slowest.setdefault(name, [0.0] * len(LENGTHS))
            for column, length in enumerate(LENGTHS):
                token_ids = (head + unit * (length // len(unit) + 1))[:length]
                best = min(time_reply(tokenizer, chat_format, token_ids) for _ in range(2))
                times[column] = max(times[column], best / length * 1e6)
    print(f"| Microseconds a token, in the slowest format | {' | '.join(map(str, LENGTHS))} |")
    for name, times in slowest.items():
        print(f"| {name} | {' | '.join(f'{each:.1f}' for each in times)} |")


if __name__ == "__main__":
    main()
