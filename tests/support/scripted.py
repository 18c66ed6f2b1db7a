"""Models whose logits are a function of the context, inside the real engine and workers."""

import bisect
import functools
import math
from dataclasses import replace
from unittest import mock

import numpy as np
import torch

from specray import LLM
from specray.config import EngineConfig
from specray.models.base import States
from specray.models.parallel import Group
from specray.protocol.caches import PagedCache
from specray.resolve import resolve
from specray.worker.runner import Runner
from specray_kernels import select_ops
from tests.support.costs import roofline
from tests.support.tiny import VOCAB_SIZE


class ScriptedModel:
    """Its KV is the token itself, so a wrong block or slot gives the script a wrong context.

    With a `window`, it has a second cache, which must agree with the first within that window.
    """

    def __init__(self, script, spec, window=0):
        self.script, self.spec, self.group = script, spec, Group()
        self.ops = select_ops(torch.device("cpu"), torch.float32, 1)
        self.cache_specs = [PagedCache(1, 1, 1, each) for each in sorted({0, window})]

    def forward(self, token_ids, caches, raggeds, taps=(), rows=None):
        views = []
        for spec, cache in zip(self.cache_specs, caches, strict=True):
            views.append(CachedTokens(cache, raggeds[spec.group], spec.window))
            cache.view(torch.int32).view(-1)[raggeds[spec.group].slots] = token_ids
        logits = torch.full((len(rows), max(VOCAB_SIZE, self.spec.vocab_size)), -math.inf)
        if fixed := getattr(self.script, "logits", None):
            logits[:, list(fixed)] = torch.tensor(list(fixed.values()))
            return States(None, [], None, logits)
        for row, token in zip(logits.numpy(), rows.tolist(), strict=True):
            context, *windows = (view.seen_by(token) for view in views)
            assert all(context[-len(each) :] == each for each in windows)
            for token_id, logit in self.script(context).items():
                row[token_id] = logit
        return States(None, [], None, logits)

    def logits(self, normed):
        return normed


class CachedTokens:
    def __init__(self, cache, ragged, window):
        self.blocks, self.window = cache.numpy()[0, :, 0, :, 0], window
        self.block_ids, self.block_starts = ragged.block_ids.numpy(), ragged.block_starts.tolist()
        self.starts, self.positions = ragged.query_starts.tolist(), ragged.positions.tolist()
        self.ancestors = ragged.ancestors.tolist()

    def seen_by(self, token):
        length, bits = self.positions[token] + 1, self.ancestors[token]
        first_node = length - bits.bit_count()
        start = self.block_starts[bisect.bisect_right(self.starts, token) - 1]
        num_blocks = math.ceil((first_node + bits.bit_length()) / self.blocks.shape[1])
        entries = self.blocks[self.block_ids[start : start + num_blocks]].ravel()
        entries = entries[: first_node + bits.bit_length()].view(np.int32).tolist()
        if bits & (bits + 1):
            entries[first_node:] = [x for i, x in enumerate(entries[first_node:]) if bits >> i & 1]
        return entries[-self.window :]


@functools.cache
def _resolve(config):
    return resolve(EngineConfig.model_validate_json(config), has_gpu=False)


def scripted_llm(folder, target, draft=None, costs=None, **settings):
    """`target` and `draft` map a context to {token: logit}; other tokens are impossible."""
    scripts, costs = iter([target, draft]), costs or roofline()

    def load(worker):
        return Runner(ScriptedModel(next(scripts), worker.model), worker)

    if draft:
        settings = {"speculative_model": folder, "proposers": ["draft"]} | settings
    with (
        mock.patch("specray.llm._load", load),
        mock.patch("specray.llm.resolve", lambda config, _: _resolve(config.model_dump_json())),
        mock.patch("specray.assembly.profile_ranks", return_value=costs),
        mock.patch("specray.assembly.profile_draft_model", return_value=costs.draft),
    ):
        llm = LLM(folder, **{"num_speculative_tokens": 4, "device": "cpu"} | settings)
    speculator = llm._engine.speculator
    if draft:  # the planner weighs the time that drafting took, which would depend on the machine
        speculator._clock = speculator.model._clock = lambda: 0.0
    return llm


def says(tokens, after=1, then=b"."[0]):
    """A script that answers any prompt of `after` tokens with these."""
    return lambda context: {[*tokens, then][min(len(context) - after, len(tokens))]: 0.0}


def always(probs):
    def script(context):
        return script.logits

    script.logits = {token: math.log(prob) for token, prob in enumerate(probs) if prob}
    return script


def draft_model_of(llm):
    return llm._engine.speculator.model.client


def drafter_of(llm):
    return draft_model_of(llm).links[0].executor._execute.__self__


def drafting_ahead(llm):
    orders = llm._engine.speculator.model.orders
    orders.traits = replace(orders.traits, drafts_ahead=True)
    llm._engine.speculator.history.grades_all = True
    return llm


def overlapping(llm, costs=None):
    """As under Ray, with steps so short that the next plan is sent before the last result."""
    speculator = llm._engine.speculator
    speculator.overlaps, speculator.planner.costs = True, costs or roofline(0.001, ridge=64)
    return llm


def record_plans(llm):
    """Returns a list that gets each plan of the target, and how many were in flight before it."""
    engine, plans = llm._engine, []
    submit = engine._target.submit
    engine._target.submit = lambda plan: (
        plans.append((plan, len(engine._in_flight))) or submit(plan)
    )
    return plans


def all_free(cache):
    return all(pool.num_free == pool.num_blocks for pool in cache.pools.values())
