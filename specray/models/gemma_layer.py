"""Gemma's layer, and the two branches that Gemma 4 may add to it."""

from dataclasses import dataclass

from torch import Tensor

from specray.models.base import Cache
from specray.models.layer import Layer
from specray.models.mlps.experts import Router, load_experts
from specray.models.norm import RmsNorm
from specray.models.sharding import Shard, ShardLoader
from specray.models.specs.mlps import MoeSpec
from specray_kernels import Ragged


class ExpertsBranch:
    """Experts beside the dense MLP of the layer `name`. Each of the two has norms of its own."""

    def __init__(self, loader: ShardLoader, name: str, spec: MoeSpec) -> None:
        self._ops = loader.ops
        self._group = loader.group
        scale = loader.vector(f"{name}.router.scale", loader.hidden) * loader.hidden.total**-0.5
        self._router_norm = RmsNorm(loader.ops, scale, loader.spec.eps)
        self._router = Router(loader, f"{name}.router.proj", spec)
        experts = Shard.whole(spec.num_experts)
        self._expert_scales = loader.vector(f"{name}.router.per_expert_scale", experts)
        self._input_norm = loader.norm(f"{name}.pre_feedforward_layernorm_2")
        self._experts = load_experts(loader, f"{name}.experts", spec)
        self._dense_norm = loader.norm(f"{name}.post_feedforward_layernorm_1")
        self._output_norm = loader.norm(f"{name}.post_feedforward_layernorm_2")

    def __call__(self, residual: Tensor, dense: Tensor) -> Tensor:
        """The sum of both branches, given the output of the dense one."""
        weights, ids = self._router(self._router_norm(residual))
        weights = weights * self._expert_scales[ids]
        x = self._ops.mix_experts(self._input_norm(residual), self._experts, weights, ids)
        return self._output_norm(self._group.sum(x)).add_(self._dense_norm(dense))


class EmbeddingBranch:
    """Adds the token's embedding for the layer `name`, through a gate on the hidden state.

    Every rank has all of it, since its matrices are too small to pay for a sum among the ranks.
    """

    def __init__(self, loader: ShardLoader, name: str, size: int, output_scale: Tensor) -> None:
        self._ops = loader.ops
        self._gate = loader.column_parallel({f"{name}.per_layer_input_gate": Shard.whole(size)})
        self._projection = loader.replicated(f"{name}.per_layer_projection", size)
        self._norm = loader.norm(f"{name}.post_per_layer_input_norm").scaled(output_scale)

    def __call__(self, residual: Tensor, embedding: Tensor) -> Tensor:
        x = self._ops.gate(self._ops.linear(residual, self._gate), embedding, "gelu_tanh")
        return self._norm(self._ops.linear(x, self._projection))


@dataclass(frozen=True, slots=True)
class GemmaLayer(Layer):
    """The outputs of the mixer and the MLP are normed too, once the ranks have summed them."""

    post_mixer_norm: RmsNorm
    post_mlp_norm: RmsNorm
    experts: ExpertsBranch | None = None
    embedding_branch: EmbeddingBranch | None = None
    # [1]. It multiplies the layer's whole output. The weight of the last norm already includes it.
    scalar: Tensor | None = None

    def forward(
        self,
        x: Tensor,
        residual: Tensor,
        cache: Cache,
        ragged: Ragged,
        rows: Tensor | None = None,
        embedding: Tensor | None = None,  # for `embedding_branch`, with the tokens of `residual`
    ) -> Tensor:
        x = self.post_mixer_norm(self.group.sum(self.mixer.forward(x, cache, ragged, rows)))
        x = self.group.sum(self.mlp(self.mlp_norm.add_and_norm(x, residual)))
        x = self.post_mlp_norm(self.experts(residual, x) if self.experts else x)
        if self.embedding_branch:
            assert embedding is not None
            x = self.embedding_branch(residual.add_(x), embedding)
        if self.scalar is not None:
            residual.mul_(self.scalar)
        return x
