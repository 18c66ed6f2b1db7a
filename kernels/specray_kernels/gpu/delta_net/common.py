"""What the delta net's kernels share. In each, `num_kept` is None in a pass."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from specray_kernels.operands import DeltaNetParams
from specray_kernels.table import MAX_DRAFT_NODES

# A draft is verified token by token, so that it rounds as decoding does.
MAX_RECURRENT_TOKENS = tl.constexpr(MAX_DRAFT_NODES + 1)
# Arguments that vary in size or lie at any offset of a buffer, and must not compile anew.
VARYING = ["query_starts", "block_starts", "block_ids", "num_kept", "num_requests"]


class Prepared(NamedTuple):
    """Each token's operands of the delta rule. Only those of tokens that are run are written."""

    qkv: Tensor  # [T, 2 * key heads + value heads, DIM], each head padded with zeros
    log_decays: Tensor  # [T, value heads] float32
    betas: Tensor  # [T, value heads] float32


def head_constants(net: DeltaNetParams) -> dict[str, int]:
    return {
        "KEY_HEADS": net.num_key_heads,
        "VALUE_HEADS": net.num_value_heads,
        "KEY_DIM": net.key_dim,
        "VALUE_DIM": net.value_dim,
        "DIM": triton.next_power_of_2(max(net.key_dim, net.value_dim, 16)),
    }


@triton.jit
def find_tokens(query_starts, num_kept, request):
    """A request's first token, and how many of its tokens are run."""
    first = tl.load(query_starts + request)
    count = tl.load(query_starts + request + 1) - first
    if num_kept is not None:
        count = tl.minimum(count, tl.load(num_kept + request))
    return first, count


@triton.jit
def find_qkv(
    qkv, tokens, head, KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, DIM: tl.constexpr
):
    """Where the queries, the keys and the values of a value head start in `Prepared.qkv`."""
    rows = qkv + tokens * ((2 * KEY_HEADS + VALUE_HEADS) * DIM)
    queries = rows + head // (VALUE_HEADS // KEY_HEADS) * DIM
    return queries, queries + KEY_HEADS * DIM, rows + (2 * KEY_HEADS + head) * DIM


@triton.jit
def sum_rows(x, INVARIANT: tl.constexpr):
    """`tl.sum` adds in the order of the compiler's layout, in which a pass and a commit may differ.
    Sums of two terms have only one order."""
    if INVARIANT:
        for _ in tl.static_range(16):
            if x.shape[0] > 2:
                x = tl.sum(tl.reshape(x, 2, x.shape[0] // 2, x.shape[1]), 0)
    return tl.sum(x, 0)


@triton.jit
def norm_and_gate(x, weight, gates, eps, VALUE_DIM: tl.constexpr):
    """The RMSNorm along the first axis, times SiLU(gates)."""
    gates = gates.to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x, 0) / VALUE_DIM + eps) * weight * (gates * tl.sigmoid(gates))
