"""The model families, one in each file."""

from specray.models.families import (
    deepseek_v3,
    deepseek_v32,
    gemma3,
    gemma4,
    glm4_moe,
    gpt_oss,
    llama,
    mimo,
    minimax_m2,
    ministral3,
    mistral,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    qwen3_next,
)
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
        deepseek_v3.DeepseekV3(),
        deepseek_v3.KimiK2(),
        deepseek_v3.Glm4MoeLite(),
        deepseek_v32.DeepseekV32(),
        deepseek_v32.GlmMoeDsa(),
        qwen3_next.Qwen3Next(),
        qwen3_5.Qwen35(),
        qwen3_5.Qwen35Moe(),
        gemma3.Gemma3(),
        gemma4.Gemma4(),
        gemma4.Gemma4Unified(),
        gpt_oss.GptOss(),
        ministral3.Ministral3(),
        minimax_m2.MiniMaxM2(),
    )
}
