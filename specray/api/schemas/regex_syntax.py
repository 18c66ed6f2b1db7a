"""Parses JavaScript's regular expressions, which schemas use, into parts for other engines.

The parts' text means the same to llguidance and to the `regex` package in its version 1.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Character:
    """Any one character of a set."""

    text: str


@dataclass(frozen=True)
class Special:
    """An anchor, a word boundary, a backreference or flags."""

    text: str


@dataclass(frozen=True)
class Repeat:
    part: "Part"
    least: int
    most: int | None


@dataclass(frozen=True)
class Group:
    options: tuple[tuple["Part", ...], ...]
    opening: str = "(?:"


Part = Character | Special | Repeat | Group
START, END = Special("^"), Special("$")
ANY_TEXT = Repeat(Character(r"[\s\S]"), 0, None)
LOOKAROUNDS = ("(?=", "(?!", "(?<=", "(?<!")

_MAX_DEPTH = 50
_ESCAPE = (
    r"\\(?:u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|[ux]\{\w{1,6}\}"
    r"|[pP]\{[^{}]*\}|c[A-Za-z]|p[A-Z]|.)"
)
_TOKENS = re.compile(
    r"(?P<special>[$^]|\\(?:[bBAZz]|[1-9][0-9]?|k<\w+>)|\(\?P=\w+\)|\(\?[ims]+\))"
    r"|(?P<opening>\((?:\?(?:[ims]*:|<?[=!]|P?<\w+>))?)"
    r"|(?P<repeat>[*+?]|\{[0-9]+(?:,[0-9]*)?\})\??"
    rf"|\[(?P<set>(?:\\.|[^\]\\])*+)\]|{_ESCAPE}|.",
    re.DOTALL,
)
_SET_ITEMS = re.compile(rf"({_ESCAPE}|.)(?:-({_ESCAPE}|.))?", re.DOTALL)
_SETS = {r"\d": "[0-9]", r"\D": "[^0-9]", r"\w": "[0-9A-Za-z_]", r"\W": "[^0-9A-Za-z_]"}
_CONTROLS = {"0": "\0", "b": "\b", "t": "\t", "n": "\n", "v": "\v", "f": "\f", "r": "\r"}
_REPEATS = {"*": "{0,}", "+": "{1,}", "?": "{0,1}"}
_SPECIALS = {r"\A": START, r"\Z": END, r"\z": END}


def parse(pattern: str) -> Group:
    """Raises ValueError if the pattern is malformed."""
    return _parse_group(_TOKENS.finditer(pattern), "(?:", 0)


def _parse_group(tokens: Iterator[re.Match[str]], opening: str, depth: int) -> Group:
    options: list[list[Part]] = [[]]
    for token in tokens:
        text, parts = token[0], options[-1]
        if text == ")" and depth:
            return Group(tuple(map(tuple, options)), opening)
        if text in (")", "[", "\\") or (token["repeat"] and not parts) or depth > _MAX_DEPTH:
            raise ValueError(f"unexpected {text} at position {token.start()}")
        if text == "|":
            options.append([])
        elif token["opening"]:
            parts.append(_parse_group(tokens, text, depth + 1))
        elif token["repeat"]:
            least, comma, most = _REPEATS.get(token["repeat"], token["repeat"])[1:-1].partition(",")
            limit = int(most) if most else None if comma else int(least)
            parts.append(Repeat(parts.pop(), int(least), limit))
        elif token["special"]:
            parts.append(_SPECIALS.get(text) or Special(re.sub(r"\\k<(\w+)>", r"(?P=\1)", text)))
        elif token["set"] is not None:
            parts.append(Character(_translate_set(token["set"])))
        else:
            parts.append(Character(text if text == "." else _translate(text)))
    if depth:
        raise ValueError("a group is not closed")
    return Group(tuple(map(tuple, options)), opening)


def _translate_set(text: str) -> str:
    negation = "^" * text.startswith("^")
    items = ""
    for first, last in _SET_ITEMS.findall(text.removeprefix("^")):
        items += _translate(first)
        if last:  # beside a set such as \w, a hyphen is itself
            items += (r"\x2d" if _is_set(first) or _is_set(last) else "-") + _translate(last)
    if not items:
        return r"[\s\S]" if negation else r"[^\s\S]"
    return f"[{negation}{items}]"


def _is_set(text: str) -> bool:
    return re.match(r"\\(?:[dDwWsS]|[pP].)", text) is not None


def _translate(text: str) -> str:
    """A character or an escape, in a form that is safe both within a set and outside one."""
    if _is_set(text):
        return _SETS.get(text, text)
    if len(text) <= 2:
        return escape(_CONTROLS.get(text[1:], text[-1]))
    if text[1] == "c":
        return escape(chr(ord(text[2]) % 32))
    if "\\" in text[1:]:  # a surrogate pair
        return bytes.fromhex(text.replace("\\u", "")).decode("utf-16-be")
    return escape(chr(int(text[2:].strip("{}"), 16)))


def escape(text: str) -> str:
    return "".join(c if c.isalnum() or not c.isascii() else rf"\x{ord(c):02x}" for c in text)


def write(part: Part, end: str = "$") -> str:
    """`end` is how the engine spells the very end of the text."""
    match part:
        case Repeat(inner, least, most):
            inner = Group(((inner,),)) if isinstance(inner, Repeat) else inner
            return f"{write(inner, end)}{{{least},{'' if most is None else most}}}"
        case Group(options, opening):
            texts = ("".join(write(each, end) for each in option) for option in options)
            return f"{opening}{'|'.join(texts)})"
    return end if part == END else part.text


def walk(part: Part) -> Iterator[Part]:
    yield part
    if isinstance(part, Repeat):
        yield from walk(part.part)
    elif isinstance(part, Group):
        for option in part.options:
            for each in option:
                yield from walk(each)
