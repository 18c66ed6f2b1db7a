"""Finding where a text's ending has occurred before, in time that does not grow with the text."""

from collections.abc import Iterator

SIZES = (16, 6, 3, 2)  # the suffix lengths that are indexed, longest first
MAX_MATCH = 48  # a longer match says no more about what follows


def runs(tokens: list[int], first_end: int, last_end: int) -> Iterator[tuple[int, int]]:
    """The hash and the end of each indexed run that ends in this range, the last excluded."""
    for size in SIZES:
        for end in range(max(size, first_end), last_end):
            yield hash(tuple(tokens[end - size : end])), end


def suffix_hashes(tokens: list[int]) -> Iterator[int]:
    return (hash(tuple(tokens[-size:])) for size in SIZES if size <= len(tokens))


def match_length(tokens: list[int], source: list[int], end: int) -> int:
    """How many of the last tokens also stand before `end` in the source."""
    most, length = min(MAX_MATCH, len(tokens), end), 0
    while length < most and tokens[-1 - length] == source[end - 1 - length]:
        length += 1
    return length


_CONFIDENCES = [length / (length + 4) for length in range(1, 4 * MAX_MATCH)]


def confidences(matched: int, count: int) -> list[float]:
    """A first guess, which calibration corrects. Each right token lengthens the match."""
    start = min(max(matched, 1), MAX_MATCH) - 1
    return _CONFIDENCES[start : start + count]
