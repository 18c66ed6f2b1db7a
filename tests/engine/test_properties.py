"""Random arrivals, aborts, drafts and preemptions, against a model that hashes its context."""

import random
import zlib
from collections import Counter

import pytest
import torch

from specray import assembly
from specray.config import EngineConfig
from specray.engine.sizing import CacheSize
from specray.protocol.drafts import Draft
from specray.protocol.executor import InlineExecutor
from specray.protocol.jobs import Job, Sampling, Speculation
from specray.resolve import resolve
from specray.speculation.proposers.draft_model import DraftModelClient
from specray.worker.drafters.draft_model import DraftModel
from specray.worker.runner import Runner
from specray.worker.target import Target
from tests.support.costs import roofline
from tests.support.scripted import ScriptedModel, all_free
from tests.support.trees import random_tree

STOP = 7
PREFIXES = [[], [0] * 9, [0, 1] * 4]
PROPOSERS = [(), ("draft",), ("lookup",), ("tree",), ("draft", "lookup", "prediction", "tree")]


def next_token(context):
    digest = zlib.crc32(bytes(context))
    return STOP if digest % 23 == 0 else digest % 3


def guess(context):
    return next_token(context) if zlib.crc32(bytes(context[::-1])) % 4 else 0


def continuation(token_ids, max_len):
    tokens = list(token_ids)
    while len(tokens) < max_len:
        tokens.append(next_token(tokens))
        if tokens[-1] == STOP:
            break
    return tokens[len(token_ids) :]


def expected_output(job, max_model_len):
    return continuation(job.prompt_ids, min(len(job.prompt_ids) + job.max_tokens, max_model_len))


class TreeProposer:
    def __init__(self, generator):
        self.generator = generator

    def propose(self, request, limit):
        right = continuation(request.token_ids, len(request.token_ids) + 8)
        token_ids, parents = random_tree(self.generator, right, min(limit, 14), vocab_size=3)
        sure = [0.99] * len(token_ids)
        return Draft(request.seq_id, len(request.token_ids), token_ids, sure, "tree", parents)

    def prefill(self, request):
        pass

    def release(self, seq_ids):
        pass


@pytest.fixture(scope="module")
def resolved(tiny):
    config = EngineConfig(model=tiny, block_size=4, max_num_seqs=4, max_num_batched_tokens=12)
    return resolve(config, has_gpu=False)[0]


class Run:
    def __init__(self, resolved, seed):
        self.random = generator = random.Random(seed)
        window, num_blocks = generator.choice([0, 0, 3, 9]), generator.randint(5, 16)

        def runner(choose, size):
            def script(context):
                return {0: -3.0, 1: -2.0, 2: -1.0, choose(context): 0.0}

            result = Runner(ScriptedModel(script, resolved.target.model, window), resolved.target)
            result.allocate(dict.fromkeys(result.caches.groups, size))
            return result

        self.target = Target(runner(next_token, num_blocks))
        self.drafter = DraftModel(runner(guess, generator.randint(1, 16)))
        self.client = DraftModelClient(max_model_len=30, block_size=4)
        self.client.attach(0, InlineExecutor(self.drafter.execute))
        self.engine = assembly.build_engine(
            resolved,
            InlineExecutor(self.target.execute),
            self.target.runner.measure(),
            CacheSize(4 * num_blocks, self.target.runner.num_blocks),
            roofline(floor=1e-4),
            self.client,
            drafts_ahead=generator.random() < 0.5,
            overlaps=generator.random() < 0.7,
        )
        self.engine.speculator.selector.proposers["tree"] = TreeProposer(generator)
        self.jobs, self.received, self.aborted, self.seen = [], {}, set(), Counter()

    def arrive(self):
        generator = self.random
        prompt = generator.choice(PREFIXES) + generator.choices(range(3), k=generator.randint(1, 9))
        length = generator.choice([None, generator.randint(0, 7)])
        speculation = Speculation(generator.choice(PROPOSERS), length)
        for choice in range(generator.choice([1, 1, 1, 3, 6])):
            sampling = Sampling(choice=choice, stop_token_ids=(STOP,))
            job = Job(str(len(self.jobs)), prompt, generator.randint(1, 25), sampling, speculation)
            predicted = expected_output(job, 99)
            self.jobs.append(job._replace(prediction=(*predicted[:4], 2, *predicted[6:])))
            self.received[job.id] = []
            self.engine.add(self.jobs[-1])

    def abort(self):
        job_id = str(self.random.randrange(len(self.jobs) + 1))
        self.seen["aborts in flight"] += (
            bool(self.engine._in_flight) and job_id in self.engine._requests
        )
        self.engine.abort(job_id)
        self.aborted |= {job_id} & set(self.received)

    def step(self):
        engine = self.engine
        for output in engine.step():
            assert output.id not in self.aborted
            self.received[output.id] += output.token_ids
            self.seen[output.proposer, bool(engine._in_flight)] += output.num_accepted
            self.seen["stops in flight"] += (
                bool(engine._in_flight) and output.finish_reason == "stop"
            )
        requests = engine.scheduler.running.values()
        check_pools(engine.scheduler.cache, [request.blocks for request in requests])
        check_pools(self.drafter.cache, self.drafter.blocks.values())

    def check_ending(self):
        engine, committed = self.engine, []
        for _ in range(3000):
            if engine.has_work:
                self.step()
        assert not engine.has_work
        for job in self.jobs:
            expected, got = expected_output(job, engine.max_model_len), self.received[job.id]
            assert got == (expected[: len(got)] if job.id in self.aborted else expected)
            committed.append(job.prompt_ids + got)
        assert all(link.alive and not link.num_sent for link in self.client.links.values())
        speculator = engine.speculator
        history, lookup = speculator.history, speculator.selector.proposers["lookup"]
        kept = speculator._running, history._rates, history._ungraded, lookup._indexes
        assert not any([*kept, engine.scheduler.prefills])
        real = {tuple(tokens[i : i + 4]) for tokens in committed for i in range(0, len(tokens), 4)}
        caches = [
            (self.target.runner, engine.scheduler.cache),
            (self.drafter.runner, self.drafter.cache),
        ]
        for runner, cache in caches:
            assert not runner.table.sequences
            assert len(runner.table._free_rows) == 4
            assert all_free(cache)
            for pool, buffer in zip(cache.pools.values(), runner.caches.buffers, strict=True):
                for block in pool._digest_by_block:
                    assert tuple(buffer[0, block].view(torch.int32).flatten().tolist()) in real
        if engine.speculator.overlaps:
            self.seen["preemptions"] += engine.scheduler.num_preemptions


def check_pools(cache, holders):
    for group, pool in cache.pools.items():
        held = Counter(
            block for each in holders if each.tables for block in each.tables[group].held
        )
        assert sorted([*held, *pool._empty, *pool._evictable]) == list(range(pool.num_blocks))
        assert all(pool._ref_counts[block] == count for block, count in held.items())


def test_outputs_are_right_nothing_leaks_and_only_committed_tokens_are_cached(resolved):
    seen = Counter()
    for seed in range(150):
        run = Run(resolved, seed)
        events = run.random.choices([run.arrive, run.abort, run.step], [1, 1, 4], k=30)
        try:
            for event in events:
                event()
            run.check_ending()
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        seen += run.seen
    overlapped = [(name, True) for name in ("lookup", "tree")]
    waiting = [(name, False) for name in ("draft", "lookup", "prediction", "tree")]
    for case in ["aborts in flight", "stops in flight", "preemptions", *overlapped, *waiting]:
        assert seen[case] > 10, case
