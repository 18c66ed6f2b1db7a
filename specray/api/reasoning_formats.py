"""How models set their reasoning apart. A new format is one entry in FORMATS."""

from typing import NamedTuple


class ReasoningFormat(NamedTuple):
    name: str
    aliases: tuple[str, ...]  # vLLM's names for it
    opening: str
    closing: str
    markers: tuple[str, ...]  # what may be a special token; a template with the first uses it
    answer_opening: str = ""  # what stands before the content


THINK = ReasoningFormat(
    "think",
    ("deepseek_r1", "deepseek_v3", "glm45", "glm47", "kimi_k2", "nemotron_v3", "qwen3"),
    "<think>",
    "</think>",
    ("<think>", "</think>"),
)
MISTRAL = ReasoningFormat("mistral", (), "[THINK]", "[/THINK]", ("[THINK]", "[/THINK]"))
GEMMA4 = ReasoningFormat(
    "gemma4", (), "<|channel>thought\n", "<channel|>", ("<|channel>", "<channel|>")
)
HARMONY = ReasoningFormat(
    "harmony",
    ("openai_gptoss",),
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant",
    ("<|channel|>", "<|start|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>"),
    "<|channel|>final<|message|>",
)
FORMATS = (THINK, HARMONY, GEMMA4, MISTRAL)


def find_reasoning_format(template: str) -> ReasoningFormat | None:
    """By a chat template's source."""
    return next((each for each in FORMATS if each.markers[0] in template), None)
