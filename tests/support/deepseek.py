"""Settings for tiny models with latent attention, and transformers' MTP layer for them."""

import torch
from torch import nn
from transformers.modeling_layers import MtpLayer

from tests.support.heads import Chain, Glm

# No two sizes are equal, so that mixing them up shows.
V3 = {
    "model_type": "deepseek_v3",
    "head_dim": ...,
    "num_key_value_heads": 6,
    "q_lora_rank": 40,
    "kv_lora_rank": 36,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "n_group": 4,
    "topk_group": 2,
    "num_nextn_predict_layers": 1,
}
# With few heads, several entries would score exactly 0, and transformers breaks ties in any way.
_INDEXER = {"index_n_heads": 24, "index_head_dim": 14, "index_topk": 7}
V32 = V3 | _INDEXER | {"model_type": "deepseek_v32"}
GLM5 = V3 | _INDEXER | {"model_type": "glm_moe_dsa", "indexer_types": ["full", "shared"]}


class DeepseekMtp(Glm):
    target_settings = V3

    def __init__(self, target):
        Chain.__init__(self, target)
        self.config.indexer_types = ["full", "full"]
        classes = type(target.model.layers[1]), type(target.model.norm)
        self.layer = MtpLayer(self.config, *classes, layer_idx=1)
        for parameter in self.layer.mtp_block.mlp.parameters():
            nn.init.normal_(parameter, std=0.1)


class Glm5Mtp(DeepseekMtp):
    target_settings = GLM5

    def __init__(self, target):
        super().__init__(target)
        self.layer.mtp_block.register_forward_hook(lambda _, __, output: output[0])

    def attending(self, x):
        """A sparse layer's mask is the number of tokens before each position."""
        counts = torch.arange(x.shape[1] + 1, dtype=torch.int32).repeat(len(x), 1)
        return super().attending(x) | {"attention_mask": counts}
