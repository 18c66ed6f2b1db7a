"""A conversation as token ids, by the model's chat template."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from specray.api.json_input import counting_together
from specray.api.messages import Conversation
from specray.api.options import Options
from specray.api.templating.jinja import Message
from specray.api.templating.placeholders import Placeholders
from specray.api.templating.writer import PromptWriter
from specray.api.tokenizer import Tokenizer
from specray.errors import InvalidRequestError
from specray.resolved import ChatSettings
from specray.validation import parse

# To transformers these are no variables, so a client that sets one expects some other effect.
_RESERVED = {*inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters, "messages"}
_RESERVED |= {"conversations", "return_assistant_tokens_mask"}


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, settings: ChatSettings | None = None) -> None:
        settings = settings or ChatSettings()
        source = settings.template or tokenizer.hf.chat_template or ""
        self._tokenizer = tokenizer
        self._exists = bool(source)
        self._writer = PromptWriter(source, tokenizer.hf.special_tokens_map, settings)
        self.tool_format = self._writer.tool_format
        self.reasoning_format = self._writer.reasoning_format

    def encode(
        self, messages: Sequence[Mapping[str, Any]], options: Options
    ) -> tuple[list[int], str]:
        """The ids, and the text that the template wrote.

        A special token's name in a request stays text, for which the latter has a placeholder.
        """
        if not self._exists:
            raise InvalidRequestError(
                "this model has no chat template; send a prompt instead, or serve it with "
                "--chat-template",
                param="messages",
            )
        reserved = _RESERVED | set(self._tokenizer.hf.special_tokens_map)
        if taken := reserved.intersection(options.chat_template_kwargs):
            raise InvalidRequestError(
                f"chat_template_kwargs: {min(taken)} cannot be set", param="chat_template_kwargs"
            )
        history = _read_history(messages)
        if options.continue_final_message:
            _check_continuation(history[-1], options)
        tools = [tool.model_dump(exclude_none=True) for tool in options.tools]

        # Hidden first, so that the markup which is written around a request's text stays markup.
        hidden = Placeholders(self._tokenizer.special_pattern)
        history, tools, variables = hidden.hide([history, tools, options.chat_template_kwargs])
        text = self._writer.write(history, tools, variables, options)
        return self._tokenize(text, hidden), text

    def _tokenize(self, text: str, hidden: Placeholders) -> list[int]:
        tokenizer = self._tokenizer
        if not hidden.names:
            return tokenizer.encode(text, add_special_tokens=False)  # a template writes its own BOS
        parts = tokenizer.special_pattern.split(text)
        return tokenizer.encode_parts(list(map(hidden.show, parts)))


def _read_history(messages: Sequence[Mapping[str, Any]]) -> list[Message]:
    with counting_together():  # the arguments of its calls
        conversation = parse(Conversation, {"messages": list(messages)}, InvalidRequestError)
    return [message.for_template() for message in conversation.messages]


def _check_continuation(last: Message, options: Options) -> None:
    if options.add_generation_prompt and "add_generation_prompt" in options.model_fields_set:
        fault = "add_generation_prompt would start a new message; set only one of the two"
    elif last["role"] != "assistant":
        fault = f"the last message must be the assistant's, but its role is {last['role']}"
    elif "tool_calls" in last:
        fault = "the last message has tool_calls, which cannot be continued"
    else:
        return
    raise InvalidRequestError(f"continue_final_message: {fault}", param="continue_final_message")
