"""Refuses settings of which a family implements only one value."""

from typing import Any

from specray.errors import ConfigError


def require(config: Any, **supported: object) -> None:
    """A setting that the config leaves out counts as having the supported value."""
    for key, value in supported.items():
        if (found := getattr(config, key, value)) != value:
            raise ConfigError(f"{key} {found!r} is not supported, only {value!r}")
