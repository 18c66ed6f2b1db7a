"""A model with its caches and its request table: segments in, logits out.

A rank of the target has one, and so has a draft model.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial

import torch
from torch import Tensor

from specray.models.base import Model, States
from specray.protocol.caches import RECURRENT, MemoryReport
from specray.protocol.checks import Check
from specray.protocol.plans import BlockCopy, BlockUpdate
from specray.worker import resources
from specray.worker.batch import Inputs, Segments
from specray.worker.caches import Caches
from specray.worker.capture import Launch
from specray.worker.checks.log import CheckLog, describe_failure
from specray.worker.drafters.head import Head
from specray.worker.graphs import Buckets, Epilogue, Forward, Graphs
from specray.worker.memory import profile_peak
from specray.worker.replays import Replays
from specray.worker.request_table import RequestTable
from specray.worker.settings import WorkerSettings
from specray.worker.staging import Staging

_NUM_CACHED_SHAPES = 256


class Runner:
    def __init__(self, model: Model, settings: WorkerSettings, head: Head | None = None) -> None:
        self.model = model
        self.head = head
        self.settings = settings
        self.checks = CheckLog(model.group, may_fall_back=not settings.batch_invariant)
        self.staging = staging = Staging(model.ops.device)
        self.cache_specs = specs = [*model.cache_specs, *(head.cache_specs if head else ())]
        dtype, kv_dtype = model.ops.activation_dtype, settings.kv_cache_dtype
        self.caches = Caches(specs, settings.limits, dtype, staging, kv_dtype)
        groups = self.caches.groups
        self.table = RequestTable(settings.limits, groups, model.spec.vocab_size, staging)
        self.is_recurrent = RECURRENT in groups
        self.num_blocks: Mapping[int, int] = {}  # by group
        self._num_own_caches = len(model.cache_specs)
        self.new_inputs = partial(Inputs, table=self.table.tensors, groups=groups, staging=staging)
        self._inputs_for = lru_cache(_NUM_CACHED_SHAPES)(self.new_inputs)
        self.model_pass: Forward = self._run_model
        self.head_passes: list[Forward] = []  # by stage
        self._num_drafted = 0  # the rows of the last `draft`, without padding
        if head:
            head.allocate(settings.max_num_seqs)
            self.head_passes = [partial(self._run_head, i) for i in range(head.num_stages)]
        self.graphs: Graphs | None = None
        self.replays = Replays(model.ops, ())
        self._is_eager = settings.enforce_eager or not model.spec.is_native
        self._epilogues: tuple[Sequence[Epilogue], Sequence[Epilogue]] = (), ()

    @property
    def can_capture(self) -> bool:
        return not self._is_eager and self.model.ops.capturable and self.model.group.capturable

    def measure(self) -> MemoryReport:
        """Call this once all workers that share the device have loaded."""
        device = self.model.ops.device
        peak_bytes = profile_peak(self) if device.type == "cuda" else 0
        free_bytes = resources.free_bytes(device, self.settings.memory_fraction)
        name = resources.device_name(device)
        return MemoryReport(name, free_bytes, peak_bytes, self.caches.count_block_bytes())

    def allocate(self, num_blocks: Mapping[int, int], use_graphs: bool | None = None) -> None:
        """All ranks must call this together: capturing a graph runs their collectives."""
        model, settings = self.model, self.settings
        self.num_blocks, self.graphs = num_blocks, None
        self.caches.allocate(num_blocks)
        if use_graphs is None:
            use_graphs = self.can_capture
        passes = [] if self._is_eager else [self.model_pass, *self.head_passes]
        self.replays = Replays(model.ops, passes)
        if not use_graphs:
            return
        num_seqs, vocab_size = settings.max_num_seqs, model.spec.vocab_size
        sizes = settings.max_num_batched_tokens, num_seqs, len(model.group.share(vocab_size))
        of_model, of_head = Buckets([self.model_pass], self.new_inputs, *sizes), None
        if self.head:
            of_head = Buckets(self.head_passes, self.new_inputs, num_seqs, num_seqs, vocab_size)
        self.graphs = Graphs(of_model, of_head)
        self.set_epilogues(*self._epilogues)

    def set_epilogues(self, verifying: Sequence[Epilogue], drafting: Sequence[Epilogue]) -> None:
        """What may follow `forward`, and `draft`. All ranks must call this together."""
        self._epilogues = verifying, drafting
        if not (graphs := self.graphs):
            return
        graphs.of_model.epilogues = verifying if graphs.of_head else [*verifying, *drafting]
        if graphs.of_head:
            graphs.of_head.epilogues = drafting
        is_warm, failures = False, []
        try:
            graphs.warm_up()
            is_warm = True
            graphs.capture()
        except Exception as cause:
            # During the warm-up, other ranks may wait in a collective that this one never reached.
            if not self.settings.checks_at_start or (self.model.group.size > 1 and not is_warm):
                raise
            failures.append(Check("graph", "capture", describe_failure(cause)))
        if self.settings.checks_at_start:
            self.record_graph_checks(failures)

    def record_graph_checks(self, checks: Sequence[Check]) -> None:
        """If one fails on any rank, all of them give up their graphs and replays for good."""
        if self.checks.record(checks, "eager steps"):
            self.graphs, self.replays, self._is_eager = None, Replays(self.model.ops, ()), True

    @contextmanager
    def step(self) -> Iterator[None]:
        """Surrounds a step. Beside the C kernels, torch gets one thread: after an op, its other
        threads would spin on the cores that those kernels need, and halve their speed."""
        num_threads = torch.get_num_threads()
        if self.model.ops.name != "reference":
            torch.set_num_threads(1)
        try:
            with torch.inference_mode():
                yield
        finally:
            torch.set_num_threads(num_threads)

    def apply_blocks(self, updates: Sequence[BlockUpdate], copies: Sequence[BlockCopy]) -> None:
        """Carry out what a `CacheManager` has decided."""
        for update in updates:
            self.table.write_blocks(update)
        if copies:
            self.caches.copy_blocks(copies)

    def forward(self, segments: Segments) -> tuple[Inputs, Tensor]:
        """The batch, and this rank's columns of its logits. Both last until the next pass."""
        return self._run(self.model_pass, segments)

    def draft(self, depth: int, segments: Segments) -> tuple[Inputs, Tensor]:
        """All logits for that depth of a draft: from the head, or else from a model on one rank.

        A head must be asked for the logits of every entry.
        """
        stages = self.head_passes or [self.model_pass]
        inputs, logits = self._run(stages[min(depth, len(stages) - 1)], segments)
        self._num_drafted = len(logits)
        return inputs, logits

    def draft_confidences(self, depth: int, inputs: Inputs) -> Tensor | None:
        """[R] after `draft`: the chance that each row's best token is right, if the head says."""
        if not self.head:
            return None
        batch = inputs.batch
        chances = self.head.confidences(batch.token_ids, batch.logit_owners, batch.positions)
        return None if chances is None else chances[: self._num_drafted]

    def find_graph(self, epilogue: Epilogue, inputs: Inputs) -> Launch | None:
        return self.graphs.replays.get((epilogue, inputs)) if self.graphs else None

    def run_epilogue(self, epilogue: Epilogue, inputs: Inputs, logits: Tensor) -> None:
        """On what the last pass returned, by a graph if there is one."""
        if replay := self.find_graph(epilogue, inputs):
            replay()
        else:
            epilogue.run(inputs, logits)

    def commit_states(self, inputs: Inputs, num_kept: Tensor) -> None:
        """After a pass: advance the recurrent states by each request's first `num_kept` tokens."""
        self.model.commit(self.caches.buffers[: self._num_own_caches], inputs.raggeds, num_kept)

    def hidden_states(self, segments: Segments, taps: tuple[int, ...]) -> tuple[Inputs, States]:
        """The model's pass up to its LM head, without a graph. `normed` has the logit rows."""
        self.table.flush()
        inputs = self._inputs_for(segments.shape)
        inputs.load(segments)
        batch, caches = inputs.batch, self.caches.buffers[: self._num_own_caches]
        self.model.ops.gather(self.table.tensors, batch)
        rows = batch.logit_tokens
        return inputs, self.model.forward(batch.token_ids, caches, inputs.raggeds, taps, rows)

    def synchronize(self) -> None:
        if self.model.ops.device.type == "cuda":
            torch.cuda.synchronize()

    def _run(self, forward: Forward, segments: Segments) -> tuple[Inputs, Tensor]:
        self.table.flush()
        shape = segments.shape
        if self.graphs and (replayed := self.graphs.forward(forward, segments, shape)):
            return replayed
        inputs = self._inputs_for(shape)
        inputs.load(segments)
        return inputs, self.replays.run(forward, inputs)

    def _run_model(self, inputs: Inputs) -> Tensor:
        model, head, batch, caches = self.model, self.head, inputs.batch, self.caches.buffers
        model.ops.gather(self.table.tensors, batch)
        if not head:
            states = model.forward(batch.token_ids, caches, inputs.raggeds, (), batch.logit_tokens)
            return model.logits(states.normed)
        own, heads = caches[: self._num_own_caches], caches[self._num_own_caches :]
        states = model.forward(batch.token_ids, own, inputs.raggeds, head.taps)
        head.observe(batch.token_ids, states, heads, inputs.raggeds)
        return model.logits(states.normed.index_select(0, batch.logit_tokens))

    def _run_head(self, stage: int, inputs: Inputs) -> Tensor:
        assert self.head
        self.model.ops.gather(self.table.tensors, inputs.batch)
        batch, buffers = inputs.batch, self.caches.buffers
        caches = [buffers[index] for index in self.head.borrowed] + buffers[self._num_own_caches :]
        return self.head.predict(stage, batch.token_ids, batch.logit_owners, caches, inputs.raggeds)
