"""Models whose logits are a function of the context, inside the real engine and workers."""

import math
from dataclasses import replace
from unittest import mock

import torch

from specray import LLM
from specray.blueprint import Blueprint
from specray.models.parallel import Group
from specray.worker.runner import Runner
from specray_kernels import select_ops
from tests.support.costs import roofline
from tests.support.tiny import VOCAB_SIZE


class ScriptedModel:
    """Its KV is the token itself, so a wrong block or slot gives the script a wrong context."""

    def __init__(self, script, spec):
        self.script, self.spec, self.group = script, spec, Group()
        self.ops = select_ops(torch.device("cpu"), torch.float32, 1)

    def new_cache(self, num_blocks, block_size):
        return [torch.full((1, num_blocks, block_size), -1, dtype=torch.int32)]

    def forward(self, token_ids, logit_rows, ragged, cache):
        cache[0].view(-1)[ragged.slots] = token_ids
        blocks, block_ids = cache[0][0].numpy(), ragged.block_ids.numpy()
        requests = torch.bucketize(logit_rows, ragged.query_starts, right=True) - 1
        starts, lengths = ragged.block_starts[requests], ragged.positions[logit_rows] + 1
        logits = torch.full((len(logit_rows), VOCAB_SIZE), -math.inf)
        for row, start, length in zip(
            logits.numpy(), starts.tolist(), lengths.tolist(), strict=True
        ):
            own = block_ids[start : start + math.ceil(length / blocks.shape[1])]
            for token, logit in self.script(blocks[own].ravel()[:length].tolist()).items():
                row[token] = logit
        return logits


def scripted_llm(folder, target, draft=None, costs=None, **settings):
    """`target` and `draft` map a context to {token: logit}; other tokens are impossible."""
    scripts = iter([target, draft])

    def load(worker):
        return Runner(ScriptedModel(next(scripts), worker.model), worker)

    if draft:
        settings = {"speculative_model": folder, "proposers": ["draft"]} | settings
    with (
        mock.patch("specray.llm._load", load),
        mock.patch.object(Blueprint, "profile", return_value=costs or roofline()),
    ):
        return LLM(folder, **{"num_speculative_tokens": 4, "device": "cpu"} | settings)


def says(tokens, after=1, then=b"."[0]):
    """A script that answers any prompt of `after` tokens with these."""
    return lambda context: {[*tokens, then][min(len(context) - after, len(tokens))]: 0.0}


def always(probs):
    logits = {token: math.log(prob) for token, prob in enumerate(probs) if prob}
    return lambda context: logits


def draft_model_of(llm):
    return llm._engine.speculator.drafters.proposer


def drafter_of(llm):
    return draft_model_of(llm).links[0].executor._execute.__self__


def drafting_ahead(llm):
    speculator = llm._engine.speculator
    speculator.drafters = replace(speculator.drafters, drafts_ahead=True)
    return llm
