"""Dense MLPs, and mixtures of experts."""

from dataclasses import dataclass
from typing import Literal

Activation = Literal["silu", "gelu_tanh", "gpt_oss"]  # as `specray_kernels` defines them


@dataclass(frozen=True)
class DenseSpec:
    """A gated MLP."""

    intermediate_size: int
    bias: bool = False
    activation: Activation = "silu"

    def count_parameters(self, hidden_size: int) -> int:
        return 3 * self.intermediate_size * hidden_size


@dataclass(frozen=True)
class MoeSpec:
    """A mixture of experts."""

    num_experts: int
    top_k: int  # experts for each token
    intermediate_size: int  # of one expert
    renormalize: bool  # whether a token's weights are made to add up to 1, before `scale`
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    activation: Activation = "silu"
    shared: DenseSpec | None = None  # an MLP that every token passes as well
    scale: float = 1.0
    num_groups: int = 1
    top_k_groups: int = 1  # a token's experts all come from this many groups

    def __post_init__(self) -> None:
        if self.num_experts and not 0 < self.top_k <= self.num_experts:
            raise ValueError(f"a token cannot have {self.top_k} of {self.num_experts} experts")

    def count_parameters(self, hidden_size: int) -> int:
        shared = self.shared.count_parameters(hidden_size) if self.shared else 0
        return 3 * self.num_experts * self.intermediate_size * hidden_size + shared
