"""What only starts at some length. A sliding window is served; anything else ends the context."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from specray.errors import ConfigError
from specray.models.fallback.attention import Mask

_PROBE_LEN = 8


class Limit(NamedTuple):
    num_tokens: int
    reason: str  # what would start after them


def read_max_positions(config: Any) -> int:
    names = "max_position_embeddings", "max_target_positions"
    if not (stated := next((getattr(config, x) for x in names if hasattr(config, x)), None)):
        raise ConfigError("its config has no max_position_embeddings")
    scaled = [
        (rope.get("factor") or 1) * rope["original_max_position_embeddings"]
        for rope in _list_ropes(config)
        if rope["rope_type"] == "yarn"  # which Qwen switches on without raising `stated`
    ]
    return int(max(stated, min(scaled, default=0)))


def read_limits(config: Any) -> Iterator[Limit]:
    """Where the module begins to go by the length of the whole sequence, which it never sees."""
    for rope in _list_ropes(config):
        if "dynamic" in rope["rope_type"]:
            yield Limit(config.max_position_embeddings, "dynamic rope")
        elif rope["rope_type"] == "longrope" or "long_mscale" in rope:
            yield Limit(rope["original_max_position_embeddings"], "longrope's second table")
    if getattr(config, "attn_temperature_tuning", False):
        yield Limit(config.floor_scale - 1, "attention temperature")


def read_mask(mask: Mask, max_positions: int) -> tuple[int, Limit | None]:
    """The window, or 0, and where the mask stops being a causal one with that window."""
    zero, positions = torch.tensor(0), torch.arange(max_positions)

    def has_window(window: int, first: int, end: int = max_positions) -> bool:
        """For a few queries from `first` on, and all keys."""
        queries = positions[first : min(first + _PROBE_LEN, end), None]
        expected = (positions <= queries) & (positions > queries - window)
        return bool((mask.sees(zero, zero, queries, positions) == expected).all())

    blind = (~mask.sees(zero, zero, positions, zero)).nonzero()  # to the first token
    span = int(blind[0]) if len(blind) else max_positions
    if not all(has_window(span, first, span) for first in (0, max(0, span - _PROBE_LEN))):
        raise ConfigError("its attention is not causal")
    if all(has_window(span, first) for first in (span, max(0, max_positions - _PROBE_LEN))):
        return span % max_positions, None
    return 0, Limit(span, "chunked attention")


def _list_ropes(config: Any) -> list[dict[str, Any]]:
    """One for all layers, one for each type of layer, or none."""
    ropes = getattr(config, "rope_parameters", None) or {}
    return [ropes] if "rope_type" in ropes else [x for x in ropes.values() if isinstance(x, dict)]
