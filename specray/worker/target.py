"""One rank of the target: it runs a plan, and verifies the drafts in it."""

from array import array
from collections import defaultdict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from specray.engine.messages import Chunk, Distribution, HeadOrder, Logprob, Plan, Verdict
from specray.models.parallel import Group
from specray.worker.batch import Segment
from specray.worker.draft_loop import Work, run_passes
from specray.worker.grammar import Constraint, Grammars
from specray.worker.logprobs import report_logprobs
from specray.worker.rows import Rows
from specray.worker.runner import Runner
from specray.worker.sampler import Sampler
from specray.worker.sequence import Sequence
from specray.worker.warm_up import warm_up


class Target:
    def __init__(self, runner: Runner) -> None:
        self.sequences: dict[int, Sequence] = {}  # by lease, like the other dicts
        self.grammars = Grammars(runner.model.spec)
        self._constraints: dict[int, Constraint] = {}
        self._prompt_logprobs: dict[int, list[Logprob]] = defaultdict(list)
        self.runner = runner
        self._sampler = Sampler(runner.model, runner.staging)
        self._head_sampler = Sampler(runner.model, runner.staging, Group())  # it gets whole rows
        warm_up(runner, self._sampler, drafts=False)
        if runner.settings.head:
            warm_up(runner, self._head_sampler, drafts=True)

    @torch.inference_mode()
    def execute(self, plan: Plan) -> list[Verdict]:
        for lease in plan.released:
            del self.sequences[lease]
            self._constraints.pop(lease, None)
            self._prompt_logprobs.pop(lease, None)
        for admission in plan.admitted:
            self.sequences[admission.lease] = Sequence(admission)
            if (grammar := admission.sampling.grammar) and self.runner.model.group.rank == 0:
                output_ids = admission.token_ids[admission.num_prompt_tokens :]
                self._constraints[admission.lease] = self.grammars.start(grammar, output_ids)
        if not plan.chunks and not plan.head_orders:
            return []
        self.runner.staging.reset()
        if plan.head_orders:
            work = list(map(self._head_work, plan.head_orders))
            drafts = run_passes(self.runner, self._head_sampler, work)
            return [Verdict(draft.lease, [], [], draft=draft) for draft in drafts]
        segments = [self._segment(chunk) for chunk in plan.chunks]
        logits = self.runner.forward(segments)
        if any(map(self._num_scored, plan.chunks)):
            logits = self._score_prompts(logits, plan.chunks, segments)
        if chunks := [chunk for chunk in plan.chunks if chunk.samples]:
            return self._verify(logits, chunks)
        self.runner.synchronize()
        return []

    def _head_work(self, order: HeadOrder) -> Work:
        sequence = self.sequences[order.lease]
        sequence.blocks[order.first_block :] = array("i", order.new_blocks)
        last = len(sequence.token_ids) - 1
        return Work(sequence, last, 1, order.num_tokens, order.floors, order.chances)

    def _segment(self, chunk: Chunk) -> Segment:
        sequence = self.sequences[chunk.lease]
        sequence.blocks[chunk.first_block :] = array("i", chunk.new_blocks)
        draft = chunk.draft.token_ids if chunk.draft else []
        num_logits = self._num_scored(chunk) + chunk.samples + len(draft)
        segment = sequence.segment(chunk.start, chunk.num_tokens, num_logits)
        segment.token_ids.extend(draft)
        return segment

    def _num_scored(self, chunk: Chunk) -> int:
        """The chunk's tokens whose logits give the log-probability of the prompt's next token."""
        sequence = self.sequences[chunk.lease]
        wanted = sequence.sampling.prompt_logprobs
        is_new = len(sequence.token_ids) == sequence.num_prompt_tokens
        return chunk.num_tokens - chunk.samples if wanted and is_new else 0

    def _score_prompts(
        self, logits: Tensor, chunks: list[Chunk], segments: list[Segment]
    ) -> Tensor:
        """Returns the rows that are left, which are to be sampled."""
        rest = []
        for chunk, own in zip(chunks, logits.split([s.num_logits for s in segments]), strict=True):
            sequence, count = self.sequences[chunk.lease], self._num_scored(chunk)
            rest.append(own[count:])
            if count:
                following = np.array(sequence.token_ids[chunk.start + 1 :][:count])
                self._prompt_logprobs[chunk.lease] += report_logprobs(
                    self._sampler.gather(own[:count]).log_softmax(dim=1),
                    self.runner.staging.upload(following),
                    [sequence.sampling.logprobs or 0] * count,
                )
        return torch.cat(rest)

    def _verify(self, logits: Tensor, chunks: list[Chunk]) -> list[Verdict]:
        """Sample every position, and keep tokens up to the first that differs from the draft."""
        drafts = [chunk.draft.token_ids if chunk.draft else [] for chunk in chunks]
        sequences = [self.sequences[chunk.lease] for chunk in chunks]
        rows = Rows(sequences, [len(draft) + 1 for draft in drafts], drafts)
        token_ids, logprobs = self._sample(logits, rows, chunks)

        verdicts = []
        for sequence, draft, start in zip(sequences, drafts, rows.starts.tolist(), strict=False):
            last = start
            while last - start < len(draft) and token_ids[last] == draft[last - start]:
                last += 1
            kept, constraint = token_ids[start : last + 1], self._constraints.get(sequence.lease)
            sequence.token_ids += kept
            verdicts.append(
                Verdict(
                    sequence.lease,
                    kept,
                    [logprobs[row] for row in range(start, last + 1)] if start in logprobs else [],
                    self._prompt_logprobs.pop(sequence.lease, ()),
                    constraint.commit(kept) if constraint else (),
                    constraint.error if constraint else "",
                )
            )
        return verdicts

    def _sample(
        self, logits: Tensor, rows: Rows, chunks: list[Chunk]
    ) -> tuple[list[int], dict[int, Logprob]]:
        """Each row's token, and by row, the log-probabilities that are wanted."""
        drafted: dict[int, tuple[int, Distribution]] = {}
        masks: dict[int, NDArray[np.uint8]] = {}
        for index, chunk in enumerate(chunks):
            draft = chunk.draft.token_ids if chunk.draft else []
            if chunk.draft and chunk.draft.distributions:
                pairs = zip(draft, chunk.draft.distributions, strict=True)
                drafted.update(zip(rows.of(index), pairs, strict=False))
            if constraint := self._constraints.get(chunk.lease):
                masks.update(zip(rows.of(index), constraint.masks(draft), strict=True))
        num_top = {
            row: rows.sequences[index].sampling.logprobs or 0
            for index in rows.where(lambda sampling: sampling.logprobs is not None)
            for row in rows.of(index)
        }
        if not num_top:
            return self._sampler.sample(logits, rows, drafted, masks).tolist(), {}
        wanted = self.runner.staging.upload(np.fromiter(num_top, np.int64))
        # Sampling overwrites the logits.
        logprobs = self._sampler.gather(logits[wanted]).log_softmax(dim=1)
        tokens = self._sampler.sample(logits, rows, drafted, masks)
        reports = report_logprobs(logprobs, tokens[wanted], list(num_top.values()))
        return tokens.tolist(), dict(zip(num_top, reports, strict=True))
