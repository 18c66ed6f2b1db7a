"""Tiny Gemmas, as settings of `save_model`. Their windows are shorter than the tests' prompts."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.tiny import edit_tensors, save_model

SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA3 = {
    "model_type": "gemma3_text",
    "num_hidden_layers": 3,
    "layer_types": [SLIDING, FULL, SLIDING],
    "sliding_window": 7,
    "query_pre_attn_scalar": 100,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
_GEMMA4 = {"sliding_window": 7, "global_head_dim": 16, "final_logit_softcapping": 5.0}
_WIDE = {
    "num_hidden_layers": 3,
    "layer_types": [SLIDING, SLIDING, FULL],
    "attention_k_eq_v": True,
    "num_key_value_heads": 3,
    "num_global_key_value_heads": 1,
}
LIKE_12B = {"model_type": "gemma4_unified_text", **_GEMMA4, **_WIDE}
LIKE_31B = LIKE_12B | {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0}
LIKE_26B = LIKE_31B | {
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 3,
    "moe_intermediate_size": 20,
}
LIKE_E2B = _GEMMA4 | {
    "model_type": "gemma4_text",
    "num_hidden_layers": 6,
    "layer_types": [FULL, SLIDING, FULL, SLIDING, SLIDING, FULL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 12,
    "vocab_size_per_layer_input": 256,
}


def with_rope(**full):
    return {"rope_parameters": {SLIDING: {"rope_type": "default", "rope_theta": 1e4}, FULL: full}}


def recentre(tensors):
    """Factors start around 1, or they would mute what they multiply. Gemma 4's attention does not
    scale its scores, so large norms of queries would make it magnify rounding errors."""
    shifts = {"layer_scalar": 1.0, "scale": 1.0, "q_norm.weight": -0.6}
    return {
        name: x + sum(shift for end, shift in shifts.items() if name.endswith(end))
        for name, x in tensors.items()
    }


def save_gemma(folder, **settings):
    save_model(folder, **settings)
    edit_tensors(folder, recentre)
    return str(folder)


def save_assistant(folder, target_settings, **overrides):
    """For the target of those settings. Returns transformers' module."""
    text = {"num_key_value_heads": 2, "head_dim": 8} | target_settings
    text |= {"vocab_size": 256, "hidden_size": 24, "intermediate_size": 40}
    text |= {"num_hidden_layers": 3, "layer_types": [SLIDING, SLIDING, FULL]}
    text |= {"num_attention_heads": 2 * text["num_key_value_heads"], "num_kv_shared_layers": 3}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    text |= {"enable_moe_block": False, "use_double_wide_mlp": False}
    text |= {"final_logit_softcapping": None}
    model_type = text["model_type"].replace("_text", "_assistant")
    settings = {"backbone_hidden_size": 48, "num_centroids": 16, "centroid_intermediate_top_k": 5}
    torch.manual_seed(1)
    config = AutoConfig.for_model(model_type, text_config=text, **settings | overrides)
    assistant = AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    tensors = {
        name: x.normal_(1.0 if "norm" in name else 0.0, 0.2)
        if x.is_floating_point()
        else torch.randperm(len(x))
        for name, x in assistant.state_dict().items()
    }
    assistant.load_state_dict(recentre(tensors))
    assistant.save_pretrained(folder)
    return assistant
