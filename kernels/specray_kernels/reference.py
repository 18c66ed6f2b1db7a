"""Every op in plain PyTorch: the oracle for the other back ends, and their fallback."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from specray_kernels import noise, reference_table
from specray_kernels.interface import AttentionParams, Matrix, Ops, Ragged
from specray_kernels.quantized import Weight, widen
from specray_kernels.table import MAX_DRAFT_NODES, Acceptance, Batch, Table


class ReferenceOps(Ops):
    def __init__(
        self, device: torch.device | str = "cpu", activation_dtype: torch.dtype = torch.float32
    ) -> None:
        self.name = "reference"
        self.device = torch.device(device)
        self.activation_dtype = activation_dtype
        self.capturable = False

    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        data = self._to_device(widen(weight))
        return Matrix(
            data, data.shape[-2], data.shape[-1], bias if bias is None else self._to_device(bias)
        )

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return F.linear(x, matrix.data, matrix.bias)

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        if x.is_cuda and x.dtype != torch.float32:
            return torch.mm(x, matrix.data.T, out_dtype=torch.float32)
        return self.linear(x, matrix).float()

    def grouped_linear(self, x: Tensor, matrix: Matrix, starts: Tensor) -> Tensor:
        return torch.cat(
            [
                self.linear(rows, replace(matrix, data=matrix.data[expert]))
                for expert, rows in enumerate(x.split(starts.diff().tolist()))
                if len(rows)
            ]
        )

    def embed(self, ids: Tensor, matrix: Matrix) -> Tensor:
        inside = ids.clamp(0, matrix.num_outputs - 1)
        return matrix.data[inside] * (inside == ids)[:, None]

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        residual += x
        return _rms_norm(residual.float(), weight, eps).to(x.dtype)

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.float().chunk(2, dim=1)
        return (F.silu(gate) * up).to(gate_up.dtype)

    def rope_store(
        self, qkv: Tensor, heads: AttentionParams, cache: Tensor, ragged: Ragged
    ) -> None:
        by_head = qkv.unflatten(1, (-1, heads.head_dim))
        sizes = [heads.num_heads, heads.num_kv_heads, heads.num_kv_heads]
        queries, keys, values = by_head.float().split(sizes, dim=1)
        if heads.qk_norm is not None:
            queries = _rms_norm(queries, heads.qk_norm[0], heads.eps)
            keys = _rms_norm(keys, heads.qk_norm[1], heads.eps)
        cos_sin = heads.cos_sin[ragged.positions, None]
        by_head[:, : heads.num_heads] = _rotate(queries, cos_sin)

        real = ragged.slots >= 0
        slots, block_size = ragged.slots[real], cache.shape[3]
        for half, new in zip(cache, (_rotate(keys, cos_sin), values), strict=True):
            half[slots // block_size, :, slots % block_size] = new[real].to(cache.dtype)

    def attention(
        self, qkv: Tensor, heads: AttentionParams, cache: Tensor, ragged: Ragged
    ) -> Tensor:
        queries = qkv.unflatten(1, (-1, heads.head_dim))[:, : heads.num_heads]
        out = torch.zeros_like(queries)
        starts, block_size = ragged.query_starts.tolist(), cache.shape[3]
        for request, length in enumerate(ragged.context_lens.tolist()):
            tokens = slice(starts[request], starts[request + 1])
            if tokens.start == tokens.stop:
                continue
            seen = _visible_entries(ragged, tokens, length, heads)
            # Other entries may lie in freed blocks, and a mask would not hide their NaN.
            context = seen.any(dim=0).nonzero()[:, 0]
            blocks = ragged.block_ids[ragged.block_starts[request] + context // block_size]
            keys, values = (half[blocks, :, context % block_size] for half in cache)
            out[tokens] = F.scaled_dot_product_attention(
                queries[tokens].transpose(0, 1).float(),
                keys.transpose(0, 1).float(),
                values.transpose(0, 1).float(),
                attn_mask=seen[:, context],
                enable_gqa=True,
            ).transpose(0, 1)
        return out.flatten(1).contiguous()

    def gather(self, table: Table, batch: Batch) -> None:
        reference_table.gather(table, batch)

    def accept(self, table: Table, batch: Batch, sampled: Tensor) -> Acceptance:
        return reference_table.accept(table, batch, sampled)

    def set_nodes(self, table: Table, batch: Batch, ids: Tensor, node: int) -> None:
        table.draft_ids[batch.logit_owners[: len(ids)], node] = ids[:, 0]

    def penalize(self, logits: Tensor, first_id: int, table: Table, batch: Batch) -> None:
        reference_table.penalize(logits, first_id, table, batch)

    def truncate(
        self, logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor
    ) -> None:
        ranked = logits.sort(dim=1, descending=True).values
        size = logits.shape[1]
        kth = ranked.gather(1, torch.where(top_k > 0, top_k, size).clamp(max=size)[:, None] - 1)
        mass = ((ranked - ranked[:, :1]) / _divisor(temperature)).exp() * (ranked >= kth)
        mass_above = mass.double().cumsum(1) - mass
        in_nucleus = (mass_above < top_p[:, None] * mass.sum(1, True)) | (top_p[:, None] >= 1)
        kept = (ranked >= kth) & in_nucleus & (mass >= min_p[:, None])
        cutoff = ranked.gather(1, kept.sum(1, True).clamp(min=1) - 1)
        logits.masked_fill_((logits < cutoff) & (temperature[:, None] > 0), -torch.inf)

    def sample(
        self, logits: Tensor, temperature: Tensor, keys: Tensor, first_id: int
    ) -> tuple[Tensor, Tensor]:
        ids = torch.arange(logits.shape[1], device=self.device) + first_id
        gumbel = noise.gumbel(keys[:, None], ids) * (temperature[:, None] > 0)
        scores, columns = (logits / _divisor(temperature) + gumbel).max(dim=1)
        return scores, (columns + first_id).int()

    def rank(
        self, logits: Tensor, temperature: Tensor, keys: Tensor, count: int
    ) -> tuple[Tensor, Tensor]:
        picks = []
        for _ in range(count):
            picks.append(self.sample(logits, temperature, keys, 0))
            logits.scatter_(1, picks[-1][1][:, None].long(), -torch.inf)
        scores, ids = (torch.stack(column, dim=1) for column in zip(*picks, strict=True))
        return scores * _divisor(temperature), ids

    def reject(
        self,
        logits: Tensor,
        temperature: Tensor,
        keys: Tensor,
        drafted: Tensor,
        draft_ids: Tensor,
        draft_probs: Tensor,
    ) -> None:
        rows = drafted >= 0
        token, scale = drafted[rows, None], _divisor(temperature[rows])
        target = (logits[rows] / scale).softmax(dim=1)
        draft = torch.zeros_like(target).scatter_add_(1, draft_ids[rows].long(), draft_probs[rows])
        threshold = noise.uniform(keys[rows, None], torch.zeros_like(token))
        accepted = threshold * draft.gather(1, token) < target.gather(1, token)
        residual = (target - draft).clamp(min=0)
        # Rounding can reject a token of two equal distributions, which leaves nothing to sample.
        accepted |= residual.sum(1, True) == 0
        certain = torch.zeros_like(target).scatter_(1, token.long(), 1.0)
        logits[rows] = torch.where(accepted, certain, residual).log() * scale

    def _to_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, self.activation_dtype, copy=True).contiguous()


def _visible_entries(ragged: Ragged, tokens: slice, length: int, heads: AttentionParams) -> Tensor:
    """[tokens, length] bool: which entries of their request's context the tokens attend to."""
    positions = ragged.positions[tokens, None]
    ancestors = reference_table.ancestor_mask(ragged.ancestors[tokens])
    draft_starts = positions + 1 - ancestors.sum(dim=1, keepdim=True)
    nodes = torch.arange(length, device=positions.device) - draft_starts
    is_ancestor = ancestors.gather(1, nodes.clamp(0, MAX_DRAFT_NODES - 1))
    on_path = (nodes < 0) | (is_ancestor & (nodes < MAX_DRAFT_NODES))
    path_positions = on_path.cumsum(dim=1) - 1
    in_window = path_positions > positions - (heads.window or length)
    return on_path & in_window & (path_positions >= heads.first_position)


def _divisor(temperature: Tensor) -> Tensor:
    return torch.where(temperature > 0, temperature, 1.0)[:, None]


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, weight.shape, weight.float(), eps)


def _rotate(x: Tensor, cos_sin: Tensor) -> Tensor:
    (first, second), (cos, sin) = x.chunk(2, dim=-1), cos_sin.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
