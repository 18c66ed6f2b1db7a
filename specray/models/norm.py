"""RMSNorm, fused with the residual's addition."""

from dataclasses import dataclass, replace

from torch import Tensor

from specray_kernels import Ops


@dataclass(frozen=True, slots=True)
class RmsNorm:
    ops: Ops
    weight: Tensor  # float32
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.rms_norm(x, self.weight, self.eps)

    def add_and_norm(self, x: Tensor, residual: Tensor) -> Tensor:
        """Adds `x` to `residual` in place, and returns the norm of the sum."""
        return self.ops.add_rms_norm(x, residual, self.weight, self.eps)

    def scaled(self, factor: Tensor | float) -> "RmsNorm":
        """This norm followed by a multiplication, in one op."""
        return replace(self, weight=self.weight * factor)
