"""From prompts to a folder that `--speculative-model` accepts."""

import json
import random
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from rich.progress import Progress
from safetensors.torch import save_file
from torch import Tensor

from specray.api.params import SamplingParams
from specray.errors import ConfigError, InvalidRequestError
from specray.prompts import Sample
from specray.train.answers import Teacher
from specray.train.fit import Examples, Student

_HELD_OUT_SHARE = 0.1  # of the prompts, with all their answers


class Heads(NamedTuple):
    model: str
    tensors: dict[str, Tensor]
    accuracies: list[float]  # held out, by head

    def save(self, folder: Path) -> None:
        save_file(self.tensors, folder / "medusa_lm_head.safetensors")
        config = {
            "base_model_name_or_path": self.model,
            "medusa_num_heads": len(self.accuracies),
            "medusa_num_layers": 1,
        }
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def collect(
    teacher: Teacher, samples: Sequence[Sample], sampling: SamplingParams, progress: Progress
) -> list[list[Tensor]]:
    """The hidden states of each prompt's answers, with the prompts shuffled."""
    prompts = []
    for sample in samples:
        try:
            prompts.append(teacher.encode(sample, sampling.max_tokens or 0))
        except InvalidRequestError as error:
            progress.console.print(f"Skipped line {sample.line}: {error}", markup=False)
    prompts = [list(each) for each in dict.fromkeys(map(tuple, prompts))]
    if len(prompts) < 2:
        raise ConfigError("training needs two different prompts at least, and is better with 1,000")
    random.Random(0).shuffle(prompts)
    answering = teacher.answer(prompts, sampling)
    answers = list(progress.track(answering, len(prompts), description="Answering"))
    pairs = progress.track(list(zip(prompts, answers, strict=True)), description="Reading states")
    return [teacher.states(*pair) for pair in pairs]


def train(
    teacher: Teacher,
    by_prompt: list[list[Tensor]],
    num_heads: int,
    num_epochs: int,
    progress: Progress,
) -> Heads:
    torch.manual_seed(0)
    stored = teacher.lm_head()
    lm_head = stored[: teacher.spec.vocab_size].float()
    cut = max(1, round(_HELD_OUT_SHARE * len(by_prompt)))
    held_out, examples = (
        Examples.of([answer for answers in part for answer in answers], lm_head)
        for part in (by_prompt[:cut], by_prompt[cut:])
    )
    if not min(len(each.reaching(num_heads)) for each in (held_out, examples)):
        raise ConfigError(f"the answers are too short for {num_heads} heads to learn from")
    heads = Heads(teacher.spec.name, {}, [])
    for number in range(num_heads):
        student = Student(examples, lm_head, distance=number + 1)
        bar = progress.add_task(f"Fitting head {number + 1}", total=1)
        student.fit(examples, num_epochs, partial(progress.advance, bar))
        heads.accuracies.append(student.accuracy(held_out))
        heads.tensors.update({f"{number}.{name}": x for name, x in student.export(stored).items()})
    return heads
