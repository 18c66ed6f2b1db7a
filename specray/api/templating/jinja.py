"""A chat template's source, compiled as transformers compiles it."""

from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

from jinja2 import Environment, Template
from transformers.utils.chat_template_utils import _compile_jinja_template

Message = dict[str, Any]  # in OpenAI's shape, with a call's arguments decoded


class JinjaTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, Any]) -> None:
        self.source = source
        self._special_tokens = special_tokens

    def render(self, messages: Sequence[Message], **variables: Any) -> str:
        """A template is a program, so this can raise anything."""
        # gpt-oss's template knows the reasoning as `thinking`.
        messages = [
            each | {"thinking": each["reasoning_content"]} if "reasoning_content" in each else each
            for each in messages
        ]
        defaults = {"tools": None, "documents": None, "add_generation_prompt": True}
        given = {**defaults, **self._special_tokens, **variables, "messages": messages}
        return compile_template(self.source).render(given)


@lru_cache(maxsize=16)
def compile_template(source: str) -> Template:
    return _build_sandbox().from_string(source)


@cache
def _build_sandbox() -> Environment:
    """transformers' own, except that a list can be used as a queue, as Kimi K2's template does.

    The lists that a template sees are copies, so it can change nothing outside itself.
    """
    sandbox = _compile_jinja_template("").environment.overlay()
    is_safe = sandbox.is_safe_attribute

    def is_safe_attribute(owner: object, name: str, value: object) -> bool:
        return (type(owner) is list and name in ("append", "pop")) or is_safe(owner, name, value)

    sandbox.is_safe_attribute = is_safe_attribute
    environment: Environment = sandbox
    return environment
