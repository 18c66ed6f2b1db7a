"""An answer as consecutive blocks, for the dialects whose events open, extend and close each."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Literal, NamedTuple

from specray.api.completion import Completion, Delta


class Block:
    """One run of reasoning, one run of text, or one call."""

    def __init__(self, index: int, first: Delta) -> None:
        self.index = index
        self.kind, self.call_id, self.name = first.kind, first.call_id, first.name
        # Once closed, it is incomplete if a length limit cut it off, or if it is a broken call.
        self.is_complete = False
        self._texts: list[str] = []

    @property
    def text(self) -> str:
        """So far; of a call, its arguments. Each read joins all of it, so avoid one per delta."""
        return "".join(self._texts)

    def add(self, text: str) -> None:
        self._texts.append(text)


class BlockEvent(NamedTuple):
    kind: Literal["open", "delta", "close"]
    block: Block
    text: str = ""  # what a delta adds


class BlockSplitter:
    """Follows one answer, piece by piece or whole. At most one block is open at a time."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self._open: Block | None = None

    def feed(self, piece: Completion) -> Iterator[BlockEvent]:
        """The blocks change as the events are taken, so each event shows its block at that time."""
        completed = {call.id for call in piece.tool_calls}
        for delta, following in zip_longest(piece.deltas, piece.deltas[1:]):
            block = self._open
            if block is None or (block.kind, block.call_id) != (delta.kind, delta.call_id):
                yield from self._close()
                block = self._open = Block(len(self.blocks), delta)
                self.blocks.append(block)
                yield BlockEvent("open", block)
            block.add(delta.text)
            yield BlockEvent("delta", block, delta.text)
            # A client may start a tool at once, so a whole call does not wait for the next block.
            goes_on = following is not None and following.call_id == block.call_id
            if block.call_id in completed and not goes_on:
                yield from self._close(ends_call=True)
        if piece.finish_reason:
            yield from self._close(is_cut=piece.finish_reason == "length")

    def split(self, completion: Completion) -> list[Block]:
        """The blocks of a whole answer."""
        return [each.block for each in self.feed(completion) if each.kind == "close"]

    def _close(self, is_cut: bool = False, ends_call: bool = False) -> Iterator[BlockEvent]:
        if block := self._open:
            self._open = None
            block.is_complete = ends_call if block.kind == "call" else not is_cut
            yield BlockEvent("close", block)
