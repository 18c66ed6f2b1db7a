"""Random matrices in each published layout, and what other code says that they mean.

A writer takes a shape, and returns the stored tensors by the ends of their names, and the weight.
"""

import numpy as np
import torch
from compressed_tensors.compressors import PackedQuantizationCompressor
from compressed_tensors.compressors.mx_utils import decompress_mx_scale
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.entrypoints.convert.converters import AutoAWQConverter, ModelOptConverter
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.quant_scheme import MXFP4A16, NVFP4A16

E4M3 = torch.float8_e4m3fn


def random_bytes(*shape):
    return torch.randint(256, shape).byte()


def random_scales(*shape, around):
    """Of the precision that a 16-bit model's have."""
    return ((torch.rand(shape) + 0.5) * around).half().float()


def _widen_fp4(packed, scales, scheme, global_scale=None):
    values = unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1], torch.float32)
    return dequantize(values, scales.float(), args=scheme["weights"], global_scale=global_scale)


def modelopt_nvfp4(outputs, inputs):
    stored = {
        "weight": random_bytes(outputs, inputs // 2),
        "weight_scale": random_scales(outputs, inputs // 16, around=200).to(E4M3),
        "weight_scale_2": random_scales(around=3e-4),
        "input_scale": torch.rand(()),
    }
    converted = _convert(ModelOptConverter(quant_algo="NVFP4"), stored)
    packed, scales, divisor = (
        converted[f"weight_{x}"] for x in ("packed", "scale", "global_scale")
    )
    return stored, _widen_fp4(packed, scales, NVFP4A16, divisor)


def compressed_nvfp4(outputs, inputs):
    packed, divisor = random_bytes(outputs, inputs // 2), random_scales(1, around=3000)
    scales = random_scales(outputs, inputs // 16, around=200).to(E4M3)
    stored = {"weight_packed": packed, "weight_scale": scales, "weight_global_scale": divisor}
    stored["input_global_scale"] = torch.rand(1)
    return stored, _widen_fp4(packed, scales, NVFP4A16, divisor)


def compressed_mxfp4(outputs, inputs):
    packed = random_bytes(outputs, inputs // 2)
    scales = torch.randint(121, 124, (outputs, inputs // 32)).byte()
    weight = _widen_fp4(packed, decompress_mx_scale(scales), MXFP4A16)
    return {"weight_packed": packed, "weight_scale": scales}, weight


def compressed_actorder(outputs, inputs):
    codes = torch.randint(-8, 8, (outputs, inputs), dtype=torch.int8)
    scales, groups = random_scales(outputs, inputs // 32, around=0.04), _scatter(inputs, 32)
    stored = {"weight_packed": pack_to_int32(codes, 4), "weight_scale": scales}
    return stored | {"weight_g_idx": groups}, codes * scales[:, groups]


def fp8(outputs, inputs, tile=None, name="weight_scale", dtype=torch.float32, spare="input_scale"):
    """Without a tile, the one scale has no dimensions. A scale of one byte is a power of two."""
    down, across = tile or (outputs, inputs)
    codes = (torch.randn(outputs, inputs) * 50).to(E4M3)
    scales = random_scales(-(-outputs // down), -(-inputs // across), around=4e-3)
    stored = scales.to(torch.float8_e8m0fnu if dtype.itemsize == 1 else dtype)
    weight = codes.float() * stored.float().kron(torch.ones(down, across))[:outputs, :inputs]
    stored = stored.view(dtype) if tile else stored[0, 0]
    return {"weight": codes, name: stored, spare: torch.rand(())}, weight


def awq(outputs, inputs):
    stored = {
        "qweight": random_bytes(inputs, outputs // 2).view(torch.int32),
        "qzeros": random_bytes(inputs // 32, outputs // 2).view(torch.int32),
        "scales": random_scales(inputs // 32, outputs, around=0.03),
    }
    weights = QuantizationArgs(num_bits=4, group_size=32, symmetric=False)
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    converted = _convert(AutoAWQConverter(group_size=32), stored)
    weight = PackedQuantizationCompressor.decompress(converted, scheme)["weight"]
    return stored | {"scales": stored["scales"].half()}, weight


def gptq(outputs, inputs, bits=4, group_size=32, version=1, desc_act=False):
    """By its definition: weight[i, j] = scales[g, j] * (code[i, j] - zero[g, j]), g = g_idx[i]."""
    size, top = inputs if group_size == -1 else group_size, 2**bits
    groups = _scatter(inputs, size) if desc_act else torch.arange(inputs).int() // size
    scales = random_scales(-(-inputs // size), outputs, around=0.5 / top)
    codes, zeros = torch.randint(top, (inputs, outputs)), torch.randint(top, scales.shape)
    stored = {
        "qweight": _pack_down(codes, bits),
        "qzeros": _pack_down((zeros.T - int(version == 1)) % top, bits).T.contiguous(),
        "scales": scales.half(),
        "g_idx": groups,
        "bias": torch.zeros(outputs).half(),  # as AutoGPTQ writes for a model without biases
    }
    return stored, (scales[groups] * (codes - zeros[groups])).T


def _pack_down(codes, bits):
    per_word = 32 // bits
    words = sum(codes[at::per_word].numpy() << (bits * at) for at in range(per_word))
    return torch.from_numpy(np.ascontiguousarray(words.astype(np.uint32).view(np.int32)))


def _scatter(inputs, group_size):
    """The order depends on the activations, so matrices that read one input share it."""
    order = torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))
    return order.int() // group_size


def _convert(converter, stored):
    converted = converter.process({f"proj.{name}": x for name, x in stored.items()})
    return {name.removeprefix("proj."): x for name, x in converted.items()}
