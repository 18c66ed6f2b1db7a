"""Every causal model type that transformers has, as a tiny random model: right, refused or wrong.

    python -m benchmarks.model_types [TYPE ...]

Windows and other length thresholds are set small, and the requests go past them. Each model is
drafted for by its own int4 copy, and its logprobs are compared with the unchanged module's.
"""

import argparse
import logging
import re
import signal
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from specray import LLM, SamplingParams, assembly
from specray.errors import ConfigError
from tests.support.costs import roofline
from tests.support.tiny import VOCAB_SIZE, save_tokenizer

MAX_PARAMETERS, MAX_SECONDS = 20_000_000, 120
CONTEXT, NUM_LAYERS, NUM_NEW, TOLERANCE = 72, 4, 8, 1e-4
LAYER_COUNT = r"num_hidden_layers|n_layers?|num_layers|(num_)?(en|de)coder_layers"

# The first pattern that matches a setting's whole name gives its value.
SIZES = {
    LAYER_COUNT: NUM_LAYERS,
    r"(.*_)?vocab_size(_per_layer_input)?|ngram_vocab_size_base": 256,
    r"hidden_size|n_embd|d_model|emb_dim|embedding_(size|dim)|word_embed_proj_dim|lru_width": 64,
    r"(swa_)?num_(key_value|kv)_heads|kv_n_heads|num_query_groups": 2,
    r".*attention_heads|n_heads?|num_heads|linear_num_.*heads": 4,
    r"index(er)?_(n|num)_heads": 32,  # with few, many keys score 0, and their order is anyone's
    r"qk_(rope|nope)_head_dim|rotary_dim|hidden_size_per_layer_input": 8,
    r"(.*_)?head_dim|kv_channels|d_head|dim_head": 16,
    r"(q|kv|o)_lora_rank|.*intermediate_size.*|.*ffn_(dim|hidden_size)|dff|d_inner|dim_ff": 32,
    r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num": 8,
    r"num_experts_per_tok(en)?|moe_(top_?)?k|top_k_experts|n_group|num_expert_group": 2,
    r"topk_group|first_k_dense_replace|num_dense_layers|n_(input|output|recurrent)_layers": 1,
    r"max_window_layers|num_kv_shared_layers|num_layers_per_stack|depth": 2,
    r"max_position_embeddings|n_positions|n_ctx|max_seq_len|max_target_positions": CONTEXT,
    r".*window(_size)?|local_attention|index_topk|indexer_budget|log_scaling_n_floor": 14,
    r"original_max_position_embeddings|attention_chunk_size": 36,
    r"floor_scale": 30,
    r".*logit_softcapping": 2.0,
    r"(pad|bos|eos|cls|sep|decoder_start)_token_id": 1,
}
# Settings whose default of None or 0 would leave a feature untested, or the model unusable.
FILLED_IN = r"sliding_window|head_dim|num_key_value_heads|.*experts|num_experts_per_tok|moe_topk"
# Per-layer lists are cut to the layers that `choose_layers` keeps, and these are derived anew.
DERIVED = ("moe_layers", "full_attn_idxs", "hybrid_layer_ids", "qk_head_dim", "per_layer_config")
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8}
_HYBRID = {"layer_types": ["conv", "full_attention"] * 2}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_INDEXER |= {"indexer_budget": 16, "indexer_compress_ratio": 4}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
# What the rules above miss, by the model type of the config or of one of its parts.
SPECIAL = {
    "bamba": _MAMBA,
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 32, "moe_num_experts": 4, "hidden_size": 64},
    },
    "dory": {"n_recurrent_layers": 2, "initializer_range": 1.0, "layer_types": None},
    "emu3": {"vocabulary_map": {}},
    "emu3_vqgan": {"base_channels": 32, "channel_multiplier": [1, 2], "codebook_size": 32},
    "dots1": {"n_shared_experts": 1},
    "granitemoehybrid": _MAMBA,
    "lfm2": _HYBRID,
    "lfm2_moe": _HYBRID,
    "mamba2": {"num_heads": 8},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "qwen4_exp_text": _INDEXER,
    "qwen4_moe_text": _INDEXER,
    "qwen4_text": _INDEXER,
    "reformer": {
        "axial_pos_embds_dim": [32, 32],
        "axial_pos_shape": [8, 16],
        "max_position_embeddings": 128,
    },
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["mamba", "hybrid"] * 2, "attention_hidden_size": 128},
    "zamba2": {"attention_hidden_size": 128, "attention_head_dim": 32, "mamba_headdim": 16},
    "zaya": {"num_experts_per_tok": 1},
}


