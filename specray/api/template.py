"""A conversation as token ids, by the model's chat template."""

import inspect
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from specray.api.options import Conversation, Options
from specray.api.reasoning_formats import find_reasoning_format
from specray.api.tokenizer import Tokenizer
from specray.api.tool_formats import find_tool_format
from specray.errors import InvalidRequestError
from specray.validation import parse

# Through these, a request could bring a template of its own, which is a program.
_RESERVED = {*inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters, "messages"}
_RESERVED |= {"conversations", "return_assistant_tokens_mask"}


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._source = str(tokenizer.hf.chat_template or "")
        self._special = tokenizer.special_pattern
        self.tool_format = find_tool_format(self._source)
        self.reasoning_format = find_reasoning_format(self._source)

    def encode(
        self, messages: Sequence[Mapping[str, Any]], options: Options
    ) -> tuple[list[int], str]:
        """A special token's name in a request stays text: only the template can write the token."""
        if not self._source:
            raise InvalidRequestError("this model has no chat template; send a prompt instead")
        reserved = _RESERVED | set(self._tokenizer.hf.special_tokens_map)
        if taken := reserved.intersection(options.chat_template_kwargs):
            raise InvalidRequestError(f"chat_template_kwargs: {min(taken)} cannot be set")
        conversation = parse(Conversation, {"messages": list(messages)}, InvalidRequestError)
        given = {
            "conversation": [message.for_template() for message in conversation.messages],
            "tools": [t.model_dump(exclude_none=True) for t in options.tools] or None,
            **options.chat_template_kwargs,
        }
        hidden = _Placeholders(self._special)
        try:
            text: str = self._tokenizer.hf.apply_chat_template(
                **hidden.hide(given), tokenize=False, add_generation_prompt=True
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise InvalidRequestError(f"the chat template refused the messages: {error}") from None
        return self._tokenize(text, hidden), text

    def _tokenize(self, text: str, hidden: "_Placeholders") -> list[int]:
        tokenizer = self._tokenizer
        if not hidden.names:
            return tokenizer.encode(text, add_special_tokens=False)  # a template writes its own BOS
        tokenizer.check_text(text)
        token_ids = list[int]()
        for index, part in enumerate(self._special.split(text)):
            is_token = index % 2
            token_ids += (
                [tokenizer.special_tokens[part]]
                if is_token
                else tokenizer.encode_plain(hidden.show(part))
            )
        return token_ids


class _Placeholders:
    """Placeholders for special tokens' names, which survive a template and cannot be guessed."""

    def __init__(self, special: re.Pattern[str]) -> None:
        self.names: list[str] = []
        self._special = special
        self._mark = secrets.token_hex(8)

    def hide(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.hide(key): self.hide(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(self.hide, value))
        return self._special.sub(self._placeholder, value) if isinstance(value, str) else value

    def show(self, text: str) -> str:
        return re.sub(rf"{self._mark}(\d+)x", lambda match: self.names[int(match[1])], text)

    def _placeholder(self, match: re.Match[str]) -> str:
        self.names.append(match[0])
        return f"{self._mark}{len(self.names) - 1}x"
