"""Runs a `Model` or a `Head` without the worker: caches and `Ragged` are built by hand."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch

from specray.models import hub
from specray.models.base import RecurrentBuffers
from specray.models.checkpoint import Checkpoint
from specray.models.config import read_spec
from specray.models.loading import build_model
from specray.models.parallel import Group
from specray.protocol.caches import RECURRENT
from specray_kernels import Ragged, select_ops
from tests.support.tiny import VOCAB_SIZE

BLOCK_SIZE, BLOCKS_EACH, NUM_REQUESTS = 4, 10, 2
MAX_LEN = BLOCK_SIZE * BLOCKS_EACH


def tiny_spec(folder):
    """Without the embeddings' padding, as the engine would load it."""
    return replace(read_spec(str(folder), Path(folder)), vocab_size=VOCAB_SIZE)


def load_model(spec, group=None, quantization=None, ops=None):
    weights = Checkpoint(hub.fetch_weights(spec, quiet=True), scheme=spec.scheme)
    ops = ops or select_ops(torch.device("cpu"), weights.dtype, 1)
    return build_model(spec, weights, ops, group or Group(), MAX_LEN, quantization)


def on_thread_ranks(size, work):
    """[work(group) for each rank]. Ranks exchange tensors in memory, much faster than over Gloo."""
    barrier, sent = threading.Barrier(size), [[] for _ in range(size)]

    def run(rank):
        def allgather(outputs, inputs):
            turn = len(sent[rank])
            sent[rank].append(inputs[0].clone())
            barrier.wait(timeout=60)
            for part, history in zip(outputs[0], sent, strict=True):
                assert part.shape == history[turn].shape
                part.copy_(history[turn])
            return SimpleNamespace(wait=lambda: None)

        backend = SimpleNamespace(name=lambda: "threads", allgather=allgather)
        return work(Group(rank, size, backend))

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))


class Chunk(NamedTuple):
    """A request's consecutive entries in one pass."""

    token_ids: list[int]
    start: int
    request: int = 0
    # For a tree, each node's parent among the nodes, or -1. The nodes end with the chunk, and
    # may begin before it.
    parents: tuple[int, ...] = ()


def allocate(cache_specs):
    """Whatever has not been written is NaN, so that reading it shows."""

    def make(spec):
        if spec.group == RECURRENT:
            inputs = torch.full((NUM_REQUESTS * MAX_LEN, spec.input_size), torch.nan)
            return RecurrentBuffers(torch.zeros(NUM_REQUESTS, spec.state_size), inputs)
        num_blocks = NUM_REQUESTS * BLOCKS_EACH + 1
        shape = spec.num_parts, num_blocks, spec.num_heads, BLOCK_SIZE, spec.head_dim
        return torch.full(shape, torch.nan)

    return [make(spec) for spec in cache_specs]


def make_pass(cache_specs, chunks, padding=0):
    """The token ids and the `Raggeds`, with that many padding tokens and padding requests."""
    token_ids = [token for chunk in chunks for token in chunk.token_ids] + [0] * padding
    groups = {spec.group for spec in cache_specs}
    return _ints(token_ids), {group: _make_ragged(group, chunks, padding) for group in groups}


def all_logits(model, tokens):
    """By a prefill, a second chunk and a decode step."""
    caches, logits = allocate(model.cache_specs), []
    for start, end in pairwise([0, 17, len(tokens) - 1, len(tokens)]):
        token_ids, raggeds = make_pass(model.cache_specs, [Chunk(tokens[start:end], start)])
        logits.append(model.logits(model.forward(token_ids, caches, raggeds).normed))
        model.commit(caches, raggeds, _ints([end - start]))
    return model.group.gather_columns(torch.cat(logits), model.spec.vocab_size)


def _make_ragged(group, chunks, padding):
    """Every group scatters its blocks differently, so that using another's table shows."""
    num_each = 1 if group == RECURRENT else BLOCKS_EACH
    block_ids = random.Random(group).sample(range(NUM_REQUESTS * num_each), NUM_REQUESTS * num_each)

    def slot(request, entry):
        block = block_ids[request * num_each + entry // BLOCK_SIZE % num_each]
        return block * BLOCK_SIZE + entry % BLOCK_SIZE

    rows = [
        (position, slot(chunk.request, entry), ancestors, slot(chunk.request, parent))
        for chunk in chunks
        for entry, position, ancestors, parent in _describe_entries(chunk)
    ]
    positions, slots, ancestors, parent_slots = zip(*rows, *[(0, -1, 0, -1)] * padding, strict=True)
    counts, zeros = [len(chunk.token_ids) for chunk in chunks], [0] * padding
    return Ragged(
        positions=_ints(positions),
        slots=_ints(slots),
        query_starts=_ints([0, *accumulate(counts + zeros)]),
        context_lens=_ints([chunk.start + len(chunk.token_ids) for chunk in chunks] + zeros),
        block_starts=_ints([chunk.request * num_each for chunk in chunks] + zeros),
        block_ids=_ints(block_ids),
        ancestors=torch.tensor(ancestors),
        parent_slots=_ints(parent_slots),
    )


def _describe_entries(chunk):
    """Yields each entry, its position, its ancestors' bits and its parent's entry."""
    end = chunk.start + len(chunk.token_ids)
    first_node = end - len(chunk.parents)
    for entry in range(chunk.start, end):
        if entry < first_node:
            yield entry, entry, 0, max(entry - 1, 0)
            continue
        path = [entry - first_node]
        while chunk.parents[path[-1]] >= 0:
            path.append(chunk.parents[path[-1]])
        bits = sum(1 << node for node in path)
        yield entry, first_node + len(path) - 1, bits, first_node + chunk.parents[path[0]]


def _ints(values):
    return torch.tensor(values, dtype=torch.int32)
