"""Checks a request against the model, and turns it into jobs. Nothing bad gets past this."""

import json
import random
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

from specray.api.answer_text import TextOptions
from specray.api.chat_format import ChatFormat, choose_chat_format, choose_plain_format
from specray.api.generation import Generation, OutputOptions
from specray.api.grammar import write_grammar
from specray.api.options import Options
from specray.api.params import Prompt, SamplingParams, SpeculationParams
from specray.api.query import Query
from specray.api.template import ChatTemplate
from specray.api.tokenizer import Tokenizer
from specray.config import Profile
from specray.errors import InvalidRequestError
from specray.protocol.jobs import Job, Sampling, Speculation
from specray.resolved import ResolvedConfig

_NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
_NEUTRAL |= {"presence_penalty": 0.0, "frequency_penalty": 0.0}
_THINKING_SWITCHES = {"enable_thinking", "thinking"}  # templates know it by either name
_CHAT_OPTIONS = "tools", "chat_template_kwargs", "continue_final_message", "reasoning_effort"
_MAX_ESCAPED = 1 << 15  # characters; the Router indexes them between two steps
_MIN_TEMPERATURE = 1e-5  # below this, dividing by it overflows, and greedy is the same anyway


class Frontend:
    def __init__(self, resolved: ResolvedConfig, tokenizer: Tokenizer) -> None:
        self.max_model_len = resolved.target.max_model_len
        self.max_tokens = resolved.defaults.max_tokens  # the server's cap on an answer
        self._tokenizer = tokenizer
        self._template = ChatTemplate(tokenizer, resolved.chat)
        self._vocab_size = resolved.target.model.vocab_size
        self.tune(resolved.speculation, {}, None)
        self._defaults = resolved.defaults
        seed = resolved.defaults.seed
        self._seeds = random.SystemRandom() if seed is None else random.Random(seed)
        tokenizer.max_chars = self.max_model_len * tokenizer.longest_token

    def tune(
        self, speculation: Speculation, profiles: Mapping[str, Profile], max_step_s: float | None
    ) -> None:
        """For the requests that start from now on. Their jobs carry it to the engines."""
        self._speculation, self._profiles, self._max_step_s = speculation, profiles, max_step_s

    def start(self, query: Query, profile: str = "") -> Generation:
        speculation = self._settle_speculation(query.speculation or SpeculationParams(), profile)
        speculates = not (query.speculation and query.speculation.enabled is False)
        prediction = self._encode_guess(query.options.prediction or "") if speculates else ()

        jobs, last_params = [], None
        for prompt, params in query.prompts:
            options = self._fill_template_kwargs(prompt, query.options)
            prompt_ids, rendered = self._encode(prompt, options)
            if not prompt_ids:
                raise InvalidRequestError("the prompt is empty", param="prompt")
            if rendered is not None or params is not last_params:
                chat_format = self._choose_format(prompt, rendered, options)
                grammar = self._write_grammar(params, options, chat_format)
                sampling = self._settle_sampling(params, options, grammar)
            elif params.seed is None:  # plain prompts share all else, which may be large
                sampling = sampling._replace(seed=self._seeds.getrandbits(63))
            last_params = params if rendered is None else None
            own = ["prediction"] * bool(prediction) + ["grammar"] * bool(grammar and speculates)
            most = self.max_model_len if params.max_tokens is None else params.max_tokens or 1
            job = Job(
                "",
                prompt_ids,
                min(most, self.max_tokens or most),
                sampling,
                speculation._replace(proposers=(*speculation.proposers, *own)),
                options.cache_salt or "",
                prediction,
                escaped_ids=self._encode_escaped(rendered, chat_format, speculation),
                max_step_s=self._max_step_s,
            )
            output_options = self._settle_output(query, prompt, params, chat_format)
            for choice in range(params.n):
                numbered = sampling._replace(choice=choice)
                jobs.append((job._replace(id=uuid.uuid4().hex, sampling=numbered), output_options))
        return Generation(jobs, self._tokenizer)

    def tokenize(
        self, prompt: Prompt, options: Options, add_special_tokens: bool = True
    ) -> list[int]:
        if isinstance(prompt, str):
            return self._tokenizer.encode(prompt, add_special_tokens)
        return self._encode(prompt, self._fill_template_kwargs(prompt, options))[0]

    def detokenize(self, token_ids: list[int]) -> str:
        self._check_ids("tokens", token_ids)
        return self._tokenizer.decode(token_ids)

    def _fill_template_kwargs(self, prompt: Prompt, options: Options) -> Options:
        """A request that says in any way whether to reason overrides the default for that."""
        defaults, own = self._defaults.chat_template_kwargs, options.chat_template_kwargs
        if not (defaults and prompt and isinstance(prompt[0], Mapping)):
            return options
        if options.reasoning_effort or _THINKING_SWITCHES & own.keys():
            defaults = {name: defaults[name] for name in defaults.keys() - _THINKING_SWITCHES}
        return options.model_copy(update={"chat_template_kwargs": {**defaults, **own}})

    def _encode(self, prompt: Prompt, options: Options) -> tuple[list[int], str | None]:
        """The token ids, and for a conversation, the text that the template wrote."""
        rendered = None
        if prompt and isinstance(prompt[0], Mapping):
            if options.echo:
                raise InvalidRequestError("echo is not supported with messages", param="echo")
            messages = cast(Sequence[Mapping[str, Any]], prompt)
            token_ids, rendered = self._template.encode(messages, options)
        elif given := [name for name in _CHAT_OPTIONS if getattr(options, name)]:
            raise InvalidRequestError(f"{given[0]} needs messages, not a prompt", param=given[0])
        elif isinstance(prompt, str):
            token_ids = self._tokenizer.encode(prompt)
        else:
            token_ids = list(cast(Sequence[int], prompt))
        self._check_ids("prompt", token_ids)
        return token_ids, rendered

    def _choose_format(self, prompt: Prompt, rendered: str | None, options: Options) -> ChatFormat:
        if rendered is None:
            return choose_plain_format(options)
        formats = self._template.reasoning_format, self._template.tool_format
        return choose_chat_format(options, rendered, cast(Mapping[str, Any], prompt[-1]), *formats)

    def _write_grammar(
        self, params: SamplingParams, options: Options, chat_format: ChatFormat
    ) -> str:
        if self._tokenizer.eos_ids and not (params.ignore_eos or params.min_tokens):
            return write_grammar(options, chat_format, self._tokenizer.grammar_tokens)
        if options.has_format or options.forces_call:
            raise InvalidRequestError(
                "a structured output needs an end-of-sequence token, and must be free to end: "
                "leave out ignore_eos and min_tokens"
            )
        return ""  # the calls of strict tools are still checked when complete

    def _settle_output(
        self, query: Query, prompt: Prompt, params: SamplingParams, chat_format: ChatFormat
    ) -> OutputOptions:
        options, echo = query.options, None
        if options.echo:
            echo = prompt if isinstance(prompt, str) else self.detokenize(cast(list[int], prompt))
        shown = options.include_stop_str_in_output, options.skip_special_tokens
        return OutputOptions(
            TextOptions(chat_format, params.stop, *shown),
            params.logprobs,
            options.prompt_logprobs,
            echo,
            params.max_tokens == 0,
            query.trace,
        )

    def _encode_guess(self, text: str) -> tuple[int, ...]:
        token_ids = self._tokenizer.encode(text[: self._tokenizer.max_chars], False) if text else []
        return tuple(i for i in token_ids[: self.max_model_len] if i < self._vocab_size)

    def _encode_escaped(
        self, rendered: str | None, chat_format: ChatFormat, speculation: Speculation
    ) -> tuple[int, ...]:
        """A call that rewrites a file repeats it with escapes, which lookup would never match."""
        calls = chat_format.calls
        if not (rendered and calls and calls.escapes_strings and "lookup" in speculation.proposers):
            return ()
        return self._encode_guess(json.dumps(rendered[-_MAX_ESCAPED:], ensure_ascii=False))

    def _check_ids(self, field: str, token_ids: Iterable[object]) -> None:
        for token_id in token_ids:
            if type(token_id) is not int or not 0 <= token_id < self._vocab_size:
                raise InvalidRequestError(
                    f"{field}: {token_id!r:.40} is no token id of this model, whose ids are 0 to "
                    f"{self._vocab_size - 1}",
                    param=field,
                )

    def _settle_sampling(self, params: SamplingParams, options: Options, grammar: str) -> Sampling:
        if params.max_tokens == 0 and not options.echo:
            raise InvalidRequestError(
                "max_tokens must be at least 1, unless echo is set", param="max_tokens"
            )
        self._check_ids("logit_bias", params.logit_bias)
        self._check_ids("stop_token_ids", params.stop_token_ids)
        own = params.model_dump(include=set(_NEUTRAL), exclude_none=True, exclude_unset=True)
        given = {**_NEUTRAL, **self._defaults.sampling, **own}
        seed = self._seeds.getrandbits(63) if params.seed is None else params.seed
        eos_ids = [] if params.ignore_eos else self._tokenizer.eos_ids
        is_greedy = given["temperature"] < _MIN_TEMPERATURE or not given["top_p"]
        num_top = [each for each in (params.logprobs, options.prompt_logprobs) if each is not None]
        scores_echo = options.echo and params.logprobs is not None
        return Sampling(
            temperature=0.0 if is_greedy else given["temperature"],
            top_k=given["top_k"] if 0 < given["top_k"] < self._vocab_size else 0,
            top_p=given["top_p"] or 1.0,
            min_p=given["min_p"],
            seed=seed - 2**64 if seed >= 2**63 else seed,
            presence_penalty=given["presence_penalty"],
            frequency_penalty=given["frequency_penalty"],
            repetition_penalty=given["repetition_penalty"],
            logit_bias=tuple(params.logit_bias.items()),
            min_tokens=params.min_tokens,
            stop_token_ids=(*eos_ids, *params.stop_token_ids),
            logprobs=max(num_top, default=None),
            prompt_logprobs=scores_echo or options.prompt_logprobs is not None,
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
                f"{', '.join(served) or 'none'}",
                param="speculation.proposers",
            )
        for length in (profile.num_speculative_tokens, params.num_tokens):
            if length is not None:
                num_tokens = None if length == "auto" else length
        return Speculation(tuple(dict.fromkeys(proposers)), num_tokens, name)
