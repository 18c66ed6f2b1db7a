"""Recognises a drafting head by its config.json, and checks that it fits the target."""

from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from specray.errors import ConfigError
from specray.models import hub
from specray.models.config import parse_spec, read_json
from specray.models.specs.fallback import FallbackSpec
from specray.models.specs.gqa import GqaSpec, SharedKvSpec
from specray.models.specs.heads import AssistantSpec, EagleSpec, HeadSpec, MedusaSpec, MtpSpec
from specray.models.specs.model import ModelSpec, Source
from specray.models.tensor_files import peek_names

_ASSISTANT_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")
_ASSISTED_FAMILIES = ("gemma4_text", "gemma4_unified_text")


def read_head(name: str, folder: Path, target: ModelSpec) -> HeadSpec | None:
    """None for a model that is no head."""
    raw, source = read_json(folder / "config.json"), Source(name, hub.revision_of(name, folder))
    try:
        if "medusa_num_heads" in raw:
            return _read_medusa(source, raw, target)
        if raw.get("model_type") in _ASSISTANT_TYPES:
            return _read_assistant(source, raw, target)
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
    names = peek_names(hub.folder_of(target)) or hub.list_tensors(target)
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
    if not isinstance(model.layers[0].mixer, GqaSpec):
        raise ConfigError("only heads with grouped-query attention are supported")
    tap_size = raw.get("target_hidden_size") or model.hidden_size
    _check_sizes(tap_size, model.num_embeddings, target)
    if isinstance(target, FallbackSpec) and not target.layer_names:
        raise ConfigError(f"it cannot read the layers of a {target.model_type}")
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


def _read_assistant(source: Source, raw: dict[str, Any], target: ModelSpec) -> AssistantSpec:
    from transformers import AutoConfig  # workers must run without it

    if target.family not in _ASSISTED_FAMILIES:
        raise ConfigError(f"it reads the KV of a Gemma 4, but the target is a {target.family}")
    quantization, config = raw.get("quantization_config"), AutoConfig.for_model(**raw)
    own = {"quantization_config": quantization, "tie_word_embeddings": config.tie_word_embeddings}
    # The family refuses a model none of whose layers has KV, so they are marked as shared below.
    text = config.text_config.to_dict() | own | {"architectures": None, "num_kv_shared_layers": 0}
    model = parse_spec(source, text)
    _check_sizes(config.backbone_hidden_size, model.num_embeddings, target)
    layers = [replace(x, mixer=_share_kv(cast(GqaSpec, x.mixer), target)) for x in model.layers]
    model = replace(model, layers=tuple(layers), vocab_size=target.vocab_size)
    # Its embeddings serve only as its LM head. The projections map 2 states in, and 1 out.
    size = replace(model, tied_embeddings=True).num_parameters
    size += 3 * target.hidden_size * model.hidden_size
    spec = AssistantSpec(source.name, source.revision, model, size)
    if not config.use_ordered_embeddings:
        return spec
    count, top_k = config.num_centroids, config.centroid_intermediate_top_k
    if not 0 < top_k <= count or model.num_embeddings % count:
        raise ConfigError(
            f"num_centroids {count} must divide its {model.num_embeddings} tokens, and be no less "
            f"than a positive centroid_intermediate_top_k, which is {top_k}"
        )
    return replace(spec, num_centroids=count, top_k_centroids=top_k)


def _share_kv(attention: GqaSpec, target: ModelSpec) -> SharedKvSpec:
    """The same attention, reading the target's layers that have its window."""
    window = f"a window of {attention.window}" if attention.window else "no window"
    mixers = (cast(GqaSpec, layer.mixer) for layer in target.layers)
    if not (theirs := next((x for x in mixers if x.window == attention.window), None)):
        raise ConfigError(f"it has a layer with {window}, and the target has none")
    for name in ("num_kv_heads", "head_dim", "rope"):
        if (value := getattr(attention, name)) != getattr(theirs, name):
            values = "" if name == "rope" else f": {value} against {getattr(theirs, name)}"
            raise ConfigError(f"its layers with {window} and the target's differ in {name}{values}")
    return SharedKvSpec(**vars(attention))


def _check_sizes(hidden_size: int, num_embeddings: int, target: ModelSpec) -> None:
    """Those of the target that a head was made for."""
    if hidden_size != target.hidden_size or num_embeddings < target.vocab_size:
        raise ConfigError(
            f"it is made for a hidden size of {hidden_size} and {num_embeddings} tokens, but "
            f"the target has {target.hidden_size} and {target.vocab_size}"
        )
