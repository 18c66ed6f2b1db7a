"""Plans that run each kernel once before serving, since Triton compiles on first use, for seconds.

The target's plans assign no blocks, so they write into block 0, and must come before any request.
"""

from collections.abc import Iterator

from specray.protocol.drafts import Distribution, Draft, DraftOrder
from specray.protocol.jobs import Sampling
from specray.protocol.plans import Admission, Chunk, DraftPlan, Plan
from specray.worker.runner import Runner
from specray.worker.sampler import DRAFT_TOP_K

_SAMPLINGS = (
    Sampling(),
    Sampling(1.0, top_k=16),
    Sampling(1.0, top_k=5),
    Sampling(1.0, top_p=0.5, frequency_penalty=1.0),
)
_MIN_LEN = 8  # of the context and the step, for these plans to fit


def target_warm_up(runner: Runner) -> Iterator[Plan]:
    ids = list(range(min(DRAFT_TOP_K, runner.model.spec.vocab_size)))
    uniform = [Distribution(ids, [1 / len(ids)] * len(ids))]
    for admission in _admissions(runner):
        sampled = runner.settings.rejection and admission.sampling.temperature
        draft = Draft(0, 2, [0], distributions=uniform if sampled else ())
        yield Plan(admitted=[admission], chunks=[Chunk(0, 1, False)])
        yield Plan(chunks=[Chunk(0, 1, True, 1, draft)], orders=[DraftOrder(0, 2)])
        yield Plan(released=[0])


def drafter_warm_up(runner: Runner) -> Iterator[DraftPlan]:
    for admission in _admissions(runner):
        yield DraftPlan(admitted=[admission], orders=[DraftOrder(0, 2)])
        yield DraftPlan(released=[0])


def _admissions(runner: Runner) -> list[Admission]:
    settings = runner.settings
    fits = min(settings.max_model_len, settings.max_num_batched_tokens) >= _MIN_LEN
    if runner.model.ops.device.type != "cuda" or not fits:
        return []
    return [Admission(0, [0, 0], 2, sampling, _MIN_LEN) for sampling in _SAMPLINGS]
