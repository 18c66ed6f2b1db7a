"""Runs each kernel once before serving, since Triton compiles on first use, for seconds."""

from specray.engine.messages import Admission, Distribution, Sampling
from specray.worker.rows import Rows
from specray.worker.runner import Runner
from specray.worker.sampler import DRAFT_TOP_K, Sampler
from specray.worker.sequence import Sequence

_SETTINGS = [Sampling(), Sampling(1.0, top_k=16), Sampling(1.0, top_k=5), Sampling(1.0, top_p=0.5)]


def warm_up(runner: Runner, sampler: Sampler, drafts: bool) -> None:
    """It writes into block 0, so must come before any request."""
    if runner.model.ops.device.type != "cuda":
        return
    ids = list(range(min(DRAFT_TOP_K, runner.model.spec.vocab_size)))
    drafted = {0: (0, Distribution(ids, [1 / len(ids)] * len(ids)))}
    for sampling in _SETTINGS:
        sequence = Sequence(Admission(0, [0, 0], 2, sampling))
        sequence.blocks.extend([0, 0])
        segments, rows = [sequence.segment(1, 1, 1)], Rows([sequence], [1], [[]])
        runner.forward([sequence.segment(0, 1, 1)])
        logits = runner.draft(0, segments) if drafts else runner.forward(segments)
        sampler.sample(logits.clone(), rows)
        if runner.settings.rejection and drafts:
            sampler.sample_from_top(logits, rows)
        elif runner.settings.rejection and sampling.temperature:
            sampler.sample(logits, rows, drafted)
    runner.synchronize()
