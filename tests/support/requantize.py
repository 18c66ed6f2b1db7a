"""Gives a tiny model random quantized weights, with transformers' model of them as the oracle."""

from tests.support import published
from tests.support.tiny import edit_json, edit_tensors, load_oracle


def requantize(folder, scheme, make):
    """`make(name, tensor)` gives the tensors to store in its place and their widened value, or
    None to keep it."""
    made = {}

    def widen(tensors):
        made.update({name: x for name, tensor in tensors.items() if (x := make(name, tensor))})
        return tensors | {name: widened.contiguous() for name, (_, widened) in made.items()}

    def store(tensors):
        kept = {name: tensor for name, tensor in tensors.items() if name not in made}
        return kept | {name: x for stored, _ in made.values() for name, x in stored.items()}

    edit_tensors(folder, widen)
    assert made
    oracle = load_oracle(folder)
    edit_tensors(folder, store)
    edit_json(folder / "config.json", quantization_config=scheme)
    return oracle


def store_as_fp8(folder, modules):
    """The modules whose names end so, with a scale for each block."""

    def make(name, tensor):
        if not (module := name.removesuffix(".weight")).endswith(modules):
            return None
        stored, weight = published.fp8(*tensor.shape, (16, 16), "weight_scale_inv")
        return {f"{module}.{end}": x for end, x in stored.items()}, weight

    return requantize(folder, {"quant_method": "fp8", "weight_block_size": [16, 16]}, make)
