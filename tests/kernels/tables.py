"""Random requests as plain Python, and the Table and Batch that hold them."""

from dataclasses import dataclass
from itertools import accumulate

import torch

from specray_kernels import MAX_DRAFT_NODES, Batch, Table
from tests.support.attention import Span, random_parents

BLOCK_SIZE = 3
JUNK = 77  # in every cell that an op has to overwrite, or must not use
NO_PENALTIES = (0, 0, 1)
PENALTIES = [NO_PENALTIES, (0.7, 0, 1), (0, -0.3, 1), (0, 0, 1.3), (-1.1, 0.37, 0.9)]


@dataclass
class Request:
    prompt: list[int]
    output: list[int]
    num_computed: int
    draft_ids: list[int]
    parents: tuple[int, ...]
    penalties: tuple[float, float, float]
    # Its part in the pass.
    offset: int
    num_new: int
    num_logit_rows: int
    row: int = 0

    @property
    def committed(self):
        return self.prompt + self.output

    @property
    def span(self):
        first = self.num_computed + self.offset
        num_nodes = max(0, first + self.num_new - len(self.committed))
        return Span(first, self.num_new, self.parents[:num_nodes])

    def tokens_up_to(self, entry):
        """The text that ends at an entry."""
        ids = self.committed + self.draft_ids
        return [ids[each] for each in self.span.path(entry)]

    def logit_entries(self):
        return range(self.span.length - self.num_logit_rows, self.span.length)


def random_request(rng, ids, num_nodes=None, with_offset=False):
    """Tokens come from `ids`. With few of them, siblings are often equal and often accepted."""
    prompt, output = (rng.choices(ids, k=rng.randrange(least, 7)) for least in (1, 0))
    num_tokens, whole = len(prompt + output), num_nodes is not None
    num_nodes = num_nodes if whole else rng.choice([0, 1, 5, 12])
    num_computed = rng.choice([num_tokens - 1, rng.randrange(num_tokens)])
    end = num_tokens + num_nodes
    if not whole and rng.random() < 0.5:
        end = rng.randint(num_computed + 1, end)
    first = rng.randrange(num_computed, end) if with_offset else num_computed
    least_logit_rows = 0 if with_offset else max(0, end - num_tokens + 1)
    return Request(
        prompt,
        output,
        num_computed,
        draft_ids=rng.choices(ids, k=num_nodes),
        parents=random_parents(rng, num_nodes, rng.choice([1, 3, 6])),
        penalties=rng.choice(PENALTIES),
        offset=first - num_computed,
        num_new=end - first,
        num_logit_rows=rng.randint(least_logit_rows, end - first),
    )


def make_table(rng, requests, vocab_size, num_groups=2):
    """Gives the requests random rows. Row 0, which padding names, has penalties and no request."""
    num_rows = len(requests) + 2
    most_tokens = max((len(r.committed) for r in requests), default=0) + MAX_DRAFT_NODES + 1
    most_blocks = most_tokens // BLOCK_SIZE + 1
    table = Table(
        token_ids=_junk(num_rows, most_tokens),
        num_tokens=_junk(num_rows),
        num_computed=_junk(num_rows),
        draft_ids=_junk(num_rows, MAX_DRAFT_NODES),
        parents=_junk(num_rows, MAX_DRAFT_NODES).fill_(-1),
        block_ids=_junk(num_groups, num_rows, most_blocks).random_(10_000),
        block_size=BLOCK_SIZE,
        temperature=_junk(num_rows, dtype=torch.float32).uniform_(),
        seeds=_junk(num_rows, dtype=torch.int64).random_(-(2**63), None),
        penalties=_junk(num_rows, 3, dtype=torch.float32),
        counts=_junk(num_rows, vocab_size),
    )
    for request, row in zip(requests, rng.sample(range(1, num_rows), len(requests)), strict=True):
        request.row = row
        write_row(table, request)
    return table


def write_row(table, request):
    row, num_nodes = request.row, len(request.draft_ids)
    table.token_ids[row, : len(request.committed)] = torch.tensor(request.committed)
    table.num_tokens[row], table.num_computed[row] = len(request.committed), request.num_computed
    table.draft_ids[row, :num_nodes] = torch.tensor(request.draft_ids)
    table.parents[row, :num_nodes] = torch.tensor(request.parents)
    table.penalties[row] = torch.tensor(request.penalties)
    if request.penalties != NO_PENALTIES:
        table.counts[row] = 0
        for token in set(request.committed):
            table.counts[row, token] = 2 * request.output.count(token) + (token in request.prompt)


def make_pass(table, requests, padding):
    """A Batch with only the host's fields filled in. A request of None is padding."""

    def column(name):
        return [getattr(request, name) if request else 0 for request in requests]

    def upload(values):
        return _junk(len(values)).copy_(torch.tensor(values))

    num_tokens = sum(column("num_new")) + padding
    num_logit_rows = sum(column("num_logit_rows")) + padding
    return Batch(
        rows=upload(column("row")),
        offsets=upload(column("offset")),
        query_starts=upload([0, *accumulate(column("num_new"))]),
        logit_starts=upload([0, *accumulate(column("num_logit_rows"))]),
        token_ids=_junk(num_tokens),
        positions=_junk(num_tokens),
        ancestors=_junk(num_tokens, dtype=torch.int64),
        slots=_junk(len(table.block_ids), num_tokens),
        parent_slots=_junk(len(table.block_ids), num_tokens),
        context_lens=_junk(len(requests)),
        block_starts=_junk(len(requests)),
        logit_tokens=_junk(num_logit_rows),
        logit_owners=_junk(num_logit_rows),
        temperature=_junk(num_logit_rows, dtype=torch.float32),
        keys=_junk(num_logit_rows, dtype=torch.int64),
    )


def _junk(*shape, dtype=torch.int32):
    """A view that is only aligned to its item size, like the fields of a packed buffer."""
    return torch.full((1 + torch.Size(shape).numel(),), JUNK, dtype=dtype)[1:].view(shape)
