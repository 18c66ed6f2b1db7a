"""Checks a request against the model, and turns it into jobs. Nothing bad gets past this."""

import secrets
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

from specray.api.generation import Generation
from specray.api.params import Hints, Prompt, SamplingParams, SpeculationParams
from specray.api.tokenizer import Tokenizer
from specray.blueprint import Blueprint
from specray.config import Profile
from specray.engine.messages import Sampling
from specray.engine.request import Job, Speculation
from specray.errors import ConfigError, InvalidRequestError
from specray.validation import parse

_NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
_MIN_TEMPERATURE = 1e-5  # below this, dividing by it overflows, and greedy is the same anyway


class Frontend:
    def __init__(
        self,
        blueprint: Blueprint,
        tokenizer: Tokenizer,
        profiles: Mapping[str, Profile] | None = None,
    ) -> None:
        self.profiles = profiles or {}
        self.tokenizer = tokenizer
        self._vocab_size = blueprint.target.model.vocab_size
        self._max_model_len = blueprint.target.max_model_len
        self._speculation = blueprint.speculation
        self._defaults = _read_defaults(tokenizer.generation_config)

    def start(
        self,
        prompts: Sequence[tuple[Prompt, SamplingParams]],
        speculation: SpeculationParams | None = None,
        hints: Hints | None = None,
        profile: str = "",
    ) -> Generation:
        settled = self._settle_speculation(speculation or SpeculationParams(), profile)
        hints, prediction = hints or Hints(), tuple[int, ...]()
        if hints.prediction and not (speculation and speculation.enabled is False):
            token_ids = self.tokenizer.encode(hints.prediction, add_special_tokens=False)
            prediction = tuple(i for i in token_ids[: self._max_model_len] if i < self._vocab_size)
            settled = settled._replace(proposers=(*settled.proposers, "prediction"))
        extras = settled, hints.cache_salt or "", prediction
        jobs = []
        for prompt, params in prompts:
            prompt_ids, sampling = self._encode(prompt), self._settle_sampling(params)
            for choice in range(params.n):
                max_tokens = params.max_tokens or self._max_model_len
                own = sampling._replace(choice=choice)
                job = Job(uuid.uuid4().hex, prompt_ids, max_tokens, own, *extras)
                jobs.append((job, params.stop))
        return Generation(jobs, self.tokenizer)

    def _encode(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            token_ids = self.tokenizer.encode(prompt)
        elif prompt and isinstance(prompt[0], Mapping):
            token_ids = self.tokenizer.encode_chat(cast(Sequence[Mapping[str, Any]], prompt))
        else:
            token_ids = list(cast(Sequence[int], prompt))
        if not token_ids:
            raise InvalidRequestError("the prompt is empty")
        self._check_ids("prompt", token_ids)
        return token_ids

    def _check_ids(self, field: str, token_ids: Iterable[object]) -> None:
        for token_id in token_ids:
            if type(token_id) is not int or not 0 <= token_id < self._vocab_size:
                raise InvalidRequestError(
                    f"{field}: {token_id!r:.40} is no token id of this model, whose ids are 0 to "
                    f"{self._vocab_size - 1}"
                )

    def _settle_sampling(self, params: SamplingParams) -> Sampling:
        self._check_ids("logit_bias", params.logit_bias)
        self._check_ids("stop_token_ids", params.stop_token_ids)
        given = self._defaults | params.model_dump(include=set(_NEUTRAL), exclude_none=True)
        seed = secrets.randbits(63) if params.seed is None else params.seed
        eos_ids = [] if params.ignore_eos else self.tokenizer.eos_ids
        return Sampling(
            temperature=given["temperature"] if given["temperature"] >= _MIN_TEMPERATURE else 0.0,
            top_k=given["top_k"] if 0 < given["top_k"] < self._vocab_size else 0,
            top_p=given["top_p"],
            min_p=given["min_p"],
            seed=seed - 2**64 if seed >= 2**63 else seed,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            repetition_penalty=given["repetition_penalty"],
            logit_bias=tuple(params.logit_bias.items()),
            min_tokens=params.min_tokens,
            stop_token_ids=(*eos_ids, *params.stop_token_ids),
            logprobs=params.logprobs,
        )

    def _settle_speculation(self, params: SpeculationParams, name: str) -> Speculation:
        """The request overrides its profile, and that the server."""
        if params.enabled is False:
            return Speculation(profile=name)
        served, num_tokens, _ = self._speculation
        profile = self.profiles.get(name, Profile())
        proposers = next(p for p in (params.proposers, profile.proposers, served) if p is not None)
        if missing := set(proposers) - set(served):
            raise InvalidRequestError(
                f"speculation.proposers: this server does not run {min(missing)}; it has "
                f"{', '.join(served) or 'none'}"
            )
        for length in (profile.num_speculative_tokens, params.num_tokens):
            if length is not None:
                num_tokens = None if length == "auto" else length
        return Speculation(tuple(dict.fromkeys(proposers)), num_tokens, name)


def _read_defaults(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: generation_config.get(name) for name in _NEUTRAL}
    try:
        params = parse(SamplingParams, given, ConfigError)
    except ConfigError as error:
        raise ConfigError(f"the model's generation_config.json is invalid: {error}") from None
    return _NEUTRAL | params.model_dump(include=set(_NEUTRAL), exclude_none=True)
