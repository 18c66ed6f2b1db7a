"""Settles what a request gets where it does not say, from the model's files and the settings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from specray.api.options import Options
from specray.api.params import SamplingParams
from specray.api.template import ChatTemplate
from specray.api.tokenizer import Tokenizer
from specray.config import EngineConfig
from specray.errors import ConfigError, InvalidRequestError
from specray.models.tokenizer_files import read_optional
from specray.resolved import ChatSettings, RequestDefaults
from specray.validation import parse

# What the model's own generation_config.json may set. The operator may set all of `_OPERATORS`.
_MODELS = "temperature", "top_k", "top_p", "min_p", "repetition_penalty"
_OPERATORS = *_MODELS, "presence_penalty", "frequency_penalty", "max_new_tokens"


def resolve_defaults(
    config: EngineConfig, tokenizer: Tokenizer, chat: ChatSettings
) -> RequestDefaults:
    given: dict[str, Any] = {}
    if config.generation_config == "auto":
        source = "the model's generation_config.json"
        given = _check(tokenizer.generation_config, _MODELS, source)
    elif config.generation_config != "vllm":
        path = Path(config.generation_config).expanduser() / "generation_config.json"
        if not path.exists():
            raise ConfigError(
                f"generation_config must be auto, vllm or a folder, but there is no {path}"
            )
        given = _check(read_optional(path), _OPERATORS, str(path))
    overrides = config.override_generation_config
    if unknown := overrides.keys() - set(_OPERATORS):
        raise ConfigError(
            f"override_generation_config cannot set {min(unknown)}, only {', '.join(_OPERATORS)}"
        )
    given |= _check(overrides, _OPERATORS, "override_generation_config")
    sampling = {name: value for name, value in given.items() if value is not None}
    max_tokens = sampling.pop("max_new_tokens", None)
    if template_kwargs := config.default_chat_template_kwargs:
        _try_template(ChatTemplate(tokenizer, chat), template_kwargs)
    return RequestDefaults(sampling, max_tokens, template_kwargs, config.seed)


def _check(values: Mapping[str, Any], names: tuple[str, ...], source: str) -> dict[str, Any]:
    """Those of `names` that `values` has. A null stays, since it undoes an earlier default."""
    given = {name: values[name] for name in names if name in values}
    limit = given.get("max_new_tokens")
    if limit is not None and (type(limit) is not int or limit < 1):
        raise ConfigError(f"{source} is invalid: max_new_tokens must be 1 or more, not {limit!r}")
    sampling = {k: v for k, v in given.items() if k != "max_new_tokens" and v is not None}
    try:
        return given | parse(SamplingParams, sampling, ConfigError).model_dump(exclude_unset=True)
    except ConfigError as error:
        raise ConfigError(f"{source} is invalid: {error}") from None


def _try_template(template: ChatTemplate, variables: dict[str, Any]) -> None:
    """Variables that the template refuses would otherwise fail every request."""
    try:
        options = parse(Options, {"chat_template_kwargs": variables}, InvalidRequestError)
        template.encode([{"role": "user", "content": "Hello"}], options)
    except InvalidRequestError as error:
        raise ConfigError(f"default_chat_template_kwargs cannot be used: {error}") from None
