"""`gather`, `accept` and `penalize` against oracles that work on Python lists."""

import copy
import random
from collections import defaultdict
from dataclasses import fields, replace

import numpy as np
import pytest
import torch

from specray_kernels import MAX_DRAFT_NODES, noise
from specray_kernels.reference import ReferenceOps
from tests.kernels.tables import (
    BLOCK_SIZE,
    NO_PENALTIES,
    PENALTIES,
    Request,
    make_pass,
    make_table,
    random_request,
    write_row,
)

REFERENCE = ReferenceOps()


def as_lists(record):
    values = {field.name: getattr(record, field.name) for field in fields(record)}
    return {name: x.tolist() for name, x in values.items() if isinstance(x, torch.Tensor)}


def with_padding(rng, requests, padding):
    padded = list(requests)
    for _ in range(padding):
        padded.insert(rng.randint(0, len(padded)), None)
    return padded


def deepest_request(token):
    """A chain of the most nodes, so that a node's ancestors use every bit."""
    chain, count = tuple(range(-1, MAX_DRAFT_NODES - 1)), MAX_DRAFT_NODES + 1
    return Request([token], [], 0, [token] * len(chain), chain, PENALTIES[-1], 0, count, count)


def slow_gather(table, requests, padding):
    found, blocks = defaultdict(list), table.block_ids.tolist()
    slots, parent_slots = [[] for _ in blocks], [[] for _ in blocks]
    for request in requests:
        found["context_lens"].append(request.span.length if request else 0)
        found["block_starts"].append(request.row * len(blocks[0][0]) if request else 0)
        for path in request.span.paths() if request else []:
            entry, row, draft_start = path[-1], request.row, len(request.committed)
            if entry in request.logit_entries():
                key = noise.derive_keys(table.seeds[row, None].numpy(), np.array([len(path)]))
                found["logit_tokens"].append(len(found["token_ids"]))
                found["logit_owners"].append(row)
                found["temperature"].append(table.temperature[row].item())
                found["keys"].append(key.item())
            found["token_ids"].append(request.tokens_up_to(entry)[-1])
            found["positions"].append(len(path) - 1)
            found["ancestors"].append(sum(1 << each - draft_start for each in path[draft_start:]))
            for lists, index in [(slots, entry), (parent_slots, path[-2:][0])]:
                block, offset = divmod(index, BLOCK_SIZE)
                for group, each in enumerate(lists):
                    each.append(blocks[group][row][block] * BLOCK_SIZE + offset)
    for name in ("token_ids", "positions", "ancestors"):
        found[name] += [0] * padding
    for name in ("logit_tokens", "logit_owners", "temperature", "keys"):
        found[name] += [0] * padding
    for name, lists in [("slots", slots), ("parent_slots", parent_slots)]:
        found[name] = [each + [-1] * padding for each in lists]
    return found


def check_gather(ops, rng, requests, padding, num_groups=2):
    table = make_table(rng, requests, 1000, num_groups)
    requests = with_padding(rng, requests, min(padding, 2))
    batch = make_pass(table, requests, padding)
    expected = as_lists(batch) | slow_gather(table, requests, padding)
    table_before = as_lists(table)
    ops.gather(table, batch)
    assert as_lists(batch) == expected
    assert as_lists(table) == table_before


@pytest.mark.parametrize("seed", range(3))
def test_gather_describes_any_run_of_tokens_and_nodes(any_ops, seed):
    rng = random.Random(seed)
    requests = [random_request(rng, range(1000), with_offset=i > 1) for i in range(8)]
    check_gather(any_ops, rng, requests, padding=seed, num_groups=seed + 1)


def test_gather_handles_a_long_prompt_the_deepest_draft_and_much_padding(any_ops):
    rng = random.Random(0)
    long = Request(list(range(300)), [], 0, [7, 8, 9], (-1, -1, 0), NO_PENALTIES, 0, 303, 290)
    check_gather(any_ops, rng, [long, deepest_request(5)], padding=300)


def test_set_nodes_writes_each_rows_first_id_into_its_requests_draft(any_ops):
    rng = random.Random(0)
    requests = [random_request(rng, range(1000)) for _ in range(5)]
    table = make_table(rng, requests, 1000)
    batch = replace(make_pass(table, requests, 0), logit_owners=torch.tensor([3, 0, 4, 0]).int())
    expected = table.draft_ids.tolist()
    expected[3][9], expected[0][9], expected[4][9] = 11, 13, 15
    any_ops.set_nodes(table, batch, torch.arange(11, 17).view(3, 2).int(), 9)
    assert table.draft_ids.tolist() == expected


def slow_accept(request, sampled):
    """The request afterwards, and the entries whose sampled tokens it committed."""
    span, num_tokens = request.span, len(request.committed)
    if span.length < num_tokens:
        return replace(request, num_computed=span.length), []
    entries = [num_tokens - 1]
    while children := [
        num_tokens + node
        for node, parent in enumerate(span.parents)
        if num_tokens + parent == entries[-1] and request.draft_ids[node] == sampled[entries[-1]]
    ]:
        entries.append(children[0])
    output = request.output + [sampled[entry] for entry in entries]
    return replace(request, output=output, num_computed=num_tokens + len(entries) - 1), entries


