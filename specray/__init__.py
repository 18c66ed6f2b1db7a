"""Lossless speculative decoding. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from specray.api.completion import Completion
    from specray.api.params import SamplingParams, SpeculationParams
    from specray.client import AsyncClient, Client
    from specray.errors import SpecrayError
    from specray.llm import LLM

__all__ = [
    "LLM",
    "AsyncClient",
    "Client",
    "Completion",
    "SamplingParams",
    "SpecrayError",
    "SpeculationParams",
]

# Imported on first use: a client needs no torch, and a worker no gRPC.
_MODULES = {
    "AsyncClient": "specray.client",
    "Client": "specray.client",
    "Completion": "specray.api.completion",
    "LLM": "specray.llm",
    "SamplingParams": "specray.api.params",
    "SpecrayError": "specray.errors",
    "SpeculationParams": "specray.api.params",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'specray' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
