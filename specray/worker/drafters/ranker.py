"""Ranks the logits of a draft's passes inside graphs, and keeps the choices on the device."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from specray.protocol.drafts import MAX_NODES
from specray.worker.batch import Inputs
from specray.worker.drafters.choices import NUM_RANKED, Choices, read_choices
from specray.worker.graphs import Epilogue
from specray.worker.logit_rows import LogitRows
from specray.worker.runner import Runner
from specray.worker.sampler import Sampler, Truncation

_WIDTHS = [NUM_RANKED, NUM_RANKED, 1]  # ids, scores, and a head's own confidence


class Ranker:
    """Between two passes for the same requests, the host neither sends nor reads anything."""

    def __init__(self, runner: Runner, sampler: Sampler) -> None:
        self._runner = runner
        self._sampler = sampler
        device, num_rows = runner.staging.device, runner.settings.max_num_seqs
        self._rows = torch.arange(num_rows, dtype=torch.int32, device=device)
        # By depth and logit row. Floats are kept as their bits, so that one copy brings all.
        self._found = self._rows.new_zeros(MAX_NODES, num_rows, sum(_WIDTHS))
        self._depth = torch.zeros(1, dtype=torch.int64, device=device)  # of the next pass
        self._has_confidences = False
        self._ranks = {
            truncation: Epilogue(
                "drafting", partial(self._rank, truncation), (self._found, self._depth)
            )
            for truncation in sampler.truncations
        }

    @property
    def epilogues(self) -> list[Epilogue]:
        return [] if self._runner.settings.rejection else list(self._ranks.values())

    def start(self) -> None:
        self._depth.zero_()

    def rank(self, inputs: Inputs, logits: Tensor, rows: LogitRows) -> None:
        """After a pass with one logit row at most for each request. Its best token becomes the next
        node of that request's draft."""
        self._sampler.adjust(logits, rows)
        epilogue = self._ranks[self._sampler.choose_truncation(rows)]
        self._runner.run_epilogue(epilogue, inputs, logits)
        inputs.note_advance()

    def download(self, num_passes: int, num_rows: int) -> Callable[[], list[list[Choices]]]:
        """The function waits for the device. It gives the choices by pass and logit row."""
        wait = self._runner.staging.download(self._found[:num_passes])

        def read() -> list[list[Choices]]:
            ids, scores, confidences = wait()[:, :num_rows].flatten(0, 1).split(_WIDTHS, 1)
            of_best = confidences.view(torch.float32)[:, 0] if self._has_confidences else None
            choices = read_choices(scores.view(torch.float32), ids, of_best)
            return [choices[first : first + num_rows] for first in range(0, len(choices), num_rows)]

        return read

    def _rank(self, truncation: Truncation, inputs: Inputs, logits: Tensor) -> None:
        runner, batch, size = self._runner, inputs.batch, min(len(logits), len(self._rows))
        scores, ids = self._sampler.rank_batch(logits[:size], batch, truncation, NUM_RANKED)
        parts, head = [ids, scores.view(torch.int32)], runner.head
        chances = head and head.confidences(batch.token_ids, batch.logit_owners, batch.positions)
        if isinstance(chances, Tensor):
            parts.append(chances[:size, None].view(torch.int32))
            self._has_confidences = True
        found = torch.cat(parts, 1)
        self._found[:, :size, : found.shape[1]].index_copy_(0, self._depth, found[None])
        is_padding = self._rows[:size] >= batch.logit_starts[-1:]
        runner.table.set_nodes(batch.logit_owners[:size], self._depth, ids[:, 0], is_padding)
        self._depth.add_(1).clamp_(max=MAX_NODES - 1)
        inputs.advance()
