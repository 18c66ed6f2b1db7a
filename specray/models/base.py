"""What the runner and the drafters know of a model."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from specray.models.parallel import Group
from specray.models.specs.model import ModelSpec
from specray.protocol.caches import CacheSpec
from specray_kernels import Matrix, Ops, Ragged


class RecurrentBuffers(NamedTuple):
    """What is allocated for a `RecurrentCache`.

    A request's state is `states[ragged.block_ids[ragged.block_starts[request]]]`.
    """

    states: Tensor  # [states, state_size]
    inputs: Tensor  # [the most tokens in a pass, input_size]


Cache = Tensor | RecurrentBuffers  # what is allocated for a `CacheSpec`
Raggeds = Mapping[int, Ragged]  # the batch as each cache group sees it, by `CacheSpec.group`


class States(NamedTuple):
    """[T, hidden size] each."""

    embedded: Tensor  # what `Model.embed` gives
    tapped: list[Tensor]  # the inputs of the layers that were asked for
    last: Tensor  # the last layer's output
    normed: Tensor  # the same after the final norm


class Model(Protocol):
    """One rank's shard. `caches` always holds one entry for each of `cache_specs`."""

    spec: ModelSpec
    ops: Ops
    group: Group
    cache_specs: Sequence[CacheSpec]
    lm_head: Matrix  # this rank's share of the vocabulary

    def embed(self, token_ids: Tensor, table: Matrix | None = None) -> Tensor:
        """The embeddings as they are stored, also for a model that goes on to scale them.

        `table` replaces the model's own, and is split among the ranks like them.
        """

    def forward(
        self,
        token_ids: Tensor,
        caches: Sequence[Cache],
        raggeds: Raggeds,
        taps: tuple[int, ...] = (),
        rows: Tensor | None = None,  # if given, `last` and `normed` have only these tokens
    ) -> States:
        """Writes the tokens into the paged caches. Recurrent states stay as they are.

        If `rows` are fewer than the tokens, they ascend, and are the last ones of their requests.
        """

    def logits(self, normed: Tensor) -> Tensor:
        """[R, this rank's share of the vocabulary], in float32."""

    def commit(self, caches: Sequence[Cache], raggeds: Raggeds, num_kept: Tensor) -> None:
        """Advance the recurrent states by each request's first `num_kept` [B] tokens of the last
        `forward`."""
