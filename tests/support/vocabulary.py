"""A tokenizer for llguidance with no model: all bytes, some words, and special tokens."""

import re

from llguidance import LLTokenizer, TokenizerWrapper


class Vocabulary:
    bos_token_id = None

    def __init__(self, markers, words=()):
        names = [*markers, "<eos>"]
        plain = [bytes([byte]) for byte in range(255)] + [word.encode() for word in words]
        self.special_tokens = {name: len(plain) + i for i, name in enumerate(names)}
        self.pieces = plain + [name.encode() for name in names]
        self.eos = len(self.pieces) - 1
        self._ids = {piece: i for i, piece in enumerate(self.pieces)}
        longest_first = sorted(plain[255:], key=len, reverse=True)
        self._find_plain = re.compile(
            b"|".join([*map(re.escape, longest_first), b"(?s:.)"])
        ).findall
        self._split = re.compile(f"({'|'.join(map(re.escape, names))})").split

        # What TokenizerWrapper reads.
        self.tokens, self.eos_token_id = self.pieces, self.eos
        self.special_token_ids = list(self.special_tokens.values())
        self.tokenizer = LLTokenizer(TokenizerWrapper(self))

    def __call__(self, text):
        return [self._ids[piece] for piece in self._find_plain(text)]

    def encode(self, text):
        special, tokens = self.special_tokens, []
        for part in self._split(text):
            tokens += [special[part]] if part in special else self(part.encode())
        return tokens

    def rest_after(self, matcher, text):
        """What the grammar does not accept of the text, or None if that is a whole answer.

        A marker is spelt out where its token is not allowed, as within a string.
        """
        matcher, tokens = matcher.deep_copy(), self.encode(text)
        for index, token in enumerate(tokens):
            for spelling in ([token], list(self.pieces[token])):
                if matcher.validate_tokens(spelling) == len(spelling):
                    assert matcher.consume_tokens(spelling)
                    break
            else:
                return b"".join(self.pieces[each] for each in tokens[index:])
        return None if matcher.is_accepting() else b""
