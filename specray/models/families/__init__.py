"""The model families, one in each file."""

from specray.models.families import glm4_moe, llama, mimo, mistral, qwen2, qwen3, qwen3_moe
from specray.models.family import Family

FAMILIES: dict[str, Family] = {
    family.model_type: family
    for family in (
        llama.Llama(),
        mistral.Mistral(),
        qwen2.Qwen2(),
        qwen3.Qwen3(),
        qwen3_moe.Qwen3Moe(),
        glm4_moe.Glm4Moe(),
        mimo.Mimo(),
    )
}
