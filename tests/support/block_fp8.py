"""Rewrites a checkpoint in the block-scaled FP8 of `quant_method: fp8`."""

import torch
from safetensors.torch import load_file, save_file

from tests.support.tiny import edit_json, load_oracle

_BLOCK = 16


def store_as_fp8(folder, modules):
    """Rounds the weights of these modules. Returns transformers' model of the rounded weights."""
    path = folder / "model.safetensors"
    rounded = {name: x.clone() for name, x in load_file(path).items()}
    stored, generator = dict(rounded), torch.Generator().manual_seed(0)
    for name in [name for name in rounded if name.removesuffix(".weight").endswith(modules)]:
        rows, columns = rounded[name].shape
        shape = -(-rows // _BLOCK), -(-columns // _BLOCK)
        scales = 2.0 ** torch.randint(-7, -3, shape, generator=generator)
        spread = scales.kron(torch.ones(_BLOCK, _BLOCK))[:rows, :columns]
        stored[name] = (rounded[name] / spread).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"], rounded[name] = scales, stored[name].float() * spread
    assert len(stored) > len(rounded)
    save_file(rounded, path)
    oracle = load_oracle(folder)
    path.unlink()  # the oracle may still map it
    save_file(stored, path)
    scheme = {"quant_method": "fp8", "weight_block_size": [_BLOCK, _BLOCK]}
    edit_json(folder / "config.json", quantization_config=scheme)
    return oracle
