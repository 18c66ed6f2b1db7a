"""Turns vLLM's settings into specray's. Each is honoured, noted as changing nothing, or refused."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

from specray.cli.vllm.table import RULES
from specray.config.values import parse_json
from specray.errors import ConfigError

RENAMED = {
    "data_parallel_size": "num_replicas",
    "device_memory_utilization": "gpu_memory_utilization",
    "enable_log_requests": "log_requests",
    "shutdown_timeout": "drain_timeout_s",
    "spec_method": "proposers",
    "spec_model": "speculative_model",
    "spec_tokens": "num_speculative_tokens",
    "speculative_config.method": "proposers",
    "speculative_config.model": "speculative_model",
    "speculative_config.num_speculative_tokens": "num_speculative_tokens",
    "speculative_config.quantization": "speculative_quantization",
    "structured_outputs_config.reasoning_parser": "reasoning_parser",
}
GROUPS = "speculative_config", "structured_outputs_config"  # each key of their JSON has a verdict

_PROPOSERS = {  # by vLLM's method
    **dict.fromkeys(["ngram", "ngram_gpu", "suffix"], "lookup"),
    "draft_model": "draft",
    **dict.fromkeys(["eagle3", "medusa", "dflash", "dspark", "mtp"], "head"),
}
# With these, vLLM names the format that a checkpoint already has.
_STORED_FORMATS = (
    *("awq", "auto_awq", "awq_marlin", "gptq", "auto_gptq", "gptq_marlin", "marlin", "moe_wna16"),
    *("compressed-tensors", "modelopt", "modelopt_fp4", "modelopt_mixed", "mxfp4", "gpt_oss_mxfp4"),
)


def translate(given: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The settings, and a line for each name that changes nothing. Names have underscores.

    What is not vLLM's alone is passed on, for the config to check.
    """
    settings: dict[str, Any] = {}
    sources: dict[str, str] = {}  # the name that each setting was given under
    notes = []
    for name, value in _split_groups(given):
        if reason := _explain_no_effect(name, value, given):
            notes.append(f"{spell(name)} changes nothing here: {reason}.")
            continue
        setting, value = _to_setting(name, value)
        if settings.setdefault(setting, value) != value and str(settings[setting]) != str(value):
            raise ConfigError(f"{spell(sources[setting])} and {spell(name)} disagree; give one")
        sources[setting] = name
    if settings.get("speculative_model") in ("ngram", "[ngram]", "suffix"):
        settings = {"proposers": "lookup", **settings, "speculative_model": None}
    elif settings.get("proposers") == "head" and (
        settings.get("speculative_model", "") == settings.get("model")
    ):
        settings["speculative_model"] = None  # this is how vLLM names the target's own MTP layers
    return settings, notes


def spell(name: str) -> str:
    flag, dot, keys = name.partition(".")
    return f"--{flag.replace('_', '-')}{dot}{keys}"


def decode(value: object) -> Any:
    """What a flag's text stands for: JSON if it is that, and else the text."""
    with contextlib.suppress(ValueError):
        return json.loads(value) if isinstance(value, str) else value
    return value


def read_object(name: str, value: object) -> dict[str, Any]:
    try:
        keys = parse_json(value)
    except ValueError as error:
        raise ConfigError(f"{spell(name)} {error}") from None
    if not isinstance(keys, dict):
        raise ConfigError(f'{spell(name)} must be a JSON object, such as {{"key": "value"}}')
    return keys


def _split_groups(given: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in given.items():
        if name not in GROUPS:
            yield name, value
        elif value is not None:
            keys = read_object(name, value).items()
            yield from ((f"{name}.{k}".replace("-", "_"), v) for k, v in keys if v is not None)


def _explain_no_effect(name: str, value: Any, given: Mapping[str, Any]) -> str | None:
    """None for what has an effect. Raises for what cannot be honoured.

    No message quotes the value, which may be a secret.
    """
    if RENAMED.get(name, name).endswith("quantization") and value in _STORED_FORMATS:
        return "a checkpoint is served in the format that its config.json names"
    if name == "kv_cache_dtype" and value in ("float16", "bfloat16"):
        return "unless it is fp8, the cache has the activations' type"
    if name == "tokenizer_revision" and value == given.get("revision") and "tokenizer" not in given:
        return "the tokenizer is that of --revision"
    if not (rule := RULES.get(name)):
        if "." in name and name not in RENAMED:
            raise ConfigError(f"{spell(name)} is not supported; leave it out")
        return None
    if rule.harmless is None or value is None or decode(value) in rule.harmless:
        return rule.reason
    raise ConfigError(f"{spell(name)} is not supported: {rule.reason}")


def _to_setting(name: str, value: Any) -> tuple[str, Any]:
    if name == "disable_log_requests":
        if not isinstance(value, bool):
            raise ConfigError(f"{spell(name)} must be true or false")
        return "log_requests", not value
    if name in ("api_key", "served_model_name") and isinstance(value, list) and len(value) == 1:
        return name, value[0]
    if name == "api_key" and isinstance(value, list):
        raise ConfigError("--api-key takes one key only; put the model before the flags")
    if name in ("spec_method", "speculative_config.method"):
        method = "mtp" if str(value).endswith("_mtp") else str(value)
        if method not in _PROPOSERS:
            raise ConfigError(
                f"{spell(name)} {method!r:.40} is not supported; use {', '.join(_PROPOSERS)}"
            )
        value = _PROPOSERS[method]
    return RENAMED.get(name, name), value
