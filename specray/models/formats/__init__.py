"""The formats in which quantized checkpoints are published, one in each file.

A file reads its publisher's config into a `Scheme`, and its tensors into a `StoredMatrix`. A
matrix's layout follows from its tensors and not from the config, because checkpoints mix them.
"""

from collections.abc import Callable
from typing import Any

from specray.models.formats import awq, compressed_tensors, fp4, fp8, gptq, modelopt
from specray.models.formats.stored import Module, StoredMatrix
from specray.models.specs.model import Scheme

METHODS: dict[str, Callable[[dict[str, Any]], Scheme]] = {  # by `quant_method`
    "compressed-tensors": compressed_tensors.read_scheme,
    "fp8": fp8.read_scheme,
    "modelopt": modelopt.read_scheme,
    "mxfp4": fp4.read_scheme,
    "awq": awq.read_scheme,
    "gptq": gptq.read_scheme,
}
# A module or a stack of experts is quantized if its name and one of these name a tensor.
MARKS = (
    ".weight_scale",
    ".weight_scale_inv",
    ".weight_packed",
    ".qweight",
    "_blocks",
    "_scale_inv",
)


def find_matrix(module: Module) -> StoredMatrix:
    if ".qweight" in module:
        has_row_per_input = module.find(".qweight", "I32").shape[:1] == module.shape[1:]
        return (awq if has_row_per_input else gptq).find_matrix(module)
    if ".weight_packed" in module:
        return compressed_tensors.find_matrix(module)
    if ".weight_scale_2" in module:
        return modelopt.find_matrix(module)
    return fp8.find_matrix(module)


def find_expert(stack: Module, index: int, num_experts: int, transposed: bool) -> StoredMatrix:
    if "_blocks" in stack:
        return fp4.find_expert(stack, index, num_experts)
    return fp8.find_expert(stack, index, num_experts, transposed)
