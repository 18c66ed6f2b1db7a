"""A family with a toy recurrent mixer, which exists only in the tests.

For each channel and token, state = keep * state + value, and the state is the output. `keep`
depends on the token and lies between 0.8 and 1, so a token that is lost, repeated or out of order
still shows dozens of tokens later. All operations are elementwise and correctly rounded, so a row
gets the same bits in any batch.
"""

from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

from specray.models.config import read_json
from specray.models.families import FAMILIES
from specray.models.families.llama import Llama
from specray.models.layer import Layer
from specray.models.mixers import Mixer
from specray.models.mlps.dense import DenseMlp
from specray.protocol.caches import RecurrentCache
from tests.support.tiny import VOCAB_SIZE, edit_json, save_model

NUM_CHANNELS = 24


@dataclass(frozen=True)
class DecaySpec:
    num_channels: int

    def count_parameters(self, hidden_size):
        return 3 * self.num_channels * hidden_size

    def cache_spec(self, num_ranks):
        size = -(-self.num_channels // num_ranks)
        return RecurrentCache(size, 2 * size)


class DecayMixer(Mixer):
    """Ranks split the channels. A token's kept inputs are its `value`, then its `keep`."""

    def __init__(self, loader, name, spec):
        channels = loader.shard(spec.num_channels)
        self.cache_spec = RecurrentCache(len(channels.own), 2 * len(channels.own))
        self._ops = loader.ops
        self._input = loader.column_parallel({f"{name}.value": channels, f"{name}.gate": channels})
        self._output = loader.row_parallel(f"{name}.output", channels)

    def forward(self, x, cache, ragged, rows=None):
        self.store(x, cache, ragged)
        out = x.new_zeros(len(x), self.cache_spec.state_size)
        for _, state_id, tokens in _requests(ragged):
            out[tokens] = torch.stack(_replay(cache.states[state_id], cache.inputs[tokens]))
        return self._ops.linear(out if rows is None else out[rows], self._output)

    def store(self, x, cache, ragged):
        num_real = int(ragged.query_starts[-1])
        value, gate = self._ops.linear(x, self._input)[:num_real].float().chunk(2, 1)
        cache.inputs[:num_real] = torch.cat([value, 0.9 + 0.1 * gate / (1 + gate.abs())], 1)

    def commit(self, cache, ragged, num_kept):
        for request, state_id, tokens in _requests(ragged):
            if count := int(num_kept[request]):
                kept = cache.inputs[tokens][:count]
                cache.states[state_id] = _replay(cache.states[state_id], kept)[-1]


def _requests(ragged):
    """Yields each request that is no padding, with the row of its state and its tokens."""
    for request, (start, end) in enumerate(pairwise(ragged.query_starts.tolist())):
        if start < end:
            yield request, int(ragged.block_ids[ragged.block_starts[request]]), slice(start, end)


def _replay(state, inputs):
    """The state after each token."""
    return [state := keep * state + value for value, keep in zip(*inputs.chunk(2, 1), strict=True)]


class ToyRecurrent(Llama):
    """A Llama in which the layers `recurrent_layers` have the toy mixer."""

    architecture = "ToyRecurrentForCausalLM"
    model_type = "toy_recurrent"

    def read_config(self, raw):
        return super().read_config(raw | {"model_type": "llama"})

    def read_layers(self, config):
        mixer = DecaySpec(config.num_channels)
        return [
            replace(layer, mixer=mixer) if index in config.recurrent_layers else layer
            for index, layer in enumerate(super().read_layers(config))
        ]

    def load_layer(self, loader, name, mixer, mlp):
        if not isinstance(mixer, DecaySpec):
            return super().load_layer(loader, name, mixer, mlp)
        return Layer(
            loader.group,
            input_norm=loader.norm(f"{name}.input_layernorm"),
            mixer=DecayMixer(loader, f"{name}.self_attn", mixer),
            mlp_norm=loader.norm(f"{name}.post_attention_layernorm"),
            mlp=DenseMlp(loader, f"{name}.mlp", mlp),
        )


def register(monkeypatch):
    monkeypatch.setitem(FAMILIES, ToyRecurrent.model_type, ToyRecurrent())


class SlowDecay(nn.Module):
    """The toy mixer in closed form, with no state. It takes the place of a Llama's attention."""

    def __init__(self, size):
        super().__init__()
        self.value = nn.Linear(size, NUM_CHANNELS, bias=False)
        self.gate = nn.Linear(size, NUM_CHANNELS, bias=False)
        self.output = nn.Linear(NUM_CHANNELS, size, bias=False)

    def forward(self, hidden_states, **_):
        keep = 0.9 + 0.1 * nn.functional.softsign(self.gate(hidden_states).double())
        kept_so_far = keep.cumprod(1)
        states = kept_so_far * (self.value(hidden_states) / kept_so_far).cumsum(1)
        return self.output(states.float()), None


def save_recurrent_model(folder, seed=0, hybrid=True):
    """Its layers are recurrent, attention, recurrent; or if not `hybrid`, two recurrent ones."""
    folder, recurrent_layers = Path(folder), [0, 2] if hybrid else [0, 1]
    save_model(folder, seed=seed, num_hidden_layers=recurrent_layers[-1] + 1)
    edit_json(
        folder / "config.json",
        model_type=ToyRecurrent.model_type,
        architectures=[ToyRecurrent.architecture],
        recurrent_layers=recurrent_layers,
        num_channels=NUM_CHANNELS,
    )
    path, generator = folder / "model.safetensors", torch.Generator().manual_seed(seed)
    llama = load_file(path)
    tensors = {
        name: llama[name].clone() if name in llama else x.normal_(0, 0.2, generator=generator)
        for name, x in _build_oracle(folder).state_dict().items()
    }
    save_file(tensors, path)
    _load_oracle.cache_clear()
    return str(folder)


def recurrent_logits(folder, token_ids):
    """[T, V] for the token after each, by transformers' Llama and `SlowDecay`."""
    output = _load_oracle(Path(folder))(torch.tensor([token_ids]), use_cache=False)
    return output.logits[0, :, :VOCAB_SIZE]


def _build_oracle(folder):
    config = LlamaConfig(**read_json(folder / "config.json") | {"model_type": "llama"})
    model = LlamaForCausalLM(config)
    for index in config.recurrent_layers:
        model.model.layers[index].self_attn = SlowDecay(config.hidden_size)
    return model.requires_grad_(False).eval()


@cache
def _load_oracle(folder):
    model = _build_oracle(folder)
    model.load_state_dict(load_file(folder / "model.safetensors"))
    return model
