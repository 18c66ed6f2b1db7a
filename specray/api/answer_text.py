"""One answer's tokens as text: decoded, parsed, and ended by its stop strings."""

import codecs
from collections.abc import Collection, Sequence
from typing import NamedTuple

from specray.api.chat_format import ChatFormat
from specray.api.completion import Delta, ToolCall
from specray.api.parsing.parser import ChatParser
from specray.api.parsing.stops import StopFinder
from specray.api.tokenizer import Tokenizer
from specray.errors import InvalidRequestError


class TextOptions(NamedTuple):
    chat_format: ChatFormat = ChatFormat()
    stops: Sequence[str] = ()
    includes_stop: bool = False
    skips_special_tokens: bool = True


class AnswerText:
    """Stop strings apply to the content. One that names a token or markup applies to everything."""

    def __init__(
        self, options: TextOptions, stop_token_ids: Collection[int], tokenizer: Tokenizer
    ) -> None:
        self.num_reasoning_tokens = 0
        self._options, self._stop_token_ids, self._tokenizer = options, stop_token_ids, tokenizer
        chat_format, stops = options.chat_format, options.stops
        self._markers = chat_format.markers
        self._named = set(tokenizer.special_pattern.findall("\0".join(stops)))
        names, is_all_content = self._named | self._markers, not self._markers
        raw = [stop for stop in stops if is_all_content or any(name in stop for name in names)]
        self._raw_stops = StopFinder(raw, options.includes_stop)
        self._stops = StopFinder([s for s in stops if s not in raw], options.includes_stop)
        self._parser = ChatParser(chat_format, self._stops)
        # It holds three bytes at most. tokenizers' DecodeStream holds all invalid ones for ever.
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._starts_reply = chat_format.start == "reply" and not chat_format.has_format
        self._content: list[str] = []

    @property
    def stop_string(self) -> str | None:
        return self._stops.found or self._raw_stops.found

    @property
    def has_calls(self) -> bool:
        return self._parser.parts.num_calls > 0

    def feed(self, token_id: int, may_stop: bool) -> str:
        """Returns the text that the token added, with any markup."""
        parts = self._parser.parts
        was_reasoning, parts.may_stop = parts.is_reasoning, may_stop
        text = self._raw_stops.feed(self._decoder.decode(self._spell(token_id)), may_stop)
        text = self._hide_named(text)
        self._parser.feed(text)
        self.num_reasoning_tokens += was_reasoning or parts.is_reasoning
        return text

    def end(self, is_cut: bool) -> str:
        """Returns the text that was held back. `is_cut` says that a length limit ended it."""
        text = "" if self.stop_string else self._raw_stops.flush() + self._decoder.decode(b"", True)
        text = self._hide_named(text)
        self._parser.feed(text)
        self._parser.end(is_cut)
        return text

    def take(self) -> tuple[list[Delta], list[ToolCall]]:
        """What is new since the last call."""
        deltas, calls = self._parser.parts.take()
        self._content += [delta.text for delta in deltas if delta.kind == "text"]
        return deltas, calls

    def check_schema(self) -> None:
        """For a complete answer, against the keywords that its grammar could not enforce."""
        schema = self._options.chat_format.schema
        if not schema or schema.is_exact:
            return
        if violation := schema.find_violation("".join(self._content)):
            raise InvalidRequestError(
                "the model's answer breaks the schema in a way that cannot be prevented while "
                f"decoding: {violation}"
            )

    def _spell(self, token_id: int) -> bytes:
        options, token = self._options, self._tokenizer.token_bytes(token_id)
        is_stop, name = token_id in self._stop_token_ids, self._tokenizer.special_name(token_id)
        if name and (name in self._named or (name in self._markers and not is_stop)):
            return name.encode()
        if (is_stop and not options.includes_stop) or (name and options.skips_special_tokens):
            return b""
        if self._starts_reply:
            self._starts_reply = False
            return self._tokenizer.first_token_bytes(token_id)
        return token

    def _hide_named(self, text: str) -> str:
        """A special token that was spelt only for the stop strings' sake is left out again."""
        if self._options.skips_special_tokens and not self._raw_stops.found:
            for name in self._named - self._markers:
                text = text.replace(name, "")
        return text
