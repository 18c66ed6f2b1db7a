"""Tiny Qwen3.5 and Qwen3-Next models, and their MTP layer."""

import torch
from transformers.modeling_layers import MtpModel

from tests.support.heads import add_tensors
from tests.support.tiny import edit_json, load_oracle, save_model

DENSE = {
    "model_type": "qwen3_5_text",
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    "head_dim": 16,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 20,
    "shared_expert_intermediate_size": 28,
}
MOE = DENSE | _EXPERTS | {"model_type": "qwen3_5_moe_text", "intermediate_size": ...}
NEXT = DENSE | _EXPERTS | {"model_type": "qwen3_next", "layer_types": ...}
NEXT |= {"full_attention_interval": 2}
_MTP_NAMES = {
    "layers.0.mtp_block": "layers.0",
    "layers.0.enorm": "pre_fc_norm_embedding",
    "layers.0.hnorm": "pre_fc_norm_hidden",
    "layers.0.eh_proj": "fc",
    "layers.0.post_norm": "norm",
}


def save_qwen(folder, settings, stacked_experts=False):
    """Its states decay slowly, so that a token that is lost or repeated shows long after."""
    model = load_oracle(save_model(folder, **settings))
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter -= 3
        elif "norm" in name and "linear_attn" not in name:
            parameter -= 1  # these are stored as their difference from 1
    model.save_pretrained(folder, save_original_format=not stacked_experts)
    return str(folder)


def add_mtp(folder):
    """Adds the tensors, and returns transformers' target and its MTP model as read from them."""
    target = load_oracle(folder)
    target.config.update({"num_mtp_layers": 1, "mtp_layer_types": ["full_attention"]})
    generator = torch.Generator().manual_seed(0)
    tensors = {
        name.replace(theirs, published): x.normal_(0, 0.2, generator=generator)
        for name, x in MtpModel(target, 1).state_dict().items()
        for theirs, published in _MTP_NAMES.items()
        if name.startswith(theirs)
    }
    add_tensors(folder, "mtp", tensors)
    if target.config.model_type != "qwen3_next":
        edit_json(folder / "config.json", mtp_num_hidden_layers=1)
    return target, MtpModel.from_pretrained(target).requires_grad_(False)
