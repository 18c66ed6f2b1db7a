"""Where in a completion's text each token starts."""

import codecs
from collections.abc import Sequence

from specray.api.tokenizer import Tokenizer


class TextOffsets:
    """A token starts at the character that holds its first byte, or where it was left out.

    Stop strings are not known here, so the tokens of one may start past the text's end.
    """

    def __init__(self, tokenizer: Tokenizer, skips_special_tokens: bool, start: int = 0) -> None:
        self._tokenizer = tokenizer
        self._skips_special_tokens = skips_special_tokens
        self._num_chars = start
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def locate(self, token_id: int) -> int:
        """Takes each of the text's tokens in turn."""
        is_skipped = self._skips_special_tokens and self._tokenizer.special_name(token_id)
        return self.add(b"" if is_skipped else self._tokenizer.token_bytes(token_id))

    def add(self, token: bytes) -> int:
        self._num_chars += len(self._decoder.decode(token[:1]))
        unfinished, _ = self._decoder.getstate()
        offset = self._num_chars if unfinished or not token else self._num_chars - 1
        self._num_chars += len(self._decoder.decode(token[1:]))
        return offset


def locate_in_echo(echo: str, prompt_ids: Sequence[int], tokenizer: Tokenizer) -> list[int]:
    """`echo` is the text that was encoded to the ids, or else the text that they decode to."""
    encoding = tokenizer.hf(echo, return_offsets_mapping=True, verbose=False)
    if encoding["input_ids"] == list(prompt_ids):
        # Only the tokenizer knows what it has added, such as BOS, and what it has normalized.
        offsets, last_end = [0], 0
        for start, end in encoding["offset_mapping"]:
            # Some spans leave out their token's leading space, and an added token's is (0, 0).
            skipped = echo[last_end:start]
            start -= len(skipped) - len(skipped.rstrip())
            offsets.append(max(offsets[-1], start) if end else last_end)
            last_end = max(last_end, end)
        return offsets[1:]
    counter, (first, *rest) = TextOffsets(tokenizer, skips_special_tokens=False), prompt_ids
    offsets = [counter.add(tokenizer.first_token_bytes(first)), *map(counter.locate, rest)]
    return [min(offset, len(echo)) for offset in offsets]
