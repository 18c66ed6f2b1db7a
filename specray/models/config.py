"""Reads config.json into a ModelSpec, by way of the model's family, or else of transformers."""

import json
from pathlib import Path
from typing import Any

from specray.errors import ConfigError
from specray.models import hub
from specray.models.families import FAMILIES
from specray.models.family import Family
from specray.models.schemes import find_quantization
from specray.models.specs.model import ModelSpec, Source

_WRAPPER_KEYS = ("quantization_config", "tie_word_embeddings")  # these hold for its text model


def read_spec(name: str, folder: Path) -> ModelSpec:
    try:
        source = Source(name, hub.revision_of(name, folder))
        raw, beside = read_json(folder / "config.json"), folder / "hf_quant_config.json"
        quantization = find_quantization(raw, read_json(beside) if beside.exists() else None)
        return _parse_any_spec(source, raw | {"quantization_config": quantization})
    except Exception as error:  # transformers raises many kinds for a bad value
        cause = (
            f"{error} is unknown or missing in its config" if isinstance(error, KeyError) else error
        )
        raise ConfigError(f"cannot serve {name}: {cause}") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{path} must hold a JSON object")
    return content


def parse_spec(source: Source, raw: dict[str, Any]) -> ModelSpec:
    """Of a native family."""
    if not (found := _find_family(raw)):
        names = ", ".join(family.architecture for family in FAMILIES.values())
        raise ConfigError(f"{_describe(raw)} is not supported, only {names}")
    family, raw = found
    return family.read_spec(source, family.read_config(raw))


def _parse_any_spec(source: Source, raw: dict[str, Any]) -> ModelSpec:
    """What a native family refuses stays refused: transformers may just ignore that setting."""
    if _find_family(raw):
        return parse_spec(source, raw)

    from specray.models.fallback.spec import read_fallback_spec  # it imports transformers

    try:
        return read_fallback_spec(source, raw)
    except ConfigError as error:
        raise ConfigError(
            f"{_describe(raw)} has no native family, and cannot run through transformers: {error}"
        ) from None


def _find_family(raw: dict[str, Any]) -> tuple[Family, dict[str, Any]] | None:
    """The family, and the part of the config that it reads."""
    names = raw.get("architectures") or ()
    family = FAMILIES.get(str(raw.get("model_type")))
    if family and (not names or set(names) & {family.architecture, *family.wrappers}):
        return family, raw
    text = raw.get("text_config") or {}
    family = FAMILIES.get(str(text.get("model_type")))
    if family and set(names) & {family.architecture, *family.wrappers}:
        return family, text | {key: raw[key] for key in _WRAPPER_KEYS if raw.get(key) is not None}
    return None


def _describe(raw: dict[str, Any]) -> str:
    names = ", ".join(raw.get("architectures") or ["a model"])
    return f"{names} of model_type {raw.get('model_type')!r}"
