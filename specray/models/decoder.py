"""One rank's shard of the decoder that all supported families share."""

import torch
from torch import Tensor

from specray.models.checkpoint import Weights
from specray.models.loader import Layer, ShardLoader
from specray.models.parallel import Group
from specray.models.spec import ModelSpec
from specray_kernels import Ops, Ragged


class Decoder:
    def __init__(
        self, spec: ModelSpec, weights: Weights, ops: Ops, group: Group, max_model_len: int
    ) -> None:
        self.spec = spec
        self.ops = ops
        self.group = group
        loader = ShardLoader(spec, weights, ops, group, max_model_len)
        self._first_id = group.share(spec.vocab_size).start
        self._embedding = loader.vocabulary("model.embed_tokens")
        self._layers = [loader.layer(index) for index in range(len(spec.windows))]
        self._norm = loader.norm("model.norm")
        self._lm_head = self._embedding if spec.tied_embeddings else loader.vocabulary("lm_head")
        weights.check_all_read()

    def new_cache(self, num_blocks: int, block_size: int) -> list[Tensor]:
        """Each layer's, uninitialised: on a CPU, only the blocks in use take up memory."""
        heads = self._layers[0].heads
        shape = len(self._layers), 2, num_blocks, heads.num_kv_heads, block_size, heads.head_dim
        return list(torch.empty(shape, dtype=self.ops.activation_dtype, device=self.ops.device))

    def forward(
        self, token_ids: Tensor, logit_rows: Tensor, ragged: Ragged, cache: list[Tensor]
    ) -> Tensor:
        """Store the tokens' KV, and return [R, this rank's share of the vocabulary] logits."""
        ops, eps = self.ops, self.spec.eps
        x = self.group.sum(ops.embed(token_ids - self._first_id, self._embedding))
        residual = torch.zeros_like(x)
        for layer, layer_cache in zip(self._layers, cache, strict=True):
            x = self._attention(layer, x, residual, layer_cache, ragged)
            x = self._mlp(layer, x, residual)
        x = ops.add_rms_norm(x, residual, self._norm, eps)
        return ops.logits(x.index_select(0, logit_rows), self._lm_head)

    def _attention(
        self, layer: Layer, x: Tensor, residual: Tensor, cache: Tensor, ragged: Ragged
    ) -> Tensor:
        ops = self.ops
        x = ops.add_rms_norm(x, residual, layer.attention_norm, self.spec.eps)
        qkv = ops.linear(x, layer.qkv)
        ops.rope_store(qkv, layer.heads, cache, ragged)
        x = ops.attention(qkv, layer.heads, cache, ragged)
        return self.group.sum(ops.linear(x, layer.output))

    def _mlp(self, layer: Layer, x: Tensor, residual: Tensor) -> Tensor:
        ops = self.ops
        x = ops.add_rms_norm(x, residual, layer.mlp_norm, self.spec.eps)
        x = ops.silu_mul(ops.linear(x, layer.gate_up))
        return self.group.sum(ops.linear(x, layer.down))
