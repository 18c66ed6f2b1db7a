"""The settings. Flags, the YAML file, a Serve config's `args` and `LLM(...)` all end up here."""

from specray.config.engine import DEFAULT_DRAFT_MODEL, DEFAULT_MODEL, EngineConfig
from specray.config.file import read_config_file
from specray.config.server import CommandConfig, Profile, ServeConfig
from specray.config.values import MAX_DRAFT_LEN, DraftLen, Proposers

__all__ = [
    "DEFAULT_DRAFT_MODEL",
    "DEFAULT_MODEL",
    "MAX_DRAFT_LEN",
    "CommandConfig",
    "DraftLen",
    "EngineConfig",
    "Profile",
    "Proposers",
    "ServeConfig",
    "read_config_file",
]
