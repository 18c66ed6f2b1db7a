"""Each arm's API key: where it comes from, and where it must not go."""

import os
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from specray.api.access import KEY_VARIABLE
from specray.errors import ConfigError


def take_key(fields: dict[str, Any]) -> str | None:
    """Removes the key's fields, so that they are in no request's body."""
    key = fields.pop("api_key", None)
    if "api_key_env" not in fields:
        key = key or os.environ.get(KEY_VARIABLE)
    elif key:
        raise ConfigError("give either api_key or api_key_env, not both")
    elif (variable := fields.pop("api_key_env")) is not None:
        key = os.environ.get(str(variable), "").strip()
        if not key:  # the name is not quoted, since a key may have been written in its place
            raise ConfigError("the environment variable that api_key_env names is not set")
    if not key:
        return None
    if not isinstance(key, str) or not key.isascii() or not key.strip().isprintable():
        raise ConfigError("its API key must be one line of ASCII text")
    return key.strip() or None


def find_shared_keys(sent: Iterable[tuple[str | None, str]]) -> list[list[str]]:
    """From pairs of a key and a host, the hosts of each key that goes to several."""
    hosts = defaultdict(set)
    for key, host in sent:
        hosts[key].add(host)
    return [sorted(own) for key, own in hosts.items() if key and len(own) > 1]


def hide_key(text: str, key: str | None) -> str:
    """Some servers quote the key that they refuse, and their errors go into the report."""
    return text.replace(key, "[key]") if key else text
