"""What `specray inspect` finds. These fields are its JSON, so they may only be added to."""

from dataclasses import dataclass

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Weights:
    format: str
    num_parameters: int
    bytes: int  # in memory, over all ranks


@dataclass(frozen=True)
class Window:
    tokens: int
    bytes_per_token: int


@dataclass(frozen=True)
class Cache:
    """On the fullest rank of a GPU."""

    num_ranks: int
    bytes_per_token: int  # in the layers that keep the whole context
    windows: list[Window]
    state_bytes_per_request: int


@dataclass(frozen=True)
class Drafter:
    kind: str
    name: str
    bytes: int


@dataclass(frozen=True)
class Format:
    name: str
    parsed: bool  # whether specray can read it


@dataclass(frozen=True)
class Template:
    tools: Format | None
    reasoning: Format | None


@dataclass(frozen=True)
class Gpus:
    needed: dict[int, int | None]  # by a GPU's GB; None if no number is enough
    context: int  # tokens that the cache holds
    memory_share: float
    working_bytes: int  # of each rank, beside its weights and caches


@dataclass(frozen=True)
class Facts:
    model: str
    revision: str | None
    family: str
    native: bool
    max_model_len: int
    weights: Weights
    cache: Cache
    own_drafter: Drafter | None
    speculative_model: Drafter | None
    template: Template | None
    gpus: Gpus
    notes: list[str]  # what start-up would say
    unchecked: list[str]
