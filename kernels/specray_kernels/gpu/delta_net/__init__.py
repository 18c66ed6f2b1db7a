"""The gated delta net. A pass and a commit run the same kernels.

One prepares all tokens at once. Then each request's state is carried through its tokens: one by
one if they are few, and else chunk by chunk. A pass writes outputs and drops the state. A commit
stops after the kept tokens, and writes only the state.

Chunks round otherwise than single tokens do, so with `batch_invariant` prompts go one by one too.
"""

from torch import Tensor

from specray_kernels.gpu.delta_net.chunked import scan_chunks
from specray_kernels.gpu.delta_net.common import MAX_RECURRENT_TOKENS
from specray_kernels.gpu.delta_net.prepare import prepare
from specray_kernels.gpu.delta_net.recurrent import recur
from specray_kernels.operands import DeltaNetParams, Ragged


def forward(
    qkvz: Tensor,
    ba: Tensor,
    net: DeltaNetParams,
    states: Tensor,
    inputs: Tensor,
    ragged: Ragged,
    batch_invariant: bool,
) -> Tensor:
    out = qkvz.new_empty(len(qkvz), net.num_value_heads * net.value_dim)
    gates = qkvz[:, net.num_channels :]
    prepared = prepare(qkvz, ba, net, states, ragged, batch_invariant, copy_to=inputs)
    recur(prepared, net, states, ragged, batch_invariant, out=out, gates=gates)
    if len(qkvz) > MAX_RECURRENT_TOKENS.value and not batch_invariant:
        scan_chunks(prepared, net, states, ragged, out=out, gates=gates)
    return out


def commit(
    net: DeltaNetParams,
    states: Tensor,
    inputs: Tensor,
    ragged: Ragged,
    num_kept: Tensor,
    batch_invariant: bool,
) -> None:
    inputs = inputs[: len(ragged.slots)]
    ba = inputs[:, net.num_channels :]
    prepared = prepare(inputs, ba, net, states, ragged, batch_invariant, num_kept=num_kept)
    recur(prepared, net, states, ragged, batch_invariant, inputs=inputs, num_kept=num_kept)
    if len(inputs) > MAX_RECURRENT_TOKENS.value and not batch_invariant:
        scan_chunks(prepared, net, states, ragged, num_kept=num_kept)
