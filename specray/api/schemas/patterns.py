"""Restates a pattern that llguidance refuses as several that it takes."""

from collections.abc import Sequence

from specray.api.schemas.automata import combine
from specray.api.schemas.compiler import is_supported
from specray.api.schemas.deadline import Deadline
from specray.api.schemas.regex_search import compile_backtracking
from specray.api.schemas.regex_syntax import (
    ANY_TEXT,
    END,
    LOOKAROUNDS,
    START,
    Character,
    Group,
    Part,
    Repeat,
    Special,
    parse,
    write,
)


def split_pattern(pattern: str, deadline: Deadline) -> list[str]:
    """Patterns that must all match, the main one first. Together they may allow more."""
    if is_supported({"type": "string", "pattern": pattern}):
        return [pattern]
    compile_backtracking(pattern)  # which raises if the pattern is invalid
    tree = _unwrap(parse(pattern))
    if len(tree.options) > 1:
        options = [Group((option,)) for option in tree.options]
        return ["|".join(_merge_option(option, deadline) for option in options)]
    wanted, unwanted = _split(tree)
    negations = [combine([], [each], deadline) for each in unwanted]
    return [*map(write, wanted), *filter(None, negations)]


def merge_patterns(patterns: Sequence[str], deadline: Deadline) -> str:
    """One pattern for them all, or else for the first."""
    first = split_pattern(patterns[0], deadline)
    if len(patterns) == len(first) == 1:
        return first[0]
    try:
        splits = [_split(_unwrap(parse(pattern))) for pattern in patterns]
    except ValueError:  # one of them is in llguidance's own syntax
        return first[0]
    wanted, unwanted = ([each for split in splits for each in split[side]] for side in (0, 1))
    return combine(wanted, unwanted, deadline) or first[0]


def _merge_option(option: Group, deadline: Deadline) -> str:
    wanted, unwanted = _split(option)
    has_tests = len(wanted) + len(unwanted) > 1
    return (has_tests and combine(wanted, unwanted, deadline)) or write(wanted[0])


def _unwrap(pattern: Group) -> Group:
    """Brings lookaheads to the front, from within a group that spans the whole text."""
    match pattern.options:
        case ((Special("^"), Group(options, "(" | "(?:"), Special("$")),):
            return Group(tuple((START, *option, END) for option in options))
        case ((Special("^"), Repeat(Group((body,)), least, most), Special("$")),):
            match body:
                case (Group(banned, "(?!"), Character() as step):  # as in ^((?!word).)*$
                    ban = Group(((ANY_TEXT, Group(banned)),), "(?!")
                    return Group(((START, ban, Repeat(step, least, most), END),))
    return pattern


def _split(pattern: Group) -> tuple[list[Part], list[Part]]:
    """Lookarounds at either end are tests of the whole text: those to pass, and those to fail."""
    if len(pattern.options) > 1:
        return [_loosen(pattern)], []
    parts = list(pattern.options[0])
    tests: dict[str, list[Part]] = {"=": [], "!": []}
    for edge, anchor, openings in ((0, START, LOOKAROUNDS[:2]), (-1, END, LOOKAROUNDS[2:])):
        has_anchor = False
        while parts and (parts[edge] == anchor or _opening(parts[edge]) in openings):
            part, has_anchor = parts.pop(edge), True
            if isinstance(part, Group):
                body = Group(part.options)
                test = Group(((body, END) if edge else (START, body),))
                tests[part.opening[-1]].append(test)
        if has_anchor:
            parts.insert(len(parts) if edge else 0, anchor)
    return [_loosen(each) for each in (Group((tuple(parts),)), *tests["="])], tests["!"]


def _opening(part: Part) -> str | None:
    return part.opening if isinstance(part, Group) else None


def _loosen(part: Part) -> Part:
    """Leaves out what no automaton can follow, so that the pattern matches all that it did."""
    match part:
        case Repeat(inner, least, most):
            return Repeat(_loosen(inner), least, most)
        case Group(options, opening) if opening not in LOOKAROUNDS:
            return Group(tuple(tuple(map(_loosen, option)) for option in options), opening)
        case Group() | Special(r"\b" | r"\B"):
            return Group(((),))
        case Special(text) if text.startswith(("\\", "(?P=")):  # a backreference
            return Group(((ANY_TEXT,),))
    return part
