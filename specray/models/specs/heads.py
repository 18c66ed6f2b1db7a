"""Drafting heads."""

from collections.abc import Sequence
from dataclasses import dataclass

from specray.models.specs.model import LayerSpec, ModelSpec, Source


@dataclass(frozen=True)
class HeadSpec(Source):
    """A drafting head."""

    model: ModelSpec  # read from the head's own config if that describes a layer; else the target's
    num_parameters: int

    @property
    def max_depth(self) -> int | None:
        """The longest draft that it can make, if there is a limit."""
        return None

    @property
    def num_draft_slots(self) -> int:
        """The cache slots that it writes however short the draft, from the last token's on."""
        return 0

    @property
    def reads_draft(self) -> bool:
        """Whether its guess at a position depends on the tokens drafted before that position."""
        return True

    @property
    def layers(self) -> Sequence[LayerSpec]:
        """Those that have a cache of their own."""
        return ()

    @property
    def num_kept_features(self) -> int:
        """The values that a rank keeps of each token, beside those caches."""
        return self.model.hidden_size


@dataclass(frozen=True)
class MedusaSpec(HeadSpec):
    num_medusa_heads: int  # one for each position of a draft
    num_blocks: int  # residual blocks in each of them

    @property
    def max_depth(self) -> int:
        return self.num_medusa_heads

    @property
    def reads_draft(self) -> bool:
        return False


@dataclass(frozen=True)
class TappingSpec(HeadSpec):
    """A head with layers of its own, which reads the states of several of the target's."""

    draft_vocab_size: int
    taps: tuple[int, ...]  # the target's layers whose inputs it reads

    @property
    def layers(self) -> Sequence[LayerSpec]:
        return self.model.layers

    @property
    def own_vocab_size(self) -> int | None:
        """`draft_vocab_size`, if its logits are not those of the target's token ids."""
        return None if self.draft_vocab_size == self.model.num_embeddings else self.draft_vocab_size


@dataclass(frozen=True)
class EagleSpec(TappingSpec):
    # These have the names that speculators' configs give them.
    norm_before_residual: bool = False  # the layer's residual is its normed input
    fc_norm: bool = False  # each tap is normed before `fc`
    norm_before_fc: bool = False  # the concatenated taps are normed before `fc`
    norm_output: bool = False  # the next pass reads the state after the final norm


@dataclass(frozen=True)
class DFlashSpec(TappingSpec):
    block_size: int  # rows of a pass: the last committed token, and then masks
    mask_token_id: int
    sample_from_anchor: bool  # each row predicts the next token; otherwise a mask predicts its own
    causal_layers: tuple[bool, ...]  # for each layer, whether a row is blind to the rows after it
    embedding_scale: float
    logit_scale: float
    logit_cap: float  # 0 for none

    @property
    def max_depth(self) -> int:
        return self.block_size - (not self.sample_from_anchor)

    @property
    def num_draft_slots(self) -> int:
        return self.block_size

    @property
    def reads_draft(self) -> bool:
        return False

    @property
    def num_kept_features(self) -> int:
        return 0


@dataclass(frozen=True)
class DSparkSpec(DFlashSpec):
    markov_rank: int  # 0 without a Markov head
    has_confidence: bool
    confidence_reads_token: bool  # the Markov head's embedding of the token before

    @property
    def reads_draft(self) -> bool:
        return self.markov_rank > 0


@dataclass(frozen=True)
class MtpSpec(HeadSpec):
    num_layers: int = 1  # the first ones of the target's `mtp_prefixes`

    @property
    def layers(self) -> Sequence[LayerSpec]:
        return [self.model.mtp_layer] * self.num_layers if self.model.mtp_layer else ()

    @property
    def num_kept_features(self) -> int:
        return self.num_layers * self.model.hidden_size


@dataclass(frozen=True)
class AssistantSpec(HeadSpec):
    """Gemma 4's assistant. All layers of `model` read the target's KV."""

    num_centroids: int = 0  # equal clusters of the vocabulary; with 0, all tokens get logits
    top_k_centroids: int = 0  # the clusters whose tokens get logits
