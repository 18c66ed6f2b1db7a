"""Reads config.json into a ModelSpec, by way of the model's family."""

import json
from pathlib import Path
from typing import Any

from specray.errors import ConfigError
from specray.models import hub
from specray.models.families import FAMILIES
from specray.models.family import Family
from specray.models.spec import ModelSpec, Source


def read_spec(name: str, folder: Path) -> ModelSpec:
    try:
        source = Source(name, hub.revision_of(name, folder))
        return parse_spec(source, read_json(folder / "config.json"))
    except Exception as error:  # transformers raises many kinds for a bad value
        raise ConfigError(f"cannot serve {name}: {error}") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{path} must hold a JSON object")
    return content


def parse_spec(source: Source, raw: dict[str, Any]) -> ModelSpec:
    family = _find_family(raw.get("model_type"), raw.get("architectures"))
    return family.read_spec(source, family.read_config(raw))


def _find_family(model_type: object, architectures: list[str] | None) -> Family:
    for family in FAMILIES.values():
        is_named = not architectures or family.architecture in architectures
        if family.model_type == model_type and is_named:
            return family
    raise ConfigError(
        f"the architecture {architectures or ''} of model_type {model_type!r} is not "
        f"supported, only {', '.join(family.architecture for family in FAMILIES.values())}"
    )
