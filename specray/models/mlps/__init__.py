"""An MLP is the part of a layer that works on each token alone."""

from collections.abc import Callable

from torch import Tensor

# From the normed input to this rank's term of the output; [T, hidden size] each.
Mlp = Callable[[Tensor], Tensor]
