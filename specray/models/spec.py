"""Models' shapes, as plain data, so that workers need not import transformers."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Source:
    name: str  # a hub name or a folder
    revision: str | None  # the hub's commit, so that every node loads the same one

    @property
    def identity(self) -> str:
        return f"{self.name}@{self.revision}"


@dataclass(frozen=True)
class Scheme:
    """How a checkpoint's weights have been quantized."""

    format: str  # the widest, if there are several
    tiles: tuple[tuple[int, int], ...]  # the outputs and inputs that share a scale; 0 for all


@dataclass(frozen=True)
class Mixture:
    """Experts in the place of an MLP."""

    num_experts: int
    num_active: int
    size: int  # an expert's inner size
    normalised: bool  # whether the active experts' weights add up to `scale`
    dense_layers: tuple[int, ...]  # those that keep their MLP
    shared_size: int = 0  # of an MLP that every token passes as well
    biased_sigmoid: bool = False  # GLM's scores; a softmax otherwise
    scale: float = 1.0
    num_teams: int = 1  # experts are chosen only from the best teams
    num_active_teams: int = 1


@dataclass(frozen=True)
class ModelSpec(Source):
    num_embeddings: int  # rows in the checkpoint, padding included
    vocab_size: int  # rows that are loaded: those that stand for a token
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    windows: tuple[int, ...]  # each layer's sliding window; 0 for none
    max_positions: int
    eps: float
    rope_frequencies: tuple[float, ...] = field(repr=False)  # may cover only a head's start
    rope_scale: float = 1.0
    tied_embeddings: bool = False
    qk_norm: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    mixture: Mixture | None = None
    scheme: Scheme | None = None
    mtp_layout: str | None = None  # the model_type, if it has MTP layers
    mtp_prefixes: tuple[str, ...] = ()  # where they are stored
    eos_ids: tuple[int, ...] = ()

    @property
    def lm_head_name(self) -> str:
        return "model.embed_tokens" if self.tied_embeddings else "lm_head"

    def mixture_of(self, layer: int) -> Mixture | None:
        return self.mixture if self.mixture and layer not in self.mixture.dense_layers else None

    def count_layer_parameters(self, layer: int) -> int:
        inner = self.intermediate_size
        if mixture := self.mixture_of(layer):
            inner = mixture.num_experts * mixture.size + mixture.shared_size
        attention = 2 * (self.num_heads + self.num_kv_heads) * self.head_dim
        return (attention + 3 * inner) * self.hidden_size

    @property
    def num_parameters(self) -> int:
        """In the matrices; norms, biases and routers hardly count."""
        vocabulary = self.vocab_size * self.hidden_size * (1 if self.tied_embeddings else 2)
        return vocabulary + sum(map(self.count_layer_parameters, range(len(self.windows))))


@dataclass(frozen=True)
class HeadSpec(Source):
    """A drafting head. `model` is its own layer's shape, or else its target's."""

    model: ModelSpec
    num_parameters: int


@dataclass(frozen=True)
class MedusaSpec(HeadSpec):
    num_heads: int
    num_blocks: int  # in each


@dataclass(frozen=True)
class EagleSpec(HeadSpec):
    layer_name: str
    draft_vocab_size: int
    taps: tuple[int, ...]  # the target's layers whose inputs it reads
    norms_residual: bool = False
    norms_each_tap: bool = False
    norms_all_taps: bool = False
    norms_output: bool = False


@dataclass(frozen=True)
class MtpSpec(HeadSpec):
    pass