def check_accept(ops, rng, requests, ids, padding, num_padding_rows):
    """Returns how many tokens' cache entries have to move."""
    table = make_table(rng, requests, 20)
    requests = with_padding(rng, requests, min(padding, 2))
    batch = make_pass(table, requests, padding)
    REFERENCE.gather(table, batch)

    expected_table, all_sampled = copy.deepcopy(table), []
    expected = {"token_ids": [], "num_kept": [], "sources": []}
    for request in requests:
        if not request:
            expected["num_kept"].append(0)
            continue
        sampled = {entry: rng.choice(ids) for entry in request.logit_entries()}
        all_sampled += sampled.values()
        after, entries = slow_accept(request, sampled)
        write_row(expected_table, after)
        expected["token_ids"] += [x if entry in entries else -1 for entry, x in sampled.items()]
        expected["num_kept"].append(after.num_computed - request.num_computed)
        moved = dict(enumerate(entries, len(request.committed) - 1))
        origin = len(expected["sources"]) - request.num_computed
        computed = range(request.num_computed, request.span.length)
        expected["sources"] += [origin + moved.get(entry, entry) for entry in computed]
    expected["token_ids"] += [-1] * num_padding_rows
    expected["sources"] += range(len(expected["sources"]), len(batch.token_ids))

    result = ops.accept(table, batch, torch.tensor(all_sampled + [3] * num_padding_rows).int())
    assert as_lists(result) == expected
    assert as_lists(table) == as_lists(expected_table)
    return sum(token != source for token, source in enumerate(expected["sources"]))


@pytest.mark.parametrize(("padding", "num_padding_rows"), [(0, 0), (3, 3), (2, 0)])
def test_accept_commits_the_sampled_path_and_moves_it_into_place(
    any_ops, padding, num_padding_rows
):
    rng, ids = random.Random(padding), [4, 19]
    requests = [random_request(rng, ids) for _ in range(7)]
    requests += [random_request(rng, ids, num_nodes) for num_nodes in (9, 20, MAX_DRAFT_NODES)]
    assert check_accept(any_ops, rng, requests, ids, padding, num_padding_rows) > 0


def test_accept_takes_the_first_of_equal_siblings_and_no_node_outside_the_pass(any_ops):
    request = Request([1], [], 0, [2, 5, 5, 5, 5], (-1, -1, -1, 2, 1), NO_PENALTIES, 0, 5, 5)
    table = make_table(random.Random(0), [request], 20)
    batch = make_pass(table, [request], 0)
    REFERENCE.gather(table, batch)
    result = any_ops.accept(table, batch, torch.full((5,), 5).int())
    assert as_lists(result) == {
        "token_ids": [5, -1, 5, -1, -1],
        "num_kept": [2],
        "sources": [0, 2, 2, 3, 4],
    }


def test_accept_handles_a_long_prompt_the_deepest_draft_and_much_padding(any_ops):
    long = Request([1] * 300, [], 0, [7, 8], (-1, -1), NO_PENALTIES, 0, 302, 290)
    assert check_accept(any_ops, random.Random(0), [long, deepest_request(8)], [8], 300, 300) == 1


def test_a_pass_may_have_no_logit_rows(any_ops):
    rng = random.Random(0)
    request = Request([1, 2, 3, 4], [], 1, [], (), PENALTIES[-1], 0, 2, 0)
    check_gather(any_ops, rng, [request], padding=0)
    check_accept(any_ops, rng, [request], [], 0, 0)
    table = make_table(rng, [request], 20)
    batch, logits = make_pass(table, [request], 0), torch.empty(0, 20)
    any_ops.penalize(logits, 0, table, batch)
    scores, ids = any_ops.rank(logits, batch.temperature, batch.keys, 3)
    assert scores.shape == ids.shape == (0, 3)


def slow_penalize(logits, first_id, request, entry):
    """One row, in float32 scalars."""
    presence, frequency, repetition = map(np.float32, request.penalties)
    text = request.tokens_up_to(max(entry, len(request.committed) - 1))
    output = text[len(request.prompt) :]
    for token in set(text) & set(range(first_id, first_id + len(logits))):
        value, count = logits[token - first_id], np.float32(output.count(token))
        value = value / repetition if value > 0 else value * repetition
        logits[token - first_id] = value - frequency * count - presence * np.float32(count > 0)


@pytest.mark.parametrize(
    ("vocab_size", "first_id", "width", "num_padding_rows"),
    [(13, 0, 13, 0), (30, 7, 10, 2), (30, 20, 16, 0), (4200, 0, 4200, 2)],
    ids=["whole", "shard", "padded shard", "wide"],
)
def test_penalties_count_the_text_and_a_nodes_own_ancestors(
    any_ops, vocab_size, first_id, width, num_padding_rows
):
    rng = random.Random(width)
    edges = [first_id - 1, first_id, first_id + 5, first_id + width - 1, first_id + width]
    ids = [min(max(token, 0), vocab_size - 1) for token in edges]
    requests = [random_request(rng, ids, 3) for _ in PENALTIES]
    requests = [replace(r, penalties=each) for r, each in zip(requests, PENALTIES, strict=True)]
    requests.append(replace(deepest_request(ids[2]), offset=62, num_new=2, num_logit_rows=1))
    table = make_table(rng, requests, vocab_size)
    batch = make_pass(table, [*requests, None], 2)
    REFERENCE.gather(table, batch)

    logit_rows = [(request, entry) for request in requests for entry in request.logit_entries()]
    logits = torch.randn(len(logit_rows) + num_padding_rows, width) * 3
    logits[1::4, 0] = -torch.inf
    expected = logits.clone()
    for row, (request, entry) in zip(expected.numpy(), logit_rows, strict=False):
        slow_penalize(row, first_id, request, entry)
    any_ops.penalize(logits, first_id, table, batch)
    assert torch.equal(logits, expected)
