"""Plans that run each kernel once before serving, since Triton compiles on first use, for seconds.

The profile of the memory has already run the model's own pass at all sizes. These plans add what
surrounds it: each way to sample, a head's passes, and the commit of recurrent states.

The target's plans assign no blocks, so they write into block 0, and must come before any request.
"""

from collections.abc import Iterator

from specray.protocol.drafts import Distribution, Draft, DraftOrder
from specray.protocol.jobs import Sampling
from specray.protocol.plans import Admission, Chunk, DraftPlan, Plan
from specray.worker.runner import Runner
from specray.worker.sampler import DRAFT_TOP_K

# Ranks sample their own columns under top-k, and the gathered rows under top-p.
_SAMPLINGS = Sampling(), Sampling(1.0, top_k=5), Sampling(1.0, top_p=0.5, frequency_penalty=1.0)
_SHORT_PROMPT, _ANSWER_LEN = 2, 6
_LONG_PROMPT = 512  # a recurrent state takes so many tokens by other kernels than a draft's


def target_warm_up(runner: Runner) -> Iterator[Plan]:
    if not _needs_warm_up(runner):
        return
    ids = list(range(min(DRAFT_TOP_K, runner.model.spec.vocab_size)))
    uniform = [Distribution(ids, [1 / len(ids)] * len(ids))]
    for admission in _admissions(runner):
        length = admission.num_prompt_tokens
        sampled = runner.settings.rejection and admission.sampling.temperature
        draft = Draft(0, length, [0], distributions=uniform if sampled else ())
        yield Plan(admitted=[admission], chunks=[Chunk(0, length - 1, False)])
        yield Plan(chunks=[Chunk(0, 1, True, 1, draft)], orders=[DraftOrder(0, 2)])
        yield Plan(released=[0])
    if runner.head:
        yield from _batches_for_head(runner)


def drafter_warm_up(runner: Runner) -> Iterator[DraftPlan]:
    if not _needs_warm_up(runner):
        return
    for admission in _admissions(runner):
        yield DraftPlan(admitted=[admission], orders=[DraftOrder(0, 2)])
        yield DraftPlan(released=[0])


def _needs_warm_up(runner: Runner) -> bool:
    return runner.model.ops.device.type != "cpu" and _longest_prompt(runner) >= _SHORT_PROMPT


def _longest_prompt(runner: Runner) -> int:
    """That fits in one step, and leaves room for an answer."""
    settings = runner.settings
    return min(settings.max_model_len - _ANSWER_LEN, settings.max_num_batched_tokens)


def _admissions(runner: Runner) -> Iterator[Admission]:
    for sampling in _SAMPLINGS:
        yield _admit(0, _SHORT_PROMPT, sampling)
    if runner.is_recurrent:
        yield _admit(0, min(_LONG_PROMPT, _longest_prompt(runner)), Sampling())


def _batches_for_head(runner: Runner) -> Iterator[Plan]:
    """Tiles change at powers of two of their rows, so these sizes miss none."""
    count = min(runner.settings.max_num_seqs, runner.settings.max_num_batched_tokens)
    while count > 1:
        seq_ids = range(count)
        yield Plan(
            admitted=[_admit(seq_id, 1, Sampling()) for seq_id in seq_ids],
            chunks=[Chunk(seq_id, 1, True) for seq_id in seq_ids],
            orders=[DraftOrder(seq_id, 2) for seq_id in seq_ids],
        )
        yield Plan(released=seq_ids)
        count = count * 2 // 3


def _admit(seq_id: int, length: int, sampling: Sampling) -> Admission:
    return Admission(seq_id, [0] * length, length, sampling, length + _ANSWER_LEN)
