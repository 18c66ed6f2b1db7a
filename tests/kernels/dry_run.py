"""Starts workers and serves made-up requests, on tensors without data, within `recording()`."""

import random
from dataclasses import dataclass, field
from unittest import mock

import torch

from specray.models.parallel import Group, share
from specray.models.specs.model import ModelSpec
from specray.protocol.drafts import MAX_NODES, Distribution, Draft, DraftOrder
from specray.protocol.jobs import Sampling
from specray.protocol.plans import Admission, Chunk, DraftPlan, Plan
from specray.synthetic.models import make_runner
from specray.worker.drafters.draft_model import DraftModel
from specray.worker.memory import profile_peak
from specray.worker.reserve import count_step_rows
from specray.worker.sampler import DRAFT_TOP_K
from specray.worker.target import Target
from specray_kernels import KernelOptions
from specray_kernels.gpu import TritonOps
from specray_kernels.gpu.chip import H100

MAX_TOKENS, MAX_SEQS = 2048, 72
EVERYTHING = Sampling(0.7, 50, 0.9, repetition_penalty=1.1, logit_bias=((1, 1.0),), logprobs=2)
SAMPLINGS = [
    Sampling(),
    Sampling(1.0),
    Sampling(1.0, top_p=0.9),
    Sampling(1.0, min_p=0.1),
    Sampling(presence_penalty=1.0),
    *(Sampling(1.0, top_k) for top_k in (1, 8, 7, 256, 5000)),
    EVERYTHING,
]


@dataclass
class Subject:
    spec: ModelSpec
    settings: dict = field(default_factory=dict)
    num_ranks: int = 1  # it is the last one, and its collectives move nothing
    is_draft_model: bool = False
    has_graphs: bool = False


class Worker:
    def __init__(self, subject, chip=H100):
        settings = {"max_num_batched_tokens": MAX_TOKENS, "max_num_seqs": MAX_SEQS}
        settings |= {"max_model_len": 2 * MAX_TOKENS} | subject.settings
        options = KernelOptions(
            batch_invariant=settings.get("batch_invariant", False),
            fp8_products=settings.get("activation_dtype") == "fp8",
        )
        group = Group(subject.num_ranks - 1, subject.num_ranks)
        group.sum, group.gather = lambda x: x, lambda x: [x] * group.size
        self.subject, ops = subject, TritonOps("meta", torch.bfloat16, options, chip)
        self.runner = make_runner(subject.spec, ops, group, **settings)

    def profile(self):
        counters = "memory_allocated", "max_memory_allocated", "reset_peak_memory_stats"
        with mock.patch.multiple(torch.cuda, **dict.fromkeys(counters, lambda: 0)):
            profile_peak(self.runner)

    def start(self, warm_up=True):
        """A capture is not told apart from a launch, and a replay launches again."""
        runner, subject = self.runner, self.subject
        with mock.patch("specray.worker.graphs.open_pool", return_value=lambda launch: launch):
            runner.allocate(dict.fromkeys(runner.caches.groups, 1024), subject.has_graphs)
        worker = DraftModel(runner) if subject.is_draft_model else Target(runner, warm_up)
        self.execute = worker.execute

    def plan(self, num_requests, num_tokens, num_nodes, samplings, as_tree=False):
        """New requests, which replace the last ones. The tokens include each one's draft nodes."""
        runner, admitted, chunks = self.runner, [], []
        released, salt = list(runner.table.sequences), str(random.random())
        for seq_id in range(num_requests):
            length = len(share(num_tokens, seq_id, num_requests)) - num_nodes
            sampling = samplings[seq_id % len(samplings)]
            admitted.append(Admission(seq_id, [1] * length, length, sampling, length + 99, 0, salt))
            draft = Draft(seq_id, length, [1] * num_nodes)
            if runner.settings.rejection and sampling.temperature:
                uniform = Distribution(range(DRAFT_TOP_K), [1 / DRAFT_TOP_K] * DRAFT_TOP_K)
                draft = draft._replace(distributions=[uniform] * num_nodes)
            elif as_tree and not runner.is_recurrent:
                draft = draft._replace(parents=[-1] * num_nodes)
            chunks.append(Chunk(seq_id, length, True, num_nodes, draft))
        orders = [DraftOrder(seq_id, 2) for seq_id in range(num_requests)]
        if self.subject.is_draft_model:
            return DraftPlan(released, admitted, orders=orders)
        return Plan(released, admitted, chunks=chunks, orders=orders)

    def plan_at_random(self, chance):
        """Small sizes are as likely as large ones, by their logarithms."""

        def draw(least, most):
            return int(least * ((most + 1) / least) ** chance.random())

        settings = self.runner.settings
        num_tokens = draw(1, settings.max_num_batched_tokens)
        num_requests = draw(1, min(num_tokens, settings.max_num_seqs))
        most_rows = min(num_tokens, count_step_rows(settings)) // num_requests
        num_nodes = draw(1, min(most_rows, MAX_NODES + 1)) - 1
        samplings = chance.sample(SAMPLINGS, chance.choice([1, 1, 2]))
        return self.plan(num_requests, num_tokens, num_nodes, samplings, chance.random() < 0.5)
