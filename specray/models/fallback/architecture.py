"""Finds transformers' class for a config.json. `auto_map`, which names other code, is ignored."""

from typing import Any

from torch import nn
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedModel
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from specray.errors import ConfigError

# A config may name kernels on the hub, which transformers would download and run.
OWN_CODE_ONLY = {"attn_implementation": "eager", "experts_implementation": "eager"}


def find_class(raw: dict[str, Any]) -> tuple[Any, Any]:
    """The causal LM's class and its config. Of a wrapper with towers, those of its text model."""
    _check_architecture(raw)
    config_cls = CONFIG_MAPPING[raw["model_type"]]
    config = config_cls(**config_cls._decode_special_floats(raw))  # JSON has no infinity
    cls = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if text := getattr(config, "text_config", None):
        text_cls = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(text), cls)
        if text_cls.config_class is type(text):
            text.tie_word_embeddings = _is_tied(config) or _is_tied(text)
            cls, config = text_cls, text
    config.fusion_config = None  # it would replace some of the module's classes
    return cls, config


def find_trunk(module: Any) -> Any:
    """The innermost model that holds the embeddings. `get_decoder` goes by names, which mislead."""
    embedding = module.get_input_embeddings()
    models = (each for each in module.modules() if isinstance(each, PreTrainedModel))
    return [each for each in models if embedding in each.modules()][-1]


def list_layers(module: nn.Module) -> list[nn.Module]:
    """The members of its outermost lists of modules."""
    if isinstance(module, nn.ModuleList):
        return list(module)
    return [layer for child in module.children() for layer in list_layers(child)]


def _is_tied(config: Any) -> bool:
    return bool(getattr(config, "tie_word_embeddings", False))


def _check_architecture(raw: dict[str, Any]) -> None:
    model_type, names = raw.get("model_type"), raw.get("architectures") or []
    if model_type not in CONFIG_MAPPING:
        remote = ", and the code in a model's folder is never run" if raw.get("auto_map") else ""
        raise ConfigError(f"the installed transformers has no such model type{remote}")
    if not (causal := MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)):
        raise ConfigError("transformers has no causal language model of this type")
    wrapper = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(model_type)
    if names and causal not in names and wrapper not in names:
        raise ConfigError(f"the causal language model of this type is {causal}")
    if raw.get("is_encoder_decoder"):
        raise ConfigError("it is an encoder-decoder")
