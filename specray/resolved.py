"""The settings, once they have been resolved against the models."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from specray.engine.sizing import CacheSize, size_target_caches
from specray.models.specs.fallback import FallbackSpec
from specray.protocol.caches import MemoryReport
from specray.protocol.jobs import Speculation
from specray.worker.settings import WorkerSettings


@dataclass(frozen=True)
class ChatSettings:
    """What is left at None is the model's own, or follows from its template."""

    template: str | None = None  # the source, since the file may be on another node
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None


@dataclass(frozen=True)
class RequestDefaults:
    """What a request gets where it does not say."""

    sampling: Mapping[str, Any] = field(default_factory=dict)  # what is left out is neutral
    max_tokens: int | None = None  # also the most that a request gets by asking
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    seed: int | None = None  # of the sequence of seeds


@dataclass(frozen=True)
class ResolvedConfig:
    """Plain data: a Router builds its engine from this without importing torch."""

    target: WorkerSettings
    draft: WorkerSettings | None
    speculation: Speculation  # for requests that do not say
    kv_cache_tokens: int | None
    min_cache_tokens: int  # with less, the settings cannot be kept
    lookup_store_tokens: int = 0
    max_step_s: float | None = None
    chat: ChatSettings = ChatSettings()
    defaults: RequestDefaults = field(default_factory=RequestDefaults)
    caches_prefixes: bool = True

    @property
    def notes(self) -> list[str]:
        """A line for each way in which a model runs otherwise than its operator may expect."""
        notes = []
        for spec in (each.model for each in (self.target, self.draft) if each):
            if isinstance(spec, FallbackSpec):
                line = "runs through transformers, so its text is the same only up to near-ties"
                notes.append("; ".join([f"{spec.name} {line}", *spec.notes]))
            if spec.scheme and spec.scheme.note:
                notes.append(f"{spec.name}: {spec.scheme.note}")
        return notes

    def size_caches(
        self, ranks: Sequence[MemoryReport], drafters: Sequence[MemoryReport]
    ) -> CacheSize:
        target = self.target
        most = self.kv_cache_tokens or target.max_num_seqs * target.max_model_len
        return size_target_caches(ranks, drafters, target.limits, self.min_cache_tokens, most)
