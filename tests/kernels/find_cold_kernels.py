"""Prints what serving would have to compile after start-up, and each wait in the middle of a step.

`python -m tests.kernels.find_cold_kernels [STEPS]` exits with 1 if it finds any.
"""

import random
import sys
from dataclasses import replace
from itertools import dropwhile

from specray.models.specs.heads import DFlashSpec, MtpSpec
from specray.synthetic.models import vary
from specray.synthetic.shapes import SMALL, SMALL_KINDS
from tests.kernels.dry_run import Subject, Worker
from tests.support.launches import recording

PLAIN, WITH_MTP = vary(SMALL, [0]), vary(SMALL, [0], experts=True, mtp=True)
MTP = MtpSpec("", None, WITH_MTP, 0)
BLOCKS = DFlashSpec("", None, PLAIN, 0, SMALL.vocab_size, (0, 1), 7, 9, False, (False,), 1, 1, 0)
SPARSE = SMALL_KINDS["sparse latent attention"]
INVARIANT = {"batch_invariant": True}

SUBJECTS = {
    "three ranks": Subject(PLAIN, {"rejection": True}, num_ranks=3),
    "a quantized head": Subject(WITH_MTP, {"head": MTP, "quantization": "int4"}),
    "a block drafter": Subject(PLAIN, {"head": BLOCKS, "head_quantization": "int8"}),
    "FP8 in graphs": Subject(
        PLAIN,
        {"quantization": "fp8", "activation_dtype": "fp8", "kv_cache_dtype": "fp8"},
        has_graphs=True,
    ),
    "a delta net": Subject(SMALL_KINDS["delta net"]),
    "a delta net that drafts": Subject(
        SMALL_KINDS["delta net"], {"rejection": True, **INVARIANT}, is_draft_model=True
    ),
    "sparse attention": Subject(replace(SPARSE, layers=SPARSE.layers[:1]), INVARIANT),
    "gpt-oss": Subject(SMALL_KINDS["gpt-oss"]),
    "gemma": Subject(SMALL_KINDS["gemma"]),
}


def find_problems(subject, num_steps, events):
    worker, chance = Worker(subject), random.Random(0)
    worker.profile()
    worker.start()
    compiled = {launch.identity: launch for launch in events if launch}
    for _ in range(num_steps):
        plan = worker.plan_at_random(chance)
        events.clear()
        worker.execute(plan)
        if any(dropwhile(bool, events)):
            yield "the host waited in mid-step"
        for launch in filter(None, events):
            if launch.identity not in compiled:
                alike = [launch.differences(x) for x in compiled.values() if x.name == launch.name]
                yield f"{launch.name} is compiled for {min(alike, key=len, default='first use')}"
                compiled[launch.identity] = launch


def main(num_steps=40):
    num_problems = 0
    for name, subject in SUBJECTS.items():
        with recording() as events:
            for problem in find_problems(subject, int(num_steps), events):
                print(f"{name}: {problem}", flush=True)
                num_problems += 1
    sys.exit(num_problems > 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
