"""A mixer is the part of a layer that carries information from token to token."""

from typing import Any, Protocol

from torch import Tensor

from specray.protocol.caches import CacheSpec
from specray_kernels import Ragged


class Mixer(Protocol):
    """One rank's shard. `x` is the layer's normed input, and `cache` is allocated by `cache_spec`.

    A `PagedCache` is a tensor, and a pass writes its tokens into it. A `RecurrentCache` is
    `RecurrentBuffers`. A state cannot be rewound when a draft is rejected, so a pass only reads
    `states`, and writes to `inputs` what `commit` needs to replay its tokens.
    """

    cache_spec: CacheSpec

    def forward(self, x: Tensor, cache: Any, ragged: Ragged, rows: Tensor | None = None) -> Tensor:
        """This rank's term of the output: [T, hidden size], or only the tokens `rows` of that."""

    def store(self, x: Tensor, cache: Any, ragged: Ragged) -> object:
        """Write to the cache what `forward` would. It is called when no output is wanted."""

    def commit(self, cache: Any, ragged: Ragged, num_kept: Tensor) -> None:
        """Replay each request's first `num_kept` [B] tokens of the last pass into its state.

        Only recurrent mixers need this.
        """
        return
