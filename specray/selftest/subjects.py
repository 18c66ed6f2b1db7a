"""The models that the self-test runs: the user's, or small random ones of every kind."""

from dataclasses import replace
from typing import Any, NamedTuple

from specray.models.parallel import Group
from specray.models.specs.heads import MtpSpec
from specray.models.specs.model import ModelSpec
from specray.resolved import ResolvedConfig
from specray.synthetic import models, shapes
from specray.worker.loading import load_runner
from specray.worker.runner import Runner
from specray.worker.settings import WorkerSettings


class Subject(NamedTuple):
    name: str
    settings: WorkerSettings
    has_random_weights: bool = True
    is_timed: bool = False
    may_be_sharded: bool = True

    def load(self, group: Group, num_threads: int) -> Runner:
        load = models.load_random_runner if self.has_random_weights else load_runner
        return load(self.settings, group, num_threads)


def served_subjects(config: ResolvedConfig) -> list[Subject]:
    """The target with its head, and the draft model, which always runs on one rank."""
    return [
        Subject(
            settings.model.name,
            replace(settings, checks_at_start=True),
            has_random_weights=False,
            is_timed=True,
            may_be_sharded=settings is config.target and settings.model.is_native,
        )
        for settings in (config.target, config.draft)
        if settings
    ]


def built_in_subjects(device: str, **changes: Any) -> list[Subject]:
    """Together they use every op. `changes` are fields of WorkerSettings, for all of them."""
    on_gpu = device == "cuda"
    base, kinds = (shapes.SMALL, shapes.SMALL_KINDS) if on_gpu else (models.TINY, shapes.TINY_KINDS)
    with_mtp = models.vary(base, experts=True, mtp=True)

    def subject(name: str, spec: ModelSpec, **own: Any) -> Subject:
        common = {"dtype": "bfloat16", "max_model_len": 1024, "checks_at_start": True}
        if not on_gpu:
            common["max_num_batched_tokens"] = 64
        return Subject(name, models.make_settings(spec, device, **common | changes | own))

    subjects = [
        subject("experts with a head", with_mtp, head=MtpSpec("", None, with_mtp, 0)),
        *(subject(name, spec) for name, spec in kinds.items()),
        *(subject(name, base, quantization=name) for name in ("int8", "int4", "fp8")),
        subject("rejection", base, rejection=True, batch_invariant=False),
    ]
    if on_gpu:
        subjects.append(subject("fp8 cache", base, kv_cache_dtype="fp8"))
        subjects.append(subject("batch-invariant", base, batch_invariant=True))
    timed = models.LLAMA_1B if on_gpu else models.SMOLLM_135M
    return [*subjects, subject(f"shape of {timed.name}", timed)._replace(is_timed=True)]
