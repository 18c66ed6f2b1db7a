"""Recognises a drafting head by its config.json, and checks that it fits the target."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from specray.errors import ConfigError
from specray.models import hub
from specray.models.checkpoint import peek_names
from specray.models.config import parse_spec, read_json
from specray.models.specs.heads import EagleSpec, HeadSpec, MedusaSpec, MtpSpec
from specray.models.specs.model import ModelSpec, Source


def read_head(name: str, folder: Path, target: ModelSpec) -> HeadSpec | None:
    """None for a model that is no head."""
    raw, source = read_json(folder / "config.json"), Source(name, hub.revision_of(name, folder))
    try:
        if "medusa_num_heads" in raw:
            return _read_medusa(source, raw, target)
        if (kind := raw.get("speculators_model_type", "eagle3")) != "eagle3":
            raise ConfigError(f"speculators_model_type {kind!r} is not supported, only 'eagle3'")
        if "speculators_model_type" in raw or "draft_vocab_size" in raw:
            return _read_eagle(source, raw, target)
    except Exception as error:  # transformers raises many kinds for a bad value
        cause = f"its config.json lacks {error}" if isinstance(error, KeyError) else error
        raise ConfigError(f"{name} cannot draft for {target.name}: {cause}") from None
    return None


def find_mtp(target: ModelSpec) -> MtpSpec | None:
    """The target's own MTP layer, if it has one.

    The config is not enough: fine-tuning often drops the layers, and keeps their number there.
    """
    if not target.mtp_prefixes or not target.mtp_layer:
        return None
    names = peek_names(hub.fetch_metadata(target.name, target.revision, target.download_dir))
    if names and not any(name.startswith(target.mtp_prefixes[0]) for name in names):
        return None
    size = target.mtp_layer.count_parameters(target.hidden_size) + 2 * target.hidden_size**2
    return MtpSpec(target.name, target.revision, target, size)


def _read_medusa(source: Source, raw: dict[str, Any], target: ModelSpec) -> MedusaSpec:
    counts = num_heads, num_blocks = raw["medusa_num_heads"], raw.get("medusa_num_layers", 1)
    if not all(type(count) is int and count > 0 for count in counts):
        raise ConfigError(f"medusa_num_heads and medusa_num_layers must be positive, not {counts}")
    size = num_heads * (num_blocks * target.hidden_size + target.vocab_size) * target.hidden_size
    return MedusaSpec(source.name, source.revision, replace(target, scheme=None), size, *counts)


def _read_eagle(source: Source, raw: dict[str, Any], target: ModelSpec) -> EagleSpec:
    is_original = "speculators_model_type" not in raw
    layer = raw if is_original else raw["transformer_layer_config"]
    quantization = {"quantization_config": raw.get("quantization_config")}
    model = parse_spec(source, layer | quantization | {"architectures": None})
    if model.num_layers != 1:
        raise ConfigError(f"it has {model.num_layers} layers, and only heads of one are supported")
    tap_size = raw.get("target_hidden_size") or model.hidden_size
    if tap_size != target.hidden_size or model.num_embeddings < target.vocab_size:
        raise ConfigError(
            f"it is made for a hidden size of {tap_size} and {model.num_embeddings} tokens, but "
            f"the target has {target.hidden_size} and {target.vocab_size}"
        )
    taps = _read_taps(raw, target.num_layers)
    draft_vocab_size = raw.get("draft_vocab_size") or model.num_embeddings
    size = (len(taps) * tap_size + draft_vocab_size) * model.hidden_size
    return EagleSpec(
        source.name,
        source.revision,
        replace(model, vocab_size=target.vocab_size),
        size + model.layers[0].count_parameters(model.hidden_size),
        "midlayer" if is_original else "layers.0",
        draft_vocab_size,
        taps,
        norm_before_residual=bool(raw.get("norm_before_residual")),
        fc_norm=bool(raw.get("fc_norm")),
        norm_before_fc=bool(raw.get("norm_before_fc")),
        norm_output=bool(raw.get("norm_output")),
    )


def _read_taps(raw: dict[str, Any], num_layers: int) -> tuple[int, ...]:
    key = "eagle_aux_hidden_state_layer_ids"
    named = raw.get(key) or (raw.get("eagle_config") or {}).get(key)
    taps = tuple(named or (2, num_layers // 2, num_layers - 3))
    if not all(tap in range(num_layers + 1) for tap in taps):
        raise ConfigError(f"it reads the layers {list(taps)}, but the target has {num_layers}")
    return taps
