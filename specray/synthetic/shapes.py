"""Specs of the newer families, made without a config: from published sizes down to tiny ones."""

from dataclasses import replace
from typing import cast

from specray.models.specs.delta_net import DeltaNetSpec
from specray.models.specs.gemma import GemmaSpec
from specray.models.specs.gqa import SharedKvSpec
from specray.models.specs.mla import IndexerSpec, MlaSpec
from specray.models.specs.mlps import DenseSpec, MoeSpec
from specray.models.specs.model import LayerSpec, ModelSpec
from specray.synthetic.models import TINY, attention_of, llama, make_rope


def with_experts(base: ModelSpec, moe: MoeSpec, family: str | None = None) -> ModelSpec:
    layers = tuple(replace(layer, mlp=moe) for layer in base.layers)
    return replace(base, family=family or base.family, layers=layers)


def with_delta_nets(base: ModelSpec, net: DeltaNetSpec, head_dim: int) -> ModelSpec:
    """A Qwen3.5. Its last layer is attention, and so is every fourth before that."""
    attention = replace(
        attention_of(base),
        head_dim=head_dim,
        rope=make_rope(head_dim // 4),
        qk_norm=True,
        output_gate=True,
    )
    mixers = [net if index % 4 else attention for index in reversed(range(base.num_layers))]
    layers = tuple(LayerSpec(mixer, base.layers[0].mlp) for mixer in mixers)
    return replace(base, family="qwen3_5_text", layers=layers)


def with_latents(
    base: ModelSpec, query_rank: int, head_dim: int = 128, indexer: IndexerSpec | None = None
) -> ModelSpec:
    """A DeepSeek-V3, or with an indexer, a V3.2."""
    sizes = base.num_heads, query_rank, 4 * head_dim, head_dim, head_dim
    mla = MlaSpec(*sizes, make_rope(head_dim // 2), True, (1.5 * head_dim) ** -0.5, indexer=indexer)
    layers = tuple(replace(layer, mixer=mla) for layer in base.layers)
    return replace(base, family="deepseek_v32" if indexer else "deepseek_v3", layers=layers)


def as_gpt_oss(base: ModelSpec, num_experts: int, head_dim: int, window: int) -> ModelSpec:
    attention = replace(attention_of(base), head_dim=head_dim, rope=make_rope(head_dim))
    attention = replace(attention, sinks=True, qkv_bias=True, output_bias=True)
    moe = MoeSpec(num_experts, 4, base.hidden_size, True, activation="gpt_oss")
    layers = tuple(LayerSpec(replace(attention, window=each), moe) for each in (window, 0))
    return replace(base, family="gpt_oss", layers=layers)


def as_gemma4(base: ModelSpec, head_dim: int, window: int) -> ModelSpec:
    """A layer with a window, one without, and one that shares the latter's KV."""
    mlp = replace(cast(DenseSpec, base.layers[0].mlp), activation="gelu_tanh")
    sliding, full = (
        replace(
            attention_of(base), head_dim=dim, rope=make_rope(dim), qk_norm=True, value_norm=True
        )
        for dim in (head_dim, 2 * head_dim)
    )
    mixers = replace(sliding, window=window), full, SharedKvSpec(**vars(full))
    base = replace(base, family="gemma4_text", layers=tuple(LayerSpec(x, mlp) for x in mixers))
    return GemmaSpec(**vars(base), logit_cap=30.0)


_DEEPSEEK_EXPERTS = MoeSpec(256, 8, 2048, True, "sigmoid", "silu", DenseSpec(2048), 2.5, 8, 4)
_TINY_EXPERTS = MoeSpec(8, 2, 32, True, "sigmoid", "silu", DenseSpec(32), 2.5, 2, 1)

# These have one layer of each kind.
PUBLISHED = [
    with_delta_nets(
        llama("Qwen3.5-27B", 2, 5120, 17408, 24, 4, 248_320), DeltaNetSpec(16, 48, 128, 128, 4), 256
    ),
    with_latents(llama("DeepSeek-V3", 1, 7168, 18432, 128, 1, 129_280), 1536),
    with_latents(
        with_experts(llama("DeepSeek-V3.2", 1, 7168, 0, 128, 1, 129_280), _DEEPSEEK_EXPERTS),
        1536,
        indexer=IndexerSpec(64, 128, 2048, False),
    ),
    as_gpt_oss(llama("gpt-oss-20b", 2, 2880, 0, 64, 8, 201_088), 32, 64, 128),
    as_gemma4(llama("Gemma-4-31B", 3, 5376, 21504, 32, 4, 262_144), 256, 1024),
]
ABOUT_1B = [
    with_delta_nets(
        llama("delta net", 24, 1536, 4608, 8, 2), DeltaNetSpec(16, 16, 128, 128, 4), 256
    ),
    with_latents(llama("latent attention", 24, 1536, 6144, 16, 1), 768),
    # The shape of Granite-3.1-1B-A400M.
    with_experts(
        llama("experts", 24, 1024, 0, 16, 8, 49_152), MoeSpec(32, 8, 512, True), "qwen3_moe"
    ),
]
TINY_KINDS = {
    "delta net": with_delta_nets(TINY, DeltaNetSpec(2, 4, 16, 16, 4), 16),
    "sparse latent attention": with_latents(
        with_experts(TINY, _TINY_EXPERTS), 32, 8, IndexerSpec(8, 16, 9, False)
    ),
    "gpt-oss": as_gpt_oss(TINY, 6, 16, 5),
    "gemma": as_gemma4(TINY, 16, 5),
}

# The same with the published sizes of heads, which choose a GPU's tiles, and heads for 16 ranks.
SMALL = llama("small", 2, 2048, 4096, 16, 4, vocab=32_003)
SMALL_KINDS = {
    "delta net": with_delta_nets(SMALL, DeltaNetSpec(16, 32, 128, 128, 4), 256),
    "sparse latent attention": with_latents(
        with_experts(
            SMALL, MoeSpec(16, 4, 2048, True, "sigmoid", "silu", DenseSpec(2048), 2.5, 4, 2)
        ),
        512,
        indexer=IndexerSpec(64, 128, 128, False),
    ),
    "gpt-oss": as_gpt_oss(SMALL, 8, 64, 128),
    "gemma": as_gemma4(SMALL, 256, 128),
}
