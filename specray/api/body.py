"""A JSON object in a request, without the keys that ask for nothing."""

from functools import cache
from typing import Any, ClassVar

from pydantic import model_validator

from specray.validation import Strict

# Where one of these is no field, it is still accepted with the value under which it does nothing.
_NEUTRAL: dict[str, Any] = {
    "add_generation_prompt": True,
    "best_of": 1,
    "continue_final_message": False,
    "early_stopping": False,
    "function_call": "none",
    "include_reasoning": True,
    "include_stop_str_in_output": False,
    "length_penalty": 1,
    "modalities": ["text"],
    "return_token_ids": False,
    "return_tokens_as_token_ids": False,
    "skip_special_tokens": True,
    "spaces_between_special_tokens": True,
    "suffix": "",
    "use_beam_search": False,
    "verbosity": "medium",
}
_WITHOUT_EFFECT = frozenset().union(
    # Who asks, and what a provider records.
    ("user", "metadata", "safety_identifier", "request_id", "session_id", "store"),
    # How a provider schedules and sends.
    ("priority", "service_tier", "keep_alive", "include_obfuscation"),
    # Hints for a prefix cache. specray's needs none.
    ("cache_control", "cache_prompt", "prompt_cache_breakpoint", "prompt_cache_key"),
    ("prompt_cache_options", "prompt_cache_retention"),
    # What SDKs add to a reply, which comes back with the next turn.
    ("annotations", "extra_content", "index", "parsed", "parsed_arguments"),
    ("provider_specific_fields",),
)


class Body(Strict):
    """A null is an absent field. An unknown key is refused, unless it cannot change the answer.

    Only the object's own keys are dropped: a field that holds a schema or arguments is left alone.
    """

    # More keys that are without effect in this kind of object, though not in every kind.
    ignored_keys: ClassVar[frozenset[str]] = frozenset()

    @model_validator(mode="before")
    @classmethod
    def _drop_idle_keys(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            raise ValueError("must be a JSON object")
        declared = _list_keys(cls)
        return {
            key: value
            for key, value in values.items()
            if value is not None and (key in declared or not cls._is_idle(key, value))
        }

    @classmethod
    def _is_idle(cls, key: str, value: object) -> bool:
        """An empty list asks for nothing. An empty object may: it can turn a feature on."""
        is_ignored = key in _WITHOUT_EFFECT or key in cls.ignored_keys
        return is_ignored or value in ([], _NEUTRAL.get(key))


@cache
def _list_keys(body_type: type[Body]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in body_type.model_fields.items())
