"""Structured output. Rank 0 has a matcher for each request, and so has a draft model."""

import functools
import json
import threading
from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from specray.errors import InvalidRequestError
from specray.models.specs.model import ModelSpec
from specray.protocol.drafts import Draft
from specray.protocol.grammars import MAX_FORCED_BYTES, NO_FORCING
from specray.protocol.plans import Admission

if TYPE_CHECKING:  # only a request with a grammar loads llguidance
    from llguidance import LLMatcher, LLTokenizer

_NUM_CACHED = 256
_MAX_ITEMS_IN_ROW = 4200  # for 1,000 optional properties, each of which takes four
_TOO_MANY_OPTIONS = "it has too many alternatives at one place, such as optional properties"
_TOO_MUCH_FORCED = f"it dictates more than {MAX_FORCED_BYTES} bytes in a row, within an answer"


@dataclass
class _Compiled:
    """What all answers with one grammar share."""

    matcher: "LLMatcher"  # at the grammar's start
    forces: bool
    # Finding a long forced text can take a second, so the first answer to do so fails all others.
    forces_too_much: bool = False


class Grammars:
    """Compiling releases the GIL, so another thread can prepare a grammar while steps go on."""

    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        self._lock = threading.Lock()
        self._tokenizer: LLTokenizer | None = None
        self._compile = functools.lru_cache(_NUM_CACHED)(self._compile_anew)

    def prepare(self, grammar: str) -> None:
        """Raises if the grammar is invalid."""
        if self._compile(grammar).forces_too_much:
            raise InvalidRequestError(f"the output's format is invalid: {_TOO_MUCH_FORCED}")

    def start(self, admission: Admission) -> "Constraint":
        output_ids = admission.token_ids[admission.num_prompt_tokens :]
        return Constraint(self._compile(admission.sampling.grammar), output_ids, self._spec)

    def _compile_anew(self, grammar: str) -> _Compiled:
        from llguidance import LLMatcher, LLParserLimits

        # Verbose errors would quote the output.
        limits = LLParserLimits(max_items_in_row=_MAX_ITEMS_IN_ROW, verbose_errors=False)
        matcher = LLMatcher(self._load_tokenizer(), grammar, log_level=0, limits=limits)
        trial, forces = matcher.deep_copy(), not grammar.startswith(NO_FORCING)
        if forces and len(trial.compute_ff_bytes()) > MAX_FORCED_BYTES:
            return self._compile_anew(NO_FORCING + grammar)
        trial.compute_bitmask()  # some faults show only now
        if trial.is_error():
            raise InvalidRequestError(f"the output's format is invalid: {_explain(trial)}")
        return _Compiled(matcher, forces)

    def _load_tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        spec = self._spec
        with self._lock:
            if self._tokenizer is None:
                try:
                    source = _read_tokenizer_json(spec)
                    self._tokenizer = LLTokenizer(source, eos_token=list(spec.eos_ids))
                except (OSError, ValueError) as error:
                    raise InvalidRequestError(
                        f"this model's tokenizer does not support structured output: {error}"
                    ) from None
            return self._tokenizer


def _explain(matcher: "LLMatcher") -> str:
    """Empty if nothing is wrong. For a full row, llguidance's advice is for a grammar's author."""
    error = matcher.get_error()
    return _TOO_MANY_OPTIONS if "Current row has" in error else error


def _read_tokenizer_json(spec: ModelSpec) -> str:
    from specray.models import hub

    folder = hub.folder_of(spec.tokenizer or spec)
    if (path := folder / "tokenizer.json").exists():
        # The grammar tokenizes its forced text, which must not be cut or padded.
        return json.dumps(json.loads(path.read_bytes()) | {"truncation": None, "padding": None})

    from specray.models.tokenizer_files import load_tokenizer  # it imports transformers

    if not (tokenizer := load_tokenizer(folder)).is_fast:
        raise ValueError("it cannot be converted to a tokenizer.json")
    return str(tokenizer.backend_tokenizer.to_str())


class Constraint:
    """One request's place in its grammar."""

    def __init__(self, grammar: _Compiled, output_ids: list[int], spec: ModelSpec) -> None:
        self._grammar = grammar
        self._matcher = grammar.matcher.deep_copy()
        self._matcher.consume_tokens(output_ids)
        self._spec = spec
        self._has_ended = False

    @property
    def forced(self) -> list[int]:
        """The tokens that must come next."""
        if self._has_ended or self._forces_too_much():
            return []
        return self._matcher.compute_ff_tokens()

    @property
    def error(self) -> str:
        """A grammar can exceed llguidance's limits in the middle of an answer."""
        cause = _TOO_MUCH_FORCED if self._grammar.forces_too_much else _explain(self._matcher)
        return cause and f"the output's format could not be followed: {cause}"

    def masks(self, draft: Draft | None) -> NDArray[np.uint8]:
        """One bit for each token that may follow: the committed tokens, and then each node.

        The rows of a forbidden node and of its descendants are never used, and allow anything.
        """
        token_ids, parents = (draft.token_ids, draft.parent_nodes) if draft else ([], ())
        masks = allow_all(len(token_ids) + 1, self._spec.vocab_size)
        children = defaultdict(list)
        for node, parent in enumerate(parents):
            children[parent].append(node)

        def visit(node: int) -> None:
            bits = self._compute_mask()
            masks[node + 1] = np.frombuffer(bits, np.uint8)
            for child in children[node]:
                token = token_ids[child]
                if token not in self._spec.eos_ids and bits[token // 8] >> token % 8 & 1:
                    self._matcher.consume_token(token)
                    visit(child)
                    self._matcher.rollback(1)

        visit(-1)
        return masks

    def mask_after(self, token_ids: list[int]) -> NDArray[np.uint8]:
        """For the token after a chain of guesses. After a forbidden one, it allows anything."""
        matcher = self._matcher
        mask: NDArray[np.uint8] = allow_all(1, self._spec.vocab_size)[0]
        if not (self._has_ended or self._ends(token_ids) or matcher.is_error()):
            num_consumed = matcher.try_consume_tokens(token_ids)
            if num_consumed == len(token_ids):
                mask = np.frombuffer(self._compute_mask(), np.uint8)
            matcher.rollback(num_consumed)
        return mask

    def commit(self, token_ids: list[int]) -> None:
        self._has_ended = self._ends(token_ids)
        if not self._has_ended:
            self._matcher.consume_tokens(token_ids)

    def _ends(self, token_ids: list[int]) -> bool:
        return not set(token_ids).isdisjoint(self._spec.eos_ids)

    def _forces_too_much(self) -> bool:
        grammar = self._grammar
        if grammar.forces and not grammar.forces_too_much:
            grammar.forces_too_much = len(self._matcher.compute_ff_bytes()) > MAX_FORCED_BYTES
        return grammar.forces_too_much

    def _compute_mask(self) -> bytes:
        size = -(-self._spec.vocab_size // 8)
        if self._forces_too_much():
            return b"\xff" * size  # the answer fails with this step
        return self._matcher.compute_bitmask()[:size].ljust(size, b"\0")


def allow_all(num_masks: int, vocab_size: int) -> NDArray[np.uint8]:
    return np.full((num_masks, -(-vocab_size // 8)), 0xFF, np.uint8)
