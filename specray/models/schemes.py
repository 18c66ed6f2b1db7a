"""Finds what a model's configs say about quantization, and refuses what cannot be served."""

from typing import Any

import msgspec

from specray.errors import ConfigError
from specray.models.formats import METHODS
from specray.models.specs.model import Scheme

_Config = dict[str, Any]


def find_quantization(config: _Config, hf_quant_config: _Config | None) -> _Config | None:
    """What `read_scheme` reads, from config.json or from the file beside it."""
    own = _find_in(config) or _find_in(_read_object(config, "text_config") or {})
    if hf_quant_config is None or (own and _name_method(own) != "modelopt"):
        return own
    # ModelOpt's copy in config.json, if there is one, leaves some of the file's content out.
    beside = _read_object(hf_quant_config, "quantization") or hf_quant_config
    return (own or {}) | beside | {"quant_method": "modelopt"}


def read_scheme(config: _Config) -> Scheme:
    """From `quantization_config`. Activations are never quantized, which can only be more exact."""
    method = _name_method(config)
    if method not in METHODS:
        raise ConfigError(f"quant_method {method!r} is not supported, only {', '.join(METHODS)}")
    try:
        return METHODS[method](config)
    except (ValueError, msgspec.ValidationError) as error:
        raise ConfigError(f"in its {method} quantization config: {error}") from None


def _find_in(config: _Config) -> _Config | None:
    # MLX's key comes first, since MLX may leave the `quantization_config` of the model it converts.
    if (mlx := config.get("quantization")) and isinstance(mlx, dict) and "bits" in mlx:
        return mlx
    return _read_object(config, "quantization_config") or _read_object(config, "compression_config")


def _read_object(config: _Config, key: str) -> _Config | None:
    value = config.get(key)
    if value and not isinstance(value, dict):
        raise ConfigError(f"{key} must be a JSON object, not {value!r}")
    return value or None


def _name_method(config: _Config) -> str:
    """Some tools leave `quant_method` out, and are known by their other keys."""
    if method := config.get("quant_method"):
        name = str(method).lower().replace("compressed_tensors", "compressed-tensors")
        return "modelopt" if name.startswith("modelopt") else name
    if "quant_algo" in config:
        return "modelopt"
    if config.get("load_in_4bit") or config.get("load_in_8bit"):
        return "bitsandbytes"
    if "bits" in config and "group_size" in config:
        return "gptq" if "desc_act" in config else "MLX"
    raise ConfigError(f"its quantization config has no quant_method, only {list(config)[:8]}")
