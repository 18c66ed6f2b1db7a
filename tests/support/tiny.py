"""Tiny random models, saved as publishers save theirs."""

import json
from contextlib import contextmanager

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, logging
from transformers.convert_slow_tokenizer import bytes_to_unicode

logging.disable_progress_bar()

# An id up to 244 is that byte; valid UTF-8 has no higher one.
ST, OP, BOS, EOS, END = range(245, 250)
VOCAB_SIZE = 250
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
_EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 20}
QWEN3_MOE = {"model_type": "qwen3_moe", "num_experts": 8, **_EXPERTS}
GLM = {"model_type": "glm4_moe", "n_routed_experts": 8, "routed_scaling_factor": 2.5, **_EXPERTS}
GLM |= {"attention_bias": True, "use_qk_norm": True, "head_dim": 16}


@contextmanager
def one_thread():
    """For tiny tensors, PyTorch's threads cost more than they gain, above all on a busy machine."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def save_tokenizer(folder, swap=None):
    symbols = bytes_to_unicode()
    vocab = {symbols[byte]: byte for byte in range(245)} | {"ST": ST, "OP": OP}
    if swap:
        vocab[swap[0]], vocab[swap[1]] = vocab[swap[1]], vocab[swap[0]]
    core = Tokenizer(models.BPE(vocab, [("S", "T"), ("O", "P")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<s>", "</s>", "<|end|>"])
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)


def save_model(folder, model_type="llama", seed=0, dtype=torch.float32, swap=None, **overrides):
    """An override of `...` leaves that setting out."""
    settings = {
        "vocab_size": 256,
        "hidden_size": 48,
        "intermediate_size": 100,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "max_position_embeddings": 512,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    }
    torch.manual_seed(seed)
    settings = {name: x for name, x in (settings | overrides).items() if x is not ...}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings))
    for name, parameter in model.state_dict().items():
        # Fresh biases are 0 and norms 1, which would hide a wrong use of either.
        parameter.data.normal_(1.0 if "norm" in name else 0.0, 0.2)
    model.to(dtype).save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [EOS, END]}))
    save_tokenizer(folder, swap)
    return str(folder)


def save_similar(folder, source, noise=0.02):
    """A draft model that agrees with `source` often, but not always."""
    model = load_oracle(source)
    torch.manual_seed(1)
    for parameter in model.parameters():
        parameter.data += noise * torch.randn_like(parameter)
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return str(folder)


def load_oracle(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def greedy(oracle, prompt_ids, num_tokens, vocab_size=VOCAB_SIZE):
    """The slow, obvious way: no cache, no batch, no draft."""
    tokens = list(prompt_ids)
    for _ in range(num_tokens):
        tokens.append(int(oracle(torch.tensor([tokens])).logits[0, -1, :vocab_size].argmax()))
    return tokens[len(prompt_ids) :]


def edit_tensors(folder, edit):
    path = folder / "model.safetensors"
    tensors = edit({name: x.clone() for name, x in load_file(path).items()})
    path.unlink()
    save_file({name: x.contiguous() for name, x in tensors.items()}, path)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "parameters": {
                "type": "object",
                "properties": {"city": {"$ref": "#/$defs/city"}},
                "required": ["city"],
                "additionalProperties": False,
                "$defs": {"city": {"enum": ["Oslo", "Lima"]}},
            },
        },
    },
    {"type": "function", "function": {"name": "time", "description": "The time of day."}},
]
