"""One rank of the target: it runs a plan, and verifies the drafts in it."""

from array import array

import numpy as np
import torch
from torch import Tensor

from specray.engine.messages import Chunk, Logprob, Plan, Verdict
from specray.worker.batch import Segment
from specray.worker.rows import Rows
from specray.worker.runner import Runner
from specray.worker.sampler import Sampler
from specray.worker.sequence import Sequence
from specray.worker.warm_up import warm_up


class Target:
    def __init__(self, runner: Runner) -> None:
        self.sequences: dict[int, Sequence] = {}  # by lease
        self._runner = runner
        self._sampler = Sampler(runner.model, runner.staging)
        warm_up(runner, self._sampler, drafts=False)

    @torch.inference_mode()
    def execute(self, plan: Plan) -> list[Verdict]:
        for lease in plan.released:
            del self.sequences[lease]
        for admission in plan.admitted:
            self.sequences[admission.lease] = Sequence(admission)
        if not plan.chunks:
            return []
        self._runner.staging.reset()
        logits = self._runner.forward([self._segment(chunk) for chunk in plan.chunks])
        if chunks := [chunk for chunk in plan.chunks if chunk.samples]:
            return self._verify(logits, chunks)
        self._runner.synchronize()
        return []

    def _segment(self, chunk: Chunk) -> Segment:
        sequence = self.sequences[chunk.lease]
        sequence.blocks[chunk.first_block :] = array("i", chunk.new_blocks)
        draft = chunk.draft.token_ids if chunk.draft else []
        segment = sequence.segment(chunk.start, chunk.num_tokens, chunk.samples + len(draft))
        segment.token_ids.extend(draft)
        return segment

    def _verify(self, logits: Tensor, chunks: list[Chunk]) -> list[Verdict]:
        """Sample every position, and keep tokens up to the first that differs from the draft."""
        drafts = [chunk.draft.token_ids if chunk.draft else [] for chunk in chunks]
        sequences = [self.sequences[chunk.lease] for chunk in chunks]
        rows = Rows(sequences, [len(draft) + 1 for draft in drafts], drafts)
        starts = rows.starts.tolist()
        drafted = {
            start + offset: (chunk.draft.token_ids[offset], distribution)
            for chunk, start in zip(chunks, starts, strict=False)
            if chunk.draft
            for offset, distribution in enumerate(chunk.draft.distributions)
        }
        reporter = _LogprobReporter(logits, rows, self._sampler, self._runner)
        tokens = self._sampler.sample(logits, rows, drafted)
        logprobs = reporter.report(tokens)
        token_ids = tokens.tolist()

        verdicts = []
        for sequence, draft, start in zip(sequences, drafts, starts, strict=False):
            last = start
            while last - start < len(draft) and token_ids[last] == draft[last - start]:
                last += 1
            kept = token_ids[start : last + 1]
            sequence.token_ids += kept
            reports = [logprobs[row] for row in range(start, last + 1)] if start in logprobs else []
            verdicts.append(Verdict(sequence.lease, kept, reports))
        return verdicts


class _LogprobReporter:
    """Takes the log-probabilities before the sampler overwrites the logits."""

    def __init__(self, logits: Tensor, rows: Rows, sampler: Sampler, runner: Runner) -> None:
        self._num_top = {
            row: rows.sequences[index].sampling.logprobs or 0
            for index in rows.where(lambda sampling: sampling.logprobs is not None)
            for row in rows.of(index)
        }
        if self._num_top:
            self._rows = runner.staging.upload(np.fromiter(self._num_top, np.int64))
            self._logprobs = sampler.gather(logits[self._rows]).log_softmax(dim=1)

    def report(self, tokens: Tensor) -> dict[int, Logprob]:
        if not self._num_top:
            return {}
        own = self._logprobs.gather(1, tokens[self._rows, None].long())[:, 0]
        top, ids = self._logprobs.topk(min(max(self._num_top.values()), self._logprobs.shape[1]))
        columns = zip(self._num_top.items(), own.tolist(), ids.tolist(), top.tolist(), strict=True)
        return {
            row: Logprob(logprob, list(zip(top_ids, top_logprobs, strict=True))[:num_top])
            for (row, num_top), logprob, top_ids, top_logprobs in columns
        }