def shrink(config):
    """The settings of a tiny model of the same kind."""
    defaults = config.to_dict()
    counts = [x for name, x in defaults.items() if re.fullmatch(LAYER_COUNT, name)]
    lists = {name: x for name, x in defaults.items() if isinstance(x, list) and len(x) in counts}
    settings = {name: x for name, x in defaults.items() if name not in DERIVED}
    settings |= {name: [x[i] for i in choose_layers(lists)] for name, x in lists.items()}
    for name, value in settings.items():
        size = next((x for pattern, x in SIZES.items() if re.fullmatch(pattern, name)), None)
        if name in config.sub_configs and value:
            settings[name] = shrink(getattr(config, name))
        elif size and ((type(value) in (int, float) and value) or re.fullmatch(FILLED_IN, name)):
            settings[name] = size
        elif name in ("is_decoder", "use_sliding_window"):
            settings[name] = True
        elif name == "is_encoder_decoder":
            settings[name] = False
    if "kv_lora_rank" in settings:  # latent attention has a key for each head
        settings |= {"num_key_value_heads": 4, "head_dim": 8}
    return settings | SPECIAL.get(config.model_type, {})


def choose_layers(lists):
    """The last layer, and the first of each kind, so that a hybrid stays one."""
    kinds = [str(kind) for kind in zip(*lists.values(), strict=False)]
    firsts = sorted(kinds.index(kind) for kind in set(kinds))
    chosen = list(dict.fromkeys([len(kinds) - 1, *firsts, *range(len(kinds))]))[:NUM_LAYERS]
    return sorted((chosen * NUM_LAYERS)[:NUM_LAYERS])


def build(model_type, folder, **overrides):
    """Saves a tiny model with all its weights perturbed, and returns it."""
    cls = CONFIG_MAPPING[model_type]
    settings = shrink(cls()) | overrides

    is_wrapper = "text_config" in settings and cls in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    auto = AutoModelForImageTextToText if is_wrapper else AutoModelForCausalLM

    def make():
        options = {"attn_implementation": "eager", "experts_implementation": "eager"}
        return auto.from_config(cls(**settings), dtype=torch.float32, **options)

    with torch.device("meta"):
        if (count := make().num_parameters()) > MAX_PARAMETERS:
            raise ValueError(f"it still has {count} parameters")
    torch.manual_seed(0)
    model = make().eval().requires_grad_(False)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor += 0.1 * torch.randn_like(tensor)
    model(input_ids=torch.arange(CONTEXT - 2)[None], use_cache=False)
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return model


def load(folder, **settings):
    """With chunked prompts, and made-up costs instead of profiling."""
    sizes = {"block_size": 4, "max_num_batched_tokens": 24, "max_num_seqs": 4}
    profiles = {"profile_ranks": lambda *_: roofline()}
    profiles["profile_draft_model"] = lambda *_: roofline().draft
    with mock.patch.multiple(assembly, **profiles):
        return LLM(str(folder), **sizes | {"kv_cache_tokens": 160} | settings)


def measure_error(llm, oracle):
    """The most that a token's logprob is off, or that a greedy token is behind the best."""
    longest = min(llm._engine.max_model_len, CONTEXT - 2) - NUM_NEW
    generator = torch.Generator().manual_seed(1)
    prompts = [
        torch.randint(2, VOCAB_SIZE, (length,), generator=generator).tolist()
        for length in (longest, 3, longest // 2)
    ]
    sampling = SamplingParams(temperature=0, max_tokens=NUM_NEW, ignore_eos=True, logprobs=0)
    errors = []
    for prompt, answer in zip(prompts, llm.generate(prompts, sampling), strict=True):
        text = torch.tensor([prompt + answer.token_ids])
        logits = oracle(input_ids=text, use_cache=False).logits[0, len(prompt) - 1 : -1]
        expected = logits[:, : llm._tokenizer.size].log_softmax(1)
        found = torch.tensor([entry.logprob for entry in answer.logprobs])
        errors += [found - expected[range(NUM_NEW), answer.token_ids], found - expected.amax(1)]
    return float(torch.cat(errors).abs().nan_to_num(torch.inf).max())


def judge(model_type, folder):
    """The verdict, and a line on it. Any failure but a refusal at start-up counts as wrong."""
    try:
        oracle = build(model_type, folder)
    except Exception as error:
        return "not buildable", repr(error)
    draft = {"speculative_quantization": "int4", "num_speculative_tokens": 3}
    try:
        llm = load(folder, speculative_model=str(folder), **draft)
    except ConfigError as error:
        return "refused", str(error).split("transformers: ")[-1].split(f"({model_type}): ")[-1]
    spec, error = llm._target.runner.model.spec, measure_error(llm, oracle)
    if error > TOLERANCE:
        return "wrong", f"off by {error:.2g}"
    if spec.is_native:
        return "right, native", f"{error:.0e}"
    return "right", "; ".join([f"{error:.0e}", *spec.notes])


def time_out(*_):
    raise TimeoutError(f"it took over {MAX_SECONDS} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    logging.disable()
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGALRM, time_out)
    counts = Counter()
    for model_type in parser.parse_args().types:
        signal.alarm(MAX_SECONDS)
        with tempfile.TemporaryDirectory() as folder:
            try:
                verdict, line = judge(model_type, Path(folder))
            except Exception as error:
                verdict, line = "wrong", repr(error)
        counts[verdict] += 1
        print(f"{model_type:26} {verdict:14} {' '.join(line.split())[:200]}", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    raise SystemExit(bool(counts["wrong"]))


if __name__ == "__main__":
    main()
