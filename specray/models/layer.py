"""The layers that families compose from mixers, MLPs and norms."""

from dataclasses import dataclass

from torch import Tensor

from specray.models.base import Cache
from specray.models.mixers import Mixer
from specray.models.mlps import Mlp
from specray.models.norm import RmsNorm
from specray.models.parallel import Group
from specray.models.sharding import ShardLoader
from specray_kernels import Matrix, Ragged


@dataclass(frozen=True, slots=True)
class Layer:
    """A pre-norm layer: h += mixer(input_norm(h)), and then h += mlp(mlp_norm(h)).

    A family that places its norms otherwise overrides `forward`.
    """

    group: Group
    input_norm: RmsNorm
    mixer: Mixer
    mlp_norm: RmsNorm
    mlp: Mlp

    @staticmethod
    def load(loader: ShardLoader, name: str, mixer: Mixer, mlp: Mlp) -> "Layer":
        """Loads the norms, by the names that Llama gives them."""
        input_norm, mlp_norm = (
            loader.norm(f"{name}.{x}_layernorm") for x in ("input", "post_attention")
        )
        return Layer(loader.group, input_norm, mixer, mlp_norm, mlp)

    def forward(
        self,
        x: Tensor,  # after `input_norm`, which the caller fuses with the previous layer's addition
        residual: Tensor,
        cache: Cache,
        ragged: Ragged,
        rows: Tensor | None = None,  # if given, `residual` and the result have only these tokens
    ) -> Tensor:
        """The layer's output is the result plus `residual`, which is updated in place."""
        x = self.group.sum(self.mixer.forward(x, cache, ragged, rows))
        return self.group.sum(self.mlp(self.mlp_norm.add_and_norm(x, residual)))


@dataclass(frozen=True, slots=True)
class MtpLayer:
    """The weights of a multi-token prediction layer, in the order in which they are applied."""

    token_norm: RmsNorm  # of the next token's embedding
    state_norm: RmsNorm  # of the target's last hidden state
    projection: Matrix  # of those two, concatenated
    layer: Layer
    final_norm: RmsNorm
    state_first: bool  # whether the state comes before the token in the concatenation
    reads_normed: bool  # whether the state is taken after the target's final norm
