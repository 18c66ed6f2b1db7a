"""The C kernels. Activations are float32, and a row gets the same bits in any batch."""

import torch
from torch import Tensor

import specray_kernels.cpu._native as native
from specray_kernels.cpu.arena import Arena
from specray_kernels.cpu.panels import PANEL, pack_codes, pack_floats
from specray_kernels.operands import AttentionParams, Matrix, Ragged, RopeParams
from specray_kernels.quantized import Quantized, Weight
from specray_kernels.reference import ReferenceOps
from specray_kernels.reference.experts import one_of
from specray_kernels.table import Acceptance, Batch, Table

LEVELS = ("portable", "avx2", "avx512")

# `enum format` of kernels.h
_FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, "fp8": 3, "int8": 4, "int4": 5}


class CpuOps(ReferenceOps):
    def __init__(self, num_threads: int, max_level: str = "avx512") -> None:
        """`max_level` is the highest of LEVELS to use, if the processor has it."""
        super().__init__()
        if max_level not in LEVELS:
            raise ValueError(f"the CPU kernels are {', '.join(LEVELS)}, not {max_level!r}")
        self._level = min(LEVELS.index(max_level), native.best_level())
        self.name = LEVELS[self._level]
        self._arena = Arena()
        native.set_num_threads(num_threads)

    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        if isinstance(weight, Quantized):
            data, grouping = pack_codes(weight, self._arena), weight.grouping
        else:
            data, grouping = pack_floats(weight, self._arena), None
        bias = bias if bias is None else self._to_device(bias)
        return Matrix(data, weight.shape[-2], weight.shape[-1], bias, grouping)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        num_rows, grouping = x.shape[0], matrix.grouping
        out = x.new_empty(num_rows, matrix.num_outputs)
        native.linear(
            self._level,
            out.data_ptr(),
            x.data_ptr(),
            matrix.data.data_ptr(),
            _FORMATS[grouping.format if grouping else matrix.data.dtype],
            num_rows,
            matrix.num_outputs,
            matrix.num_inputs,
            *((grouping.size, grouping.num_unused) if grouping else (0, 0)),
        )
        return out if matrix.bias is None else out.add_(matrix.bias)

    def embed(self, ids: Tensor, matrix: Matrix) -> Tensor:
        inside = ids.clamp(0, matrix.num_outputs - 1)
        return matrix.data[inside // PANEL, :, inside % PANEL].float() * (inside == ids)[:, None]

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = torch.empty_like(x)
        native.add_rms_norm(
            self._level,
            out.data_ptr(),
            x.data_ptr(),
            residual.data_ptr(),
            weight.data_ptr(),
            eps,
            *x.shape,
        )
        return out

    def linear_by_head(self, x: Tensor, stack: Matrix) -> Tensor:
        heads = enumerate(x.unbind(1))
        return torch.stack([self.linear(y.contiguous(), one_of(stack, i)) for i, y in heads], 1)

    def rope_store(
        self, qkv: Tensor, heads: AttentionParams, rope: RopeParams, cache: Tensor, ragged: Ragged
    ) -> None:
        if rope.value_norm or not _is_plain(qkv, heads):
            return super().rope_store(qkv, heads, rope, cache, ragged)
        native.rope_store(
            self._level,
            _layer_struct(qkv, heads, cache),
            rope.cos_sin.data_ptr(),
            0 if rope.qk_norm is None else rope.qk_norm.data_ptr(),
            rope.eps,
            ragged.positions.data_ptr(),
            ragged.slots.data_ptr(),
            qkv.shape[0],
        )

    def attention(
        self,
        qkv: Tensor,
        heads: AttentionParams,
        cache: Tensor,
        ragged: Ragged,
        selected: Tensor | None = None,
    ) -> Tensor:
        if not _is_plain(qkv, heads):
            return super().attention(qkv, heads, cache, ragged, selected)
        out = qkv.new_empty(qkv.shape[0], heads.num_heads * heads.head_dim)
        native.attention(
            self._level,
            _layer_struct(qkv, heads, cache),
            out.data_ptr(),
            ragged.positions.data_ptr(),
            ragged.query_starts.data_ptr(),
            ragged.context_lens.data_ptr(),
            ragged.block_starts.data_ptr(),
            ragged.block_ids.data_ptr(),
            ragged.ancestors.data_ptr(),
            ragged.context_lens.numel(),
            heads.window,
            heads.first_position,
        )
        return out

    def gather(self, table: Table, batch: Batch) -> None:
        native.gather(_table_struct(table), _batch_struct(batch))

    def accept(self, table: Table, batch: Batch, sampled: Tensor) -> Acceptance:
        committed = torch.empty_like(sampled)
        num_kept = torch.empty_like(batch.rows)
        sources = torch.empty_like(batch.token_ids)
        native.accept(
            _table_struct(table),
            _batch_struct(batch),
            committed.data_ptr(),
            num_kept.data_ptr(),
            sources.data_ptr(),
            sampled.data_ptr(),
            sampled.numel(),
        )
        return Acceptance(committed, num_kept, sources)

    def set_nodes(self, table: Table, batch: Batch, ids: Tensor, node: int) -> None:
        pointers = table.draft_ids.data_ptr(), batch.logit_owners.data_ptr(), ids.data_ptr()
        native.set_nodes(*pointers, *ids.shape, node)

    def penalize(self, logits: Tensor, first_id: int, table: Table, batch: Batch) -> None:
        structs = _table_struct(table), _batch_struct(batch)
        native.penalize(self._level, *structs, logits.data_ptr(), logits.shape[1], first_id)

    def truncate(
        self, logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor
    ) -> None:
        pointers = (x.data_ptr() for x in (logits, temperature, top_k, top_p, min_p))
        native.truncate(self._level, *pointers, *logits.shape)

    def sample(
        self, logits: Tensor, temperature: Tensor, keys: Tensor, first_id: int
    ) -> tuple[Tensor, Tensor]:
        scores = torch.empty_like(temperature)
        ids = torch.empty_like(temperature, dtype=torch.int32)
        pointers = (x.data_ptr() for x in (scores, ids, logits, temperature, keys))
        native.sample(self._level, *pointers, *logits.shape, first_id)
        return scores, ids

    def rank(
        self, logits: Tensor, temperature: Tensor, keys: Tensor, count: int
    ) -> tuple[Tensor, Tensor]:
        num_rows, width = logits.shape
        scores = logits.new_empty((num_rows, count))
        ids = torch.empty_like(scores, dtype=torch.int32)
        pointers = map(Tensor.data_ptr, (scores, ids, logits, temperature, keys))
        native.rank(self._level, *pointers, num_rows, width, count)
        return scores, ids


def _is_plain(qkv: Tensor, heads: AttentionParams) -> bool:
    width = (heads.num_heads + 2 * heads.num_kv_heads) * heads.head_dim
    extras = heads.sinks is not None or heads.soft_cap or heads.latent_dim
    return qkv.shape[1] == width and heads.scale == heads.head_dim**-0.5 and not extras


def _layer_struct(qkv: Tensor, heads: AttentionParams, cache: Tensor) -> tuple[int, ...]:
    """`struct layer` of kernels.h."""
    _, num_blocks, num_kv_heads, block_size, head_dim = cache.shape
    sizes = heads.num_heads, num_kv_heads, head_dim, num_blocks, block_size
    return qkv.data_ptr(), cache.data_ptr(), *sizes


def _table_struct(table: Table) -> tuple[int, ...]:
    """`struct table` of table.h."""
    return (
        table.token_ids.data_ptr(),
        table.num_tokens.data_ptr(),
        table.num_computed.data_ptr(),
        table.draft_ids.data_ptr(),
        table.parents.data_ptr(),
        table.block_ids.data_ptr(),
        table.temperature.data_ptr(),
        table.seeds.data_ptr(),
        table.penalties.data_ptr(),
        table.counts.data_ptr(),
        *table.block_ids.shape,
        table.block_size,
        table.token_ids.shape[1],
        table.counts.shape[1],
    )


def _batch_struct(batch: Batch) -> tuple[int, ...]:
    """`struct batch` of table.h."""
    return (
        batch.rows.data_ptr(),
        batch.offsets.data_ptr(),
        batch.query_starts.data_ptr(),
        batch.logit_starts.data_ptr(),
        batch.token_ids.data_ptr(),
        batch.positions.data_ptr(),
        batch.ancestors.data_ptr(),
        batch.slots.data_ptr(),
        batch.parent_slots.data_ptr(),
        batch.context_lens.data_ptr(),
        batch.block_starts.data_ptr(),
        batch.logit_tokens.data_ptr(),
        batch.logit_owners.data_ptr(),
        batch.temperature.data_ptr(),
        batch.keys.data_ptr(),
        batch.rows.numel(),
        batch.token_ids.numel(),
        batch.keys.numel(),
    )
