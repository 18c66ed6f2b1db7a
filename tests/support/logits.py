from array import array
from itertools import pairwise

import torch

from specray.config import EngineConfig
from specray.resolve import resolve
from specray.worker.batch import Segment

SCATTERED = array("i", [9, 2, 14, 0, 7, 3, 11, 5, 1, 12])  # blocks of 4, among 16


def settings_for(name, **settings):
    return resolve(EngineConfig(model=name, block_size=4, **settings), has_gpu=False)[0].target


def all_logits(runner, tokens):
    """By a prefill, a second chunk and a decode step."""
    runner.allocate(16)
    chunks = [(at, tokens[at:end]) for at, end in pairwise([0, 17, len(tokens) - 1, None])]
    logits = [runner.forward([Segment(ids, at, SCATTERED, len(ids))]) for at, ids in chunks]
    return runner.model.group.gather_columns(torch.cat(logits), runner.model.spec.vocab_size)
