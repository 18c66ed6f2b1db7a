"""Grouped-query attention whose queries grow with their position."""

from dataclasses import dataclass

from specray.models.specs.gqa import GqaSpec


@dataclass(frozen=True, kw_only=True)
class ScaledGqaSpec(GqaSpec):
    """Queries are multiplied by 1 + `beta` * ln(1 + position // `period`)."""

    beta: float
    period: int
