"""Checks a request against the model, and turns it into jobs. Nothing bad gets past this."""

import secrets
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

from specray.api.chat_parser import ChatFormat
from specray.api.generation import Generation, OutputOptions
from specray.api.grammar import write_grammar
from specray.api.options import Options
from specray.api.params import Prompt, SamplingParams, SpeculationParams
from specray.api.query import Query
from specray.api.template import ChatTemplate
from specray.api.tokenizer import Tokenizer
from specray.config import Profile
from specray.errors import ConfigError, InvalidRequestError
from specray.protocol.jobs import Job, Sampling, Speculation
from specray.resolved import ResolvedConfig
from specray.validation import parse

_NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
_MIN_TEMPERATURE = 1e-5  # below this, dividing by it overflows, and greedy is the same anyway


class Frontend:
    def __init__(
        self,
        resolved: ResolvedConfig,
        tokenizer: Tokenizer,
        profiles: Mapping[str, Profile] | None = None,
    ) -> None:
        self.max_model_len = resolved.target.max_model_len
        self._tokenizer = tokenizer
        self._template = ChatTemplate(tokenizer)
        self._profiles = profiles or {}
        self._vocab_size = resolved.target.model.vocab_size
        self._speculation = resolved.speculation
        self._defaults = read_defaults(tokenizer.generation_config)
        tokenizer.max_chars = self.max_model_len * tokenizer.longest_token

    def start(self, query: Query, profile: str = "") -> Generation:
        options, grammar = query.options, write_grammar(query.options)
        speculation = self._settle_speculation(query.speculation or SpeculationParams(), profile)
        prediction: tuple[int, ...] = ()
        if not (query.speculation and query.speculation.enabled is False):
            prediction = self._encode_prediction(options.prediction or "")
            own = ["prediction"] * bool(prediction) + ["grammar"] * bool(grammar)
            speculation = speculation._replace(proposers=(*speculation.proposers, *own))
        extras = speculation, options.cache_salt or "", prediction

        jobs = []
        for prompt, params in query.prompts:
            prompt_ids, chat_format = self._encode(prompt, options, free=not grammar)
            if not prompt_ids:
                raise InvalidRequestError("the prompt is empty")
            sampling = self._settle_sampling(params, options.echo, grammar)
            echo = None
            if options.echo:
                echo = prompt if isinstance(prompt, str) else self._tokenizer.decode(prompt_ids)
            output_options = OutputOptions(
                params.stop, chat_format, echo, params.max_tokens == 0, query.trace
            )
            max_tokens = self.max_model_len if params.max_tokens is None else params.max_tokens or 1
            for choice in range(params.n):
                own_sampling = sampling._replace(choice=choice)
                jobs.append(
                    (
                        Job(uuid.uuid4().hex, prompt_ids, max_tokens, own_sampling, *extras),
                        output_options,
                    )
                )
        return Generation(jobs, self._tokenizer)

    def tokenize(
        self, prompt: Prompt, options: Options, add_special_tokens: bool = True
    ) -> list[int]:
        if isinstance(prompt, str):
            return self._tokenizer.encode(prompt, add_special_tokens)
        return self._encode(prompt, options, free=False)[0]

    def detokenize(self, token_ids: list[int]) -> str:
        self._check_ids("tokens", token_ids)
        return self._tokenizer.decode(token_ids)

    def _encode(self, prompt: Prompt, options: Options, free: bool) -> tuple[list[int], ChatFormat]:
        chat_format = ChatFormat()
        if prompt and isinstance(prompt[0], Mapping):
            if options.echo:
                raise InvalidRequestError("echo is not supported with messages")
            messages = cast(Sequence[Mapping[str, Any]], prompt)
            token_ids, chat_format = self._template.encode(messages, options, free)
        elif options.tools or options.chat_template_kwargs:
            raise InvalidRequestError("tools and chat_template_kwargs need messages, not a prompt")
        elif isinstance(prompt, str):
            token_ids = self._tokenizer.encode(prompt)
        else:
            token_ids = list(cast(Sequence[int], prompt))
        self._check_ids("prompt", token_ids)
        return token_ids, chat_format

    def _encode_prediction(self, text: str) -> tuple[int, ...]:
        token_ids = self._tokenizer.encode(text[: self._tokenizer.max_chars], False) if text else []
        return tuple(i for i in token_ids[: self.max_model_len] if i < self._vocab_size)

    def _check_ids(self, field: str, token_ids: Iterable[object]) -> None:
        for token_id in token_ids:
            if type(token_id) is not int or not 0 <= token_id < self._vocab_size:
                raise InvalidRequestError(
                    f"{field}: {token_id!r:.40} is no token id of this model, whose ids are 0 to "
                    f"{self._vocab_size - 1}"
                )

    def _settle_sampling(self, params: SamplingParams, echo: bool, grammar: str) -> Sampling:
        if params.max_tokens == 0 and not echo:
            raise InvalidRequestError("max_tokens must be at least 1, unless echo is set")
        if grammar and (params.ignore_eos or params.min_tokens or not self._tokenizer.eos_ids):
            raise InvalidRequestError(
                "a structured output needs an end-of-sequence token, and must be free to end: "
                "leave out ignore_eos and min_tokens"
            )
        self._check_ids("logit_bias", params.logit_bias)
        self._check_ids("stop_token_ids", params.stop_token_ids)
        given = self._defaults | params.model_dump(include=set(_NEUTRAL), exclude_none=True)
        seed = secrets.randbits(63) if params.seed is None else params.seed
        eos_ids = [] if params.ignore_eos else self._tokenizer.eos_ids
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
            prompt_logprobs=echo and params.logprobs is not None,
            grammar=grammar,
        )

    def _settle_speculation(self, params: SpeculationParams, name: str) -> Speculation:
        """The request overrides its profile, and that the server."""
        if params.enabled is False:
            return Speculation(profile=name)
        served, num_tokens, _ = self._speculation
        profile = self._profiles.get(name, Profile())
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


def read_defaults(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: generation_config.get(name) for name in _NEUTRAL}
    try:
        params = parse(SamplingParams, given, ConfigError)
    except ConfigError as error:
        raise ConfigError(f"the model's generation_config.json is invalid: {error}") from None
    return _NEUTRAL | params.model_dump(include=set(_NEUTRAL), exclude_none=True)
