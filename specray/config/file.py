"""Reads the YAML file of `--config`."""

from pathlib import Path
from typing import Any

import yaml

from specray.errors import ConfigError


def read_config_file(path: Path) -> dict[str, Any]:
    """Keys may be spelt like flags, with dashes."""
    try:
        content = path.read_bytes()  # PyYAML finds the encoding by the byte order mark
        root, values = yaml.compose(content, yaml.SafeLoader), yaml.safe_load(content)
    except yaml.MarkedYAMLError as error:  # its own text quotes the line, which may hold the key
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(f"{path}, line {line}: {error.problem}") from None
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise ConfigError(f"cannot read {path}: {' '.join(str(error).split())}") from None
    except (KeyError, AttributeError):  # as PyYAML fails on `!!bool x`
        raise ConfigError(f"{path} has a value that does not fit its `!!` tag") from None
    if root is None or values is None:
        return {}
    if not isinstance(values, dict):
        raise ConfigError(f"{path} must hold settings as `key: value` lines")
    seen = set()
    for key, _ in root.value:
        if (name := key.value.replace("-", "_")) in seen:
            raise ConfigError(f"{path}, line {key.start_mark.line + 1}: {name} is set twice")
        seen.add(name)
    return {str(key).replace("-", "_"): value for key, value in values.items()}
