"""Builds a grammar in llguidance's dialect of Lark. Methods return expressions for rules."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from llguidance import regex_to_lark

from specray.protocol.grammars import MAX_FORCED_BYTES, NO_FORCING

ANY_TEXT = "/(?s:.*)/"
# With whitespace fixed, a model cannot lose itself in it, and far more tokens are forced.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LONG_TEXT_BYTES = MAX_FORCED_BYTES // 4  # several texts may follow each other
_LARGE_COUNT = re.compile(r"\{\d{3}")  # a regex that repeats something at least 100 times


class Lark:
    def __init__(self, tokens: Mapping[str, int]) -> None:
        """`tokens` are the markers that llguidance matches only by their ids, and not as text."""
        self._tokens = tokens
        self._split = re.compile(f"({'|'.join(map(re.escape, tokens)) or '(?!)'})").split
        self._rules: list[str] = []
        self._names: dict[tuple[str, str, str], str] = {}
        self._may_force_much = False

    def finish(self, start: str) -> str:
        return NO_FORCING * self._may_force_much + "\n".join([f"start: {start}", *self._rules])

    def declare(self) -> str:
        """The name for a rule that refers to itself, and that `define` then gives a body."""
        self._rules.append("")
        return f"rule{len(self._rules) - 1}"

    def define(self, name: str, body: str, parameter: str = "") -> str:
        self._rules[int(name.removeprefix("rule"))] = f"{name}{parameter}: {body}"
        return name

    def rule(self, body: str) -> str:
        """A name for an expression, so that it is written once."""
        return self._name("rule", body)

    def lazy(self, body: str) -> str:
        """A name for one lexeme that ends at its first match, and wins over longer ones."""
        return self._name("rule", body, "[lazy]")

    def terminal(self, body: str) -> str:
        """A name for text that is one lexeme. Only there do `&` and `~` work."""
        return self._name("TERMINAL", body)

    def markup(self, text: str) -> str:
        """A format's own text, in which markers are tokens where the tokenizer has them."""
        parts = filter(None, self._split(text))
        return " ".join(
            f"<[{self._tokens[part]}]>" if part in self._tokens else literal(part) for part in parts
        )

    def text_through(self, markup: str, text: str = ANY_TEXT) -> str:
        """Text that matches a terminal, up to and with the first place that has the markup."""
        first, *rest = filter(None, self._split(markup))
        # The parser reads text, so markup that is spelt out counts as much as its token.
        spelt = self.lazy(f"{text} {literal(first)}")
        if first in self._tokens:
            spelt = f"({spelt} | {text} {self.markup(first)})"
        return f"{spelt} {self.markup(''.join(rest))}"

    def leading(self, markup: str) -> str:
        """Markup that may start a free text, whose lexeme would otherwise swallow it.

        A line break may come before it, as in GLM-4.5's replies.
        """
        return self.text_through(markup, r"/\n?/")

    def json(self, schema: dict[str, Any]) -> str:
        """Each schema is a document of its own, in which its references resolve."""
        self._may_force_much |= _has_long_text(schema)
        return self.rule(f"%json {json.dumps({'x-guidance': _SPACING} | schema)}")

    def regex(self, pattern: str) -> str:
        self._may_force_much |= _has_long_text({"pattern": pattern})
        return f"/{regex_to_lark(pattern)}/"

    def choice(self, texts: list[str]) -> str:
        self._may_force_much |= _has_long_text({"enum": texts})
        return one_of(map(literal, texts))

    def _name(self, kind: str, body: str, options: str = "") -> str:
        if (key := (kind, body, options)) not in self._names:
            self._names[key] = f"{kind}{len(self._rules)}"
            self._rules.append(f"{self._names[key]}{options}: {body}")
        return self._names[key]


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def one_of(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def _has_long_text(schema: object) -> bool:
    """Whether a constant, a choice or a pattern in it may force much text at once."""
    if isinstance(schema, list):
        return any(map(_has_long_text, schema))
    if not isinstance(schema, dict):
        return False
    pattern, choices = schema.get("pattern"), schema.get("enum")
    if isinstance(pattern, str) and _LARGE_COUNT.search(pattern):
        return True
    texts = [pattern, schema.get("const"), *(choices if isinstance(choices, list) else ())]
    sizes = (len(str(text).encode(errors="replace")) for text in texts)
    return max(sizes) > _LONG_TEXT_BYTES or _has_long_text(list(schema.values()))
