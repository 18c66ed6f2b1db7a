"""A model's tokenizer and generation defaults."""

import copy
import re
import secrets
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import AddedToken
from tokenizers.models import BPE, Unigram
from transformers.convert_slow_tokenizer import bytes_to_unicode

from specray.errors import ContextOverflowError, InvalidRequestError
from specray.models import hub
from specray.models.specs.model import Source
from specray.models.tokenizer_files import load_tokenizer, read_optional

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")  # SentencePiece's fallback
_BYTE_BY_SYMBOL = {symbol: byte for byte, symbol in bytes_to_unicode().items()}  # byte-level BPE's
_MANY_TOKENS = 10_000  # only the methods for a batch release the GIL
# Each thread that tokenizes has a cache of words. At its usual 10,000, each grows to 4 MB.
_NUM_CACHED_WORDS = 1000


class Tokenizer:
    def __init__(self, folder: Path, model_folder: Path | None = None) -> None:
        """How to sample and where to stop is the model's to say, even with another's tokenizer."""
        self.hf: Any = load_tokenizer(folder)
        if self.hf.is_fast and isinstance(model := self.hf.backend_tokenizer.model, BPE | Unigram):
            model._resize_cache(_NUM_CACHED_WORDS)
        self._tokens = {token_id: token for token, token_id in self.hf.get_vocab().items()}
        self.size: int = max(self._tokens) + 1
        added = self.hf.added_tokens_decoder
        self._added_ids = set(added)
        self.special_tokens = {each.content: i for i, each in added.items() if each.special}
        self._special_names = {i: name for name, i in self.special_tokens.items()}
        by_length = sorted(self.special_tokens, key=len, reverse=True)
        self.special_pattern = re.compile(f"({'|'.join(map(re.escape, by_length)) or '(?!)'})")
        # llguidance takes any added token of the form <...> as special, and matches it by id alone.
        self.grammar_tokens = self.special_tokens | {
            each.content: i for i, each in added.items() if re.fullmatch("<.*>", each.content)
        }
        self.max_chars: int | None = None  # the context's length times `longest_token`
        self.longest_token = max(map(len, self._tokens.values()))
        self._bytes: dict[int, bytes] = {}

        model_folder = model_folder or folder
        self.generation_config = read_optional(model_folder / "generation_config.json")
        config = read_optional(model_folder / "config.json")
        named = _list_eos_ids(self.generation_config) or (
            _list_eos_ids(config) + _list_eos_ids(config.get("text_config") or {})
        )
        self.eos_ids = sorted(self._tokens.keys() & {*named, self.hf.eos_token_id})

    @classmethod
    def fetch(cls, source: Source, model: Source) -> "Tokenizer":
        return cls(hub.folder_of(source), hub.folder_of(model))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        self.check_text(text)
        return list(self.hf.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def encode_parts(self, parts: Sequence[str]) -> list[int]:
        """Texts and special tokens' names in turn. A name within a text is spelt out."""
        self.check_text("".join(parts))
        return self._spelling.encode(parts)

    def decode(self, token_ids: list[int]) -> str:
        if self.hf.is_fast and len(token_ids) > _MANY_TOKENS:
            return str(self.hf.backend_tokenizer.decode_batch([token_ids], False)[0])
        return str(self.hf.decode(token_ids, clean_up_tokenization_spaces=False))

    def check_text(self, text: str) -> None:
        if self.max_chars and len(text) > self.max_chars:
            max_model_len = self.max_chars // self.longest_token
            raise ContextOverflowError.of(len(text), max_model_len, "characters")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequestError(
                f"the prompt is not valid Unicode: character {error.start} is a lone surrogate"
            ) from None

    @cached_property
    def _spelling(self) -> "_SpellingTokenizer":
        return _SpellingTokenizer(self.hf.backend_tokenizer)

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds to a text that has already begun. It may be part of a character."""
        if token_id not in self._bytes:
            self._bytes[token_id] = self._find_bytes(token_id)
        return self._bytes[token_id]

    def first_token_bytes(self, token_id: int) -> bytes:
        """What the token adds at a text's start, where SentencePiece's decoders drop a space."""
        token = self.token_bytes(token_id)
        drops_space = token.startswith(b" ") and len(self.decode([token_id])) < len(
            token.decode(errors="replace")
        )
        return token[drops_space:]

    def special_name(self, token_id: int) -> str | None:
        return self._special_names.get(token_id)

    def first_difference(self, other: "Tokenizer") -> tuple[int, str | None, str | None] | None:
        """An id that means something else to `other`.

        Added tokens may differ: models of one family name their reserved ids differently.
        """
        for token_id in range(max(self.size, other.size)):
            ours, theirs = self._tokens.get(token_id), other._tokens.get(token_id)
            if ours != theirs and (self._is_ordinary(token_id) or other._is_ordinary(token_id)):
                return token_id, ours, theirs
        return None

    def _is_ordinary(self, token_id: int) -> bool:
        return token_id in self._tokens and token_id not in self._added_ids

    def _find_bytes(self, token_id: int) -> bytes:
        token = self._tokens.get(token_id)
        if token is None:
            return b""
        # Decoders treat a text's first token differently, so put one before it.
        text: str = self.hf.convert_tokens_to_string(["a", token])[1:]
        if "\ufffd" in text:
            if match := _BYTE_TOKEN.fullmatch(token):
                return bytes.fromhex(match[1])
            if all(symbol in _BYTE_BY_SYMBOL for symbol in token):
                return bytes(_BYTE_BY_SYMBOL[symbol] for symbol in token)
        return text.encode()


class _SpellingTokenizer:
    """A copy of a tokenizer that knows its special tokens only by secret aliases.

    A prompt must be tokenized in one piece: SentencePiece puts a space before each text that it is
    given, and some special tokens swallow the spaces beside them.
    """

    def __init__(self, backend: Any) -> None:
        added = backend.get_added_tokens_decoder()
        special = {token_id: token for token_id, token in added.items() if token.special}
        mark = secrets.token_hex(8)
        self._aliases = {token.content: f"{mark}{i}x" for i, token in special.items()}
        self._backend = copy.deepcopy(backend)
        self._backend.encode_special_tokens = True
        self._backend.add_tokens(
            [
                AddedToken(f"{mark}{i}x", lstrip=t.lstrip, rstrip=t.rstrip, normalized=False)
                for i, t in special.items()
            ]
        )
        self._real_ids = {self._backend.token_to_id(f"{mark}{i}x"): i for i in special}

    def encode(self, parts: Sequence[str]) -> list[int]:
        text = "".join(self._aliases[part] if i % 2 else part for i, part in enumerate(parts))
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=False)
        return [self._real_ids.get(token_id, token_id) for token_id in encoding.ids]


def _list_eos_ids(config: dict[str, Any]) -> list[int]:
    eos = config.get("eos_token_id")
    return [each for each in (eos if isinstance(eos, list) else [eos]) if isinstance(each, int)]
