"""Runs a plan's chunks through the target, and accepts what it agrees with in their drafts.

Every position is sampled, and a kernel follows the draft for as long as it has the sampled tokens.
That advances the request table, so a head can draft on before the host has read anything.
"""

from collections import abc
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from specray.protocol.drafts import Distribution, Draft
from specray.protocol.jobs import Logprob
from specray.protocol.plans import Admission, Chunk, Verdict
from specray.protocol.trees import merge
from specray.worker.acceptor import Acceptor
from specray.worker.batch import Inputs, Segments
from specray.worker.grammar import Constraint, Grammars
from specray.worker.logit_rows import LogitRows
from specray.worker.logprobs import report_logprobs
from specray.worker.runner import Runner
from specray.worker.sampler import Sampler
from specray.worker.sequence import Sequence

# A chunk as it is run: with its sequence, the draft that is verified, and the number of *scored*
# logit rows, which come first and only give the log-probability of the prompt's next token.
_Entry = tuple[Chunk, Sequence, Draft | None, int]


class Verifier:
    def __init__(self, runner: Runner) -> None:
        self.grammars = Grammars(runner.model.spec)
        self.constraints: dict[int, Constraint] = {}  # by seq_id, in rank 0 only
        self._runner = runner
        model, settings = runner.model, runner.settings
        self._sampler = Sampler(model, runner.table, model.group, settings.batch_invariant)
        self.acceptor = Acceptor(runner, self._sampler)
        self._prompt_logprobs: dict[int, list[Logprob]] = {}  # by seq_id, until the first verdict

    def add(self, admission: Admission) -> None:
        if admission.sampling.grammar and self._runner.model.group.rank == 0:
            self.constraints[admission.seq_id] = self.grammars.start(admission)
        has_output = len(admission.token_ids) > admission.num_prompt_tokens
        if admission.sampling.prompt_logprobs and not has_output:
            inherited = (
                []
                if admission.forked_from is None
                else self._prompt_logprobs[admission.forked_from]
            )
            self._prompt_logprobs[admission.seq_id] = list(inherited)

    def remove(self, seq_id: int) -> None:
        self.constraints.pop(seq_id, None)
        self._prompt_logprobs.pop(seq_id, None)

    def verify(self, chunks: abc.Sequence[Chunk]) -> Callable[[], list[Verdict]]:
        """Launches the work. The function that it returns waits for the device, and reads."""
        runner, sequences, entries, requests = self._runner, self._runner.table.sequences, [], []
        has_trees = False
        for chunk in chunks:
            seq_id, num_tokens, samples, max_draft_len, _ = chunk
            sequence = sequences[seq_id]
            if sequence.has_ended:
                continue
            draft, num_nodes = self._load_draft(sequence, chunk) if max_draft_len else None, 0
            if draft:
                num_nodes, has_trees = len(draft.token_ids), has_trees or bool(draft.parents)
            num_scored = num_tokens - samples if seq_id in self._prompt_logprobs else 0
            entries.append((chunk, sequence, draft, num_scored))
            requests.append(
                (sequence.row, 0, num_tokens + num_nodes, num_scored + samples + num_nodes)
            )
        if not entries:
            return lambda: []
        segments = Segments.of(*requests)
        inputs, logits = runner.forward(segments)
        rows = LogitRows([entry[1] for entry in entries], segments.num_logits, inputs.batch)
        accepted = None
        read_logprobs: Callable[[], dict[int, Logprob]] = _no_logprobs
        if runner.graphs and segments.num_logits == segments.num_tokens:
            accepted = self.acceptor.accept(inputs, logits, rows, has_trees)
        if accepted is None:
            sampled, read_logprobs = self._sample(logits, rows, entries)
            acceptance = runner.model.ops.accept(runner.table.tensors, inputs.batch, sampled)
            accepted = acceptance.token_ids
            if has_trees:
                self._move_paths(inputs, acceptance.sources, entries)
            if runner.is_recurrent:
                runner.commit_states(inputs, acceptance.num_kept)
        wait = runner.staging.download(accepted)  # the host reads it while a head drafts
        return lambda: self._read(wait(), read_logprobs(), rows, entries)

    def _load_draft(self, sequence: Sequence, chunk: Chunk) -> Draft | None:
        """The engine's draft if what it assumes was committed, and else the head's."""
        room = min(chunk.max_draft_len, sequence.max_len - len(sequence.token_ids) - 1)
        if room <= 0:
            return None
        held, sent = sequence.held_draft, chunk.draft
        draft = sent and sent.after(sequence.token_ids)
        # A draft that assumed tokens was sent before the engine had seen the head's.
        if draft and draft is not sent and held and sequence.held_chances:
            chances = sequence.held_chances.of_nodes(held)
            draft = merge([held._replace(confidences=chances), draft])
        elif not draft and held and not held.parents:
            return held.first(room)  # its nodes are in the table already
        if draft := draft or held:
            draft = draft.first(room)
            self._runner.table.write_draft(sequence.row, draft)
        return draft

    def _sample(
        self, logits: Tensor, rows: LogitRows, entries: list[_Entry]
    ) -> tuple[Tensor, Callable[[], dict[int, Logprob]]]:
        """Each row's token, and a function that reads the wanted log-probabilities, by row."""
        if not len(rows):
            return logits.new_empty(0, dtype=torch.int32), _no_logprobs
        drafted: dict[int, tuple[int, Distribution]] = {}
        masks: dict[int, NDArray[np.uint8]] = {}
        if self.constraints or self._runner.settings.rejection:
            for index, (chunk, _, draft, num_scored) in enumerate(entries):
                own = rows.of(index)[num_scored:]
                if draft and draft.distributions:
                    pairs = zip(draft.token_ids, draft.distributions, strict=True)
                    drafted.update(zip(own, pairs, strict=False))
                if own and (constraint := self.constraints.get(chunk.seq_id)):
                    masks.update(zip(own, constraint.masks(draft), strict=True))
        wanting = rows.where(lambda sampling: sampling.logprobs is not None)
        if not wanting:
            return self._sampler.sample(logits, rows, drafted, masks), _no_logprobs

        num_top: dict[int, int] = {}  # by row
        given = []  # for each of those rows, the prompt's next token, or -1 for the sampled one
        for index in wanting:
            _, sequence, _, num_scored = entries[index]
            num_top |= dict.fromkeys(rows.of(index), sequence.sampling.logprobs or 0)
            first = sequence.num_computed + 1
            given += sequence.token_ids[first : first + num_scored]
            given += [-1] * (len(num_top) - len(given))
        wanted, known = self._runner.staging.upload(np.array([list(num_top), given]))
        # This comes first, because sampling overwrites the logits.
        logprobs = self._sampler.gather(logits[wanted]).log_softmax(dim=1)
        sampled = self._sampler.sample(logits, rows, drafted, masks)
        tokens = known.where(known >= 0, sampled[wanted])
        read = report_logprobs(logprobs, tokens, list(num_top.values()))
        return sampled, lambda: dict(zip(num_top, read(), strict=True))

    def _move_paths(self, inputs: Inputs, sources: Tensor, entries: list[_Entry]) -> None:
        """A tree's accepted path must end up in the slots that follow the committed tokens."""
        nodes, end = list[int](), 0
        for chunk, _, draft, _ in entries:
            start = end + chunk.num_tokens
            end = start + (len(draft.token_ids) if draft else 0)
            nodes += range(start, end) if draft and draft.parents else ()
        tokens, slots = self._runner.staging.upload(np.array(nodes)), inputs.batch.slots
        self._runner.caches.move_slots(slots[:, sources[tokens]], slots[:, tokens])

    def _read(
        self, accepted: Tensor, logprobs: dict[int, Logprob], rows: LogitRows, entries: list[_Entry]
    ) -> list[Verdict]:
        by_row, verdicts = accepted.tolist(), []
        for (chunk, sequence, draft, num_scored), start, end in zip(
            entries, rows.starts, rows.starts[1:], strict=False
        ):
            if num_scored:
                scored = (logprobs[row] for row in range(start, start + num_scored))
                self._prompt_logprobs[chunk.seq_id] += scored
            if not chunk.samples:
                sequence.num_computed += chunk.num_tokens
                continue
            token_ids = [token_id for token_id in by_row[start:end] if token_id >= 0]
            sequence.commit(token_ids)
            verdict = _credit(draft, token_ids) if draft else Verdict(chunk.seq_id, token_ids)
            if start in logprobs:
                own = [logprobs[row] for row in range(start, end) if by_row[row] >= 0]
                of_prompt = self._prompt_logprobs.pop(chunk.seq_id, ())
                verdict = verdict._replace(logprobs=own, prompt_logprobs=of_prompt)
            if constraint := self.constraints.get(chunk.seq_id):
                constraint.commit(token_ids)
                verdict = verdict._replace(forced=constraint.forced, error=constraint.error)
            verdicts.append(verdict)
        return verdicts


def _no_logprobs() -> dict[int, Logprob]:
    return {}


def _credit(draft: Draft, token_ids: list[int]) -> Verdict:
    """The verdict on a draft, with who proposed what."""
    verdict = Verdict(draft.seq_id, token_ids, len(draft.token_ids), draft.proposer)
    if not draft.proposers:
        return verdict
    path = draft.follow(token_ids[:-1])
    nodes = path + [node for node in range(len(draft.token_ids)) if node not in path]
    return verdict._replace(proposers=[draft.proposers[node] for node in nodes])
