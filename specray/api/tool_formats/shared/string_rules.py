"""Writes terminals for strings that stand raw in a call, with no quotes or escapes of JSON's."""

import functools
import re
from collections.abc import Iterable

from llguidance import LLMatcher, regex_to_lark

from specray.api.lark import ANY_TEXT, literal, one_of
from specray.api.tool_formats.shared.shapes import Variant

_SPACE = r"[\s\x1c-\x1f]*"  # all that the reader skips: Python counts four more than llguidance

# llguidance has patterns for these formats, but offers them only within JSON's quotes.
_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"(([1-9]\d\d\d|0[1-9]\d\d|00[1-9]\d|000[1-9])-{_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d+)?(Z|[+-]{_CLOCK})"
_HOURS = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_LABEL = r"[a-zA-Z\d]([a-zA-Z\d-]{0,61}[a-zA-Z\d])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_GROUP = "[0-9a-fA-F]{1,4}"
_URI_PART = r"([\w.~!$&'()*+,;=-]|%[0-9a-fA-F]{2})"
_PATH_PART = f"({_URI_PART}|[:@])"


def _groups(most: int) -> str:
    """Up to that many groups of an IPv6 address."""
    return f"({_GROUP}(:{_GROUP}){{0,{most - 1}}})?" if most else ""


_IPV6 = "|".join(
    [f"{_GROUP}(:{_GROUP}){{7}}", *(f"{_groups(n)}::{_groups(7 - n)}" for n in range(8))]
)
_AUTHORITY = rf"(({_URI_PART}|:)*@)?({_URI_PART}*|\[({_IPV6})\])(:\d*)?"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_HOURS})?|{_HOURS}|\d+W)",
    "email": rf"{_ATOM}(\.{_ATOM})*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": _IPV6,
    "uuid": "-".join(f"[0-9a-fA-F]{{{length}}}" for length in (8, 4, 4, 4, 12)),
    "uri": rf"[a-zA-Z][a-zA-Z\d+.-]*:(//{_AUTHORITY}(/{_PATH_PART}*)*"
    rf"|/?({_PATH_PART}+(/{_PATH_PART}*)*)?)(\?({_PATH_PART}|[/?])*)?(#({_PATH_PART}|[/?])*)?",
}


def strings_of(variant: Variant) -> str:
    """For a terminal. It is ANY_TEXT itself if the variant allows every string."""
    if variant.constants is not None:
        return one_of(literal(each) for each in variant.constants if isinstance(each, str))
    limits = [searching(pattern) for pattern in variant.get("pattern", str)]
    limits += [_regex(_FORMATS[name]) for name in variant.get("format", str) if name in _FORMATS]
    least = max(variant.get("minLength", int), default=0)
    most = min(variant.get("maxLength", int), default="")
    if least or most != "":
        limits.append(f"/(?s:.{{{least},{most}}})/")
    return f"({' & '.join(limits)})" if limits else ANY_TEXT


def lacking(marker: str, followers: Iterable[str]) -> str:
    """For a terminal: text in which the marker is never followed by space and one of these."""
    followed = f"{literal(marker)} /{_SPACE}/ {one_of(map(literal, followers))}"
    return f"~({ANY_TEXT} {followed} {ANY_TEXT})"


@functools.lru_cache(256)
def searching(pattern: str) -> str:
    """For a terminal: text with a match of a schema's pattern, or any if llguidance cannot tell."""
    before = "" if pattern.startswith("^") else "(?s:.*)"
    after = "" if re.search(r"(?<!\\)\$\Z", pattern) else "(?s:.*)"
    # With anchors inside its groups, a pattern compiles only as a match of the whole text.
    for regex in (_regex(f"{before}(?:{pattern}){after}"), _regex(f"(?:{pattern})")):
        if not LLMatcher.validate_grammar(f"start: {regex}"):
            return regex
    return ANY_TEXT


def _regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"  # in a schema, \d and \w mean ASCII
