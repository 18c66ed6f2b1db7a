"""Writes one regex for the texts that match some patterns and do not match others.

A schema for llguidance can negate no pattern, and takes only one for the names of properties. So
the patterns become a deterministic automaton, by partial derivatives, and that becomes a regex
again, by eliminating its states one at a time.
"""

import itertools
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence

import regex

from specray.api.schemas.deadline import Deadline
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
    walk,
)

_MAX_STATES = 80
_MAX_PARTS = 200
_MAX_LENGTH = 8000
_SPACES = [code for code in range(0x3001) if chr(code).isspace()]
_FINAL = -1

_Rest = tuple[Part, ...]  # what is still to be matched
_Edges = dict[int, dict[int, str]]  # the regex that leads from one state to another
_MATCHED = frozenset({(ANY_TEXT,)})


def combine(wanted: Sequence[Part], unwanted: Sequence[Part], deadline: Deadline) -> str | None:
    """None if the patterns are not regular, or the result would be long."""
    parts = [each for pattern in (*wanted, *unwanted) for each in walk(pattern)]
    if len(parts) > _MAX_PARTS or not all(map(_is_regular, parts)):
        return None
    alphabet = _split_alphabet({p.text for p in parts if isinstance(p, Character)}, deadline)
    edges = _build(wanted, unwanted, alphabet, deadline)
    return None if edges is None else _eliminate(edges)


def _is_regular(part: Part) -> bool:
    if isinstance(part, Group):
        return part.opening not in LOOKAROUNDS and not regex.match(r"\(\?[ims]", part.opening)
    if isinstance(part, Character):  # the alphabet is not split along Unicode's properties
        return r"\p" not in part.text.lower()
    return not isinstance(part, Special) or part in (START, END)


def _split_alphabet(sets: set[str], deadline: Deadline) -> dict[frozenset[str], list[range]]:
    """Groups the characters by which of the sets they are in."""
    named = {*range(256), *_SPACES, *map(ord, "".join(sets))}
    cuts = sorted(named | {code + 1 for code in named} | {sys.maxunicode + 1})
    matchers = {text: regex.compile(text, regex.VERSION1).match for text in sets}
    alphabet = defaultdict(list)
    for first, stop in itertools.pairwise(cuts):
        deadline.check()
        within = {text for text, match in matchers.items() if match(chr(first))}
        alphabet[frozenset({r"[\s\S]", *within})].append(range(first, stop))
    return alphabet


def _build(
    wanted: Sequence[Part],
    unwanted: Sequence[Part],
    alphabet: dict[frozenset[str], list[range]],
    deadline: Deadline,
) -> _Edges | None:
    """A state has each pattern's rests. Nothing leads back to state 0, where `^` holds."""
    start: tuple[frozenset[_Rest], ...] = tuple(
        frozenset({(ANY_TEXT, pattern, ANY_TEXT)}) for pattern in (*wanted, *unwanted)
    )
    states, verdicts = [start], [True] * len(wanted) + [False] * len(unwanted)
    numbers: dict[tuple[frozenset[_Rest], ...], int] = {}
    edges: _Edges = {}
    for number, state in enumerate(states):
        if number > _MAX_STATES:
            return None
        anchors: list[Part] = [] if number else [START]
        expanded = [_expand(rests, anchors, deadline) for rests in state]
        targets: dict[int, list[range]] = defaultdict(list)
        for sets, ranges in alphabet.items():
            after = tuple(_advance(rests, sets) for rests in expanded)
            if _MATCHED in after[len(wanted) :]:
                continue
            if after not in numbers:
                numbers[after] = len(states)
                states.append(after)
            targets[numbers[after]] += ranges
        edges[number] = {target: _write_set(ranges) for target, ranges in targets.items()}
        if [() in _expand(rests, [*anchors, END], deadline) for rests in state] == verdicts:
            edges[number][_FINAL] = ""
    return edges


def _expand(rests: Iterable[_Rest], anchors: list[Part], deadline: Deadline) -> set[_Rest]:
    """The rests that are reached without reading a character, where these anchors hold."""
    stack, reached = list(rests), set()
    while stack:
        deadline.check()
        if (rest := stack.pop()) in reached:
            continue
        reached.add(rest)
        match rest:
            case (Group(options), *tail):
                stack += [(*option, *tail) for option in options]
            case (Repeat(part, least, most), *tail):
                if not least:
                    stack.append(tuple(tail))
                if most != 0:
                    stack.append((part, Repeat(part, max(least - 1, 0), most and most - 1), *tail))
            case (head, *tail) if head in anchors:
                stack.append(tuple(tail))
    return reached


def _advance(rests: set[_Rest], sets: frozenset[str]) -> frozenset[_Rest]:
    after = {r[1:] for r in rests if r and isinstance(r[0], Character) and r[0].text in sets}
    return _MATCHED if after >= _MATCHED else frozenset(after)


def _write_set(ranges: list[range]) -> str:
    # Where two ranges touch, they share a number, which cancels.
    ends = sorted({each.start for each in ranges} ^ {each.stop for each in ranges})
    pairs = zip(ends[::2], ends[1::2], strict=True)
    return "[" + "".join(rf"\x{{{first:x}}}-\x{{{stop - 1:x}}}" for first, stop in pairs) + "]"


def _eliminate(edges: _Edges) -> str | None:
    for number in range(len(edges) - 1, 0, -1):
        exits = edges.pop(number)
        loop = f"(?:{exits.pop(number)})*" if number in exits else ""
        for targets in edges.values():
            if (entry := targets.pop(number, None)) is None:
                continue
            for target, exit_ in exits.items():
                path = entry + loop + exit_
                targets[target] = f"(?:{targets[target]}|{path})" if target in targets else path
                if len(targets[target]) > _MAX_LENGTH:
                    return None
    return f"^{edges[0][_FINAL]}$" if _FINAL in edges[0] else r"[^\s\S]"
