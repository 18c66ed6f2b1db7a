"""Two made-up requests in the first blocks of a runner's caches, for the check of its graphs."""

import random
from collections import defaultdict
from enum import Enum, auto

import torch
from torch import Tensor

from specray.protocol.caches import RECURRENT
from specray.protocol.drafts import Draft
from specray.protocol.jobs import Sampling
from specray.protocol.plans import Admission, BlockUpdate
from specray.worker.batch import Segments
from specray.worker.runner import Runner

_SAMPLINGS = Sampling(), Sampling(1.5, top_k=20, top_p=0.8, seed=1)
_PROMPT_LENS = 7, 5
# The first request's draft. If it samples token 0, it accepts nodes 1 and 3, which have to move.
_NODES, _PARENTS = [1, 0, 2, 0, 3], [-1, -1, 0, 1, 1]
_MAX_LEN = max(_PROMPT_LENS) + len(_NODES) + 1
_STATE_STRIDE = 61  # a recurrent state is large, and a sample of it is compared


class Role(Enum):
    """What a pass is for."""

    VERIFY = auto()  # each token has logits
    DRAFT = auto()  # each request's last token has
    HEAD = auto()  # each request has one token


class Scene:
    """Each request has computed all its tokens but the last. All ranks make the same ones."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self._chance = random.Random(0)
        count, blocks_each = _count_requests(runner), _count_blocks(runner)
        self.caches: list[Tensor] = []  # the parts of them that the requests use
        for cache, spec in zip(runner.caches.buffers, runner.cache_specs, strict=True):
            size = count * blocks_each[spec.group]
            self.caches.append(cache[:, :size] if torch.is_tensor(cache) else cache.states[:size])
        table = runner.table.tensors
        per_row = table.token_ids[:, :_MAX_LEN], table.num_tokens, table.num_computed
        self.table = [*per_row, table.draft_ids]  # all that a step may write there
        self.clear()
        self._rows = [self._admit(seq_id, blocks_each) for seq_id in range(count)]
        self._compute_prompts()

    @staticmethod
    def fits(runner: Runner) -> bool:
        return runner.settings.max_model_len >= _MAX_LEN and _count_requests(runner) > 0

    def vary(self, role: Role, most_tokens: int, backwards: bool = False) -> Segments:
        """Gives the requests other last tokens, so that no earlier result is right any more."""
        for row, length in zip(self._rows, _PROMPT_LENS, strict=False):
            self.runner.table.tensors.token_ids[row, length - 1].fill_(self._draw_tokens(1)[0])
        rows = (self._rows[::-1] if backwards else self._rows)[:most_tokens]
        num_nodes = 0 if role is Role.HEAD else min(len(_NODES), most_tokens - len(rows))
        counts = [1 + num_nodes * (row == self._rows[0]) for row in rows]
        num_logits = counts if role is Role.VERIFY else [1] * len(rows)
        return Segments(rows, [0] * len(rows), counts, num_logits)

    def favor_tree(self, logits: Tensor) -> None:
        """Makes token 0 the best in the first request's rows, which are all but the last."""
        if logits.shape[1] == self.runner.model.spec.vocab_size or not self.runner.model.group.rank:
            logits[:-1, 0].fill_(1e4)

    def summarize_caches(self) -> list[Tensor]:
        """A row for each part of a cache, with a number for each entry of each of its heads."""
        by_width: dict[int, list[Tensor]] = defaultdict(list)
        for cache in self.caches:
            is_paged = cache.dim() > 2
            rows = cache.float().sum(-1).flatten(1) if is_paged else cache[:, ::_STATE_STRIDE]
            by_width[rows.shape[1]].append(rows)
        return [torch.cat(each) for each in by_width.values()]

    def clear(self) -> None:
        self.runner.table.clear()
        for cache in self.caches:
            cache.zero_()

    def _admit(self, seq_id: int, blocks_each: dict[int, int]) -> int:
        table, length = self.runner.table, _PROMPT_LENS[seq_id]
        prompt = self._draw_tokens(length)
        sequence = table.add(Admission(seq_id, prompt, length, _SAMPLINGS[seq_id], _MAX_LEN))
        for group, each in blocks_each.items():
            block_ids = list(range(seq_id * each, (seq_id + 1) * each))
            table.write_blocks(BlockUpdate(seq_id, group, 0, block_ids))
        parents = () if self.runner.is_recurrent else _PARENTS
        table.write_draft(sequence.row, Draft(seq_id, length, _NODES, parents=parents))
        return sequence.row

    def _compute_prompts(self) -> None:
        runner, sequences = self.runner, self.runner.table.sequences.values()
        segments = Segments.of(*[(each.row, 0, each.num_uncomputed - 1, 1) for each in sequences])
        inputs = runner.new_inputs(segments.shape)
        inputs.load(segments)
        runner.table.flush()
        runner.model_pass(inputs)
        if runner.is_recurrent:
            runner.commit_states(inputs, inputs.batch.query_starts.diff())
        for sequence in sequences:
            sequence.num_computed = len(sequence.token_ids) - 1
        runner.table.write_lengths(sequences)
        runner.table.flush()

    def _draw_tokens(self, count: int) -> list[int]:
        return self._chance.choices(range(self.runner.model.spec.vocab_size), k=count)


def _count_blocks(runner: Runner) -> dict[int, int]:
    """Of one request, by group."""
    settings = runner.settings
    num_slots = _MAX_LEN + (settings.head.num_draft_slots if settings.head else 0)
    num_blocks = -(-num_slots // settings.block_size)
    return {group: 1 if group == RECURRENT else num_blocks for group in runner.caches.groups}


def _count_requests(runner: Runner) -> int:
    rooms = (runner.num_blocks[group] // each for group, each in _count_blocks(runner).items())
    return min(len(_SAMPLINGS), runner.settings.max_num_seqs, *rooms)
