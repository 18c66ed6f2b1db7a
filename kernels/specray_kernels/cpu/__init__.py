"""The C kernels. Activations are float32, and a row gets the same bits in any batch."""

from collections.abc import Callable

import torch
from torch import Tensor

import specray_kernels.cpu._native as native
from specray_kernels.cpu import structs
from specray_kernels.cpu.arena import Arena
from specray_kernels.cpu.panels import pack_codes, pack_floats, read_rows
from specray_kernels.cpu.recorder import Recorder
from specray_kernels.cpu.workspace import Workspace
from specray_kernels.interface import Ops
from specray_kernels.operands import (
    Activation,
    AttentionParams,
    DeltaNetParams,
    Experts,
    IndexerParams,
    Matrix,
    Ragged,
    RopeParams,
    Routing,
)
from specray_kernels.quantized import Quantized, Weight
from specray_kernels.recording import Replay
from specray_kernels.reference import ReferenceOps
from specray_kernels.reference.unpacking import UnpackingOps
from specray_kernels.table import Acceptance, Batch, Table

LEVELS = ("portable", "avx2", "avx512")


class CpuOps(ReferenceOps):
    """Each op allocates its results and makes one native call. _native.pyi says how."""

    def __init__(self, num_threads: int, max_level: str = "avx512") -> None:
        """`max_level` is the highest of LEVELS to use, if the processor has it."""
        super().__init__()
        if max_level not in LEVELS:
            raise ValueError(f"the CPU kernels are {', '.join(LEVELS)}, not {max_level!r}")
        self._level = min(LEVELS.index(max_level), native.best_level())
        self.name = LEVELS[self._level]
        self._arena = Arena()
        self._workspace = Workspace()
        native.set_num_threads(num_threads)

    def reference(self) -> Ops:
        return UnpackingOps(self, read_rows)

    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        sizes = weight.shape[-2], weight.shape[-1]
        bias = bias if bias is None else self._to_device(bias)
        if not isinstance(weight, Quantized):
            return Matrix(pack_floats(weight, self._arena), *sizes, bias)
        factors = None if weight.factors is None else self._to_device(weight.factors)
        order = None if weight.input_order is None else weight.input_order.int().contiguous()
        data = pack_codes(weight, self._arena)
        return Matrix(data, *sizes, bias, weight.grouping, factors=factors, input_order=order)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        num_rows, width = x.shape
        out = x.new_empty(num_rows, matrix.num_outputs)
        native.linear(self._level, structs.matrix(matrix), out, x, num_rows, 1, width, 0)
        return out

    def linear_by_head(self, x: Tensor, stack: Matrix) -> Tensor:
        out = x.new_empty(*x.shape[:2], stack.num_outputs)
        native.linear(self._level, structs.matrix(stack), out, x, x.shape[:2], x.stride()[:2])
        return out

    def embed(self, ids: Tensor, matrix: Matrix) -> Tensor:
        out = ids.new_empty(ids.shape[0], matrix.num_inputs, dtype=torch.float32)
        native.embed(self._level, structs.embedding(matrix), out, ids.int(), ids.shape)
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = x.new_empty(x.shape)
        native.rms_norm(self._level, out, x, weight, float(eps), x.shape, x.stride(0))
        return out

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = torch.empty_like(x)
        native.add_rms_norm(self._level, out, x, residual, weight, float(eps), x.shape)
        return out

    def gate(self, gates: Tensor, values: Tensor, activation: Activation) -> Tensor:
        out = torch.empty_like(gates, memory_format=torch.contiguous_format)
        sizes = gates.shape, gates.stride(0), values.stride(0)
        native.gate(self._level, out, gates, values, structs.ACTIVATIONS[activation], sizes)
        return out

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        native.soft_cap(self._level, logits, float(cap), logits.shape)

    def route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        weights = logits.new_empty(logits.shape[0], routing.top_k)
        ids = torch.empty_like(weights, dtype=torch.int32)
        native.route(
            self._level,
            (weights, ids, logits, routing.bias, float(routing.scale), logits.shape),
            (routing.top_k, routing.scoring == "softmax", routing.renormalize),
            (routing.num_groups, routing.top_k_groups),
        )
        return weights, ids

    def mix_experts(self, x: Tensor, experts: Experts, weights: Tensor, ids: Tensor) -> Tensor:
        out = torch.empty_like(x)
        stacks = structs.matrix(experts.gate_up), structs.matrix(experts.down)
        settings = experts.down.data.shape[0], structs.ACTIVATIONS[experts.activation], ids.shape
        native.mix_experts(self._level, stacks, out, x, weights, ids, settings)
        return out

    def rotate(self, x: Tensor, cos_sin: Tensor, positions: Tensor) -> None:
        native.rotate(self._level, x, cos_sin, positions, x.shape, x.stride()[:2])

    def rope_store(
        self, qkv: Tensor, heads: AttentionParams, rope: RopeParams, cache: Tensor, ragged: Ragged
    ) -> None:
        native.rope_store(
            self._level,
            (cache, cache.shape),
            (qkv, rope.cos_sin, rope.qk_norm, ragged.positions, ragged.slots),
            (float(rope.eps), rope.value_norm, qkv.shape[0], heads.num_heads, qkv.stride(0)),
        )

    def attention(
        self,
        queries: Tensor,
        heads: AttentionParams,
        cache: Tensor,
        ragged: Ragged,
        selected: Tensor | None = None,
    ) -> Tensor:
        out = queries.new_empty(queries.shape[0], heads.num_heads * heads.value_dim)
        job = (
            (cache, cache.shape, structs.ragged(ragged)),
            (out, queries, heads.sinks, float(heads.scale), float(heads.soft_cap)),
            (queries.stride(0), heads.num_heads, heads.window, heads.first_position),
        )
        if heads.latent_dim:
            sizes = 0 if selected is None else selected.shape[1], heads.head_dim, heads.latent_dim
            native.latent_attention(self._level, job, selected, sizes)
        elif selected is None:
            native.attention(self._level, job)
        else:
            raise ValueError("attention to selected entries needs a latent cache")
        return out

    def select_keys(
        self,
        queries: Tensor,
        weights: Tensor,
        indexer: IndexerParams,
        cache: Tensor,
        ragged: Ragged,
    ) -> Tensor:
        out = ragged.slots.new_empty(queries.shape[0], indexer.top_k)
        context = cache, cache.shape, structs.ragged(ragged)
        sizes = indexer.num_heads, indexer.head_dim, indexer.top_k, indexer.first_position
        native.select_keys(self._level, context, out, queries, weights, sizes)
        return out

    def delta_net(
        self,
        qkvz: Tensor,
        ba: Tensor,
        net: DeltaNetParams,
        states: Tensor,
        inputs: Tensor,
        ragged: Ragged,
    ) -> Tensor:
        out = qkvz.new_empty(qkvz.shape[0], net.num_value_heads * net.value_dim)
        recurrence = structs.recurrence(net, states, inputs, ragged)
        strides = qkvz.stride(0), ba.stride(0)
        native.delta_net(self._level, recurrence, out, qkvz, ba, net.norm, float(net.eps), strides)
        return out

    def commit_delta_net(
        self, net: DeltaNetParams, states: Tensor, inputs: Tensor, ragged: Ragged, num_kept: Tensor
    ) -> None:
        recurrence = structs.recurrence(net, states, inputs, ragged)
        native.commit_delta_net(self._level, recurrence, num_kept)

    def gather(self, table: Table, batch: Batch) -> None:
        native.gather(structs.table(table), structs.batch(batch))

    def accept(self, table: Table, batch: Batch, sampled: Tensor) -> Acceptance:
        results = tuple(map(torch.empty_like, (sampled, batch.rows, batch.token_ids)))
        native.accept(structs.table(table), structs.batch(batch), results, sampled, sampled.numel())
        return Acceptance(*results)

    def set_nodes(self, table: Table, batch: Batch, ids: Tensor, node: int) -> None:
        native.set_nodes(table.draft_ids, batch.logit_owners, ids, ids.shape, node)

    def penalize(self, logits: Tensor, first_id: int, table: Table, batch: Batch) -> None:
        records = structs.table(table), structs.batch(batch)
        native.penalize(self._level, records, logits, logits.shape[1], first_id)

    def truncate(
        self, logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor
    ) -> None:
        native.truncate_logits(self._level, logits, temperature, top_k, top_p, min_p, logits.shape)

    def sample(
        self, logits: Tensor, temperature: Tensor, keys: Tensor, first_id: int
    ) -> tuple[Tensor, Tensor]:
        scores = torch.empty_like(temperature)
        ids = torch.empty_like(temperature, dtype=torch.int32)
        native.sample(self._level, scores, ids, logits, temperature, keys, logits.shape, first_id)
        return scores, ids

    def rank(
        self, logits: Tensor, temperature: Tensor, keys: Tensor, count: int
    ) -> tuple[Tensor, Tensor]:
        scores = logits.new_empty(logits.shape[0], count)
        ids = torch.empty_like(scores, dtype=torch.int32)
        native.rank(self._level, scores, ids, logits, temperature, keys, logits.shape, count)
        return scores, ids

    def record(self, run: Callable[[], Tensor]) -> tuple[Tensor, Replay | None]:
        return Recorder(self._workspace, self._level).record(run)
