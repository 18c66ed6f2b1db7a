"""Records Triton's launches in place of running them, and compiles them for a GPU that is not here.

It needs a process of its own, with the interpreter off. Tensors are on the meta device, where an
address is the offset into the storage, so views are aligned as they would be on a GPU.
"""

import contextlib
import functools
import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from specray_kernels.gpu.chip import H100, Chip

CHIPS = {
    80: Chip(80, 108, 163 * 1024),  # A100
    86: Chip(86, 72, 99 * 1024),  # A10
    89: Chip(89, 142, 99 * 1024),  # L40S
    90: H100,
    100: Chip(100, 148, 227 * 1024),  # B200
}


@functools.cache
def _backend(capability):
    return make_backend(GPUTarget("cuda", capability, 32))


@functools.cache
def _binder(kernel):
    """Triton's own function from arguments to their specialisation, which is alike on all chips."""
    return create_function_from_signature(kernel.signature, kernel.params, _backend(90))


class Launch:
    def __init__(self, kernel, arguments, keywords):
        self.name, self._kernel, self._keywords = kernel.__name__, kernel, keywords
        self._bound = _, specialisation, options = _binder(kernel)(*arguments, **keywords)
        by_name = dict(zip(kernel.arg_names, specialisation, strict=True))
        self.constants = {name: x for name, (kind, x) in by_name.items() if kind == "constexpr"}
        self.constants |= options
        self.types = {name: kind for name, (kind, _) in by_name.items() if kind != "constexpr"}
        self._key = by_name | options
        self.identity = kernel, repr(self._key)  # equal exactly if two launches share a compilation

    def differences(self, other):
        return {name: x for name, x in self._key.items() if other._key.get(name) != x}

    def compile(self, capability):
        backend = _backend(capability)
        options, *source = self._kernel._pack_args(backend, self._keywords, *self._bound)
        kernel = triton.compile(ASTSource(self._kernel, *source), backend.target, vars(options))
        memory = kernel.metadata.shared, kernel.metadata.tmem_size or 0
        return Compiled(*memory, kernel.asm["ptx"], kernel.asm["cubin"])


@dataclass
class Compiled:
    shared_bytes: int
    tensor_memory_columns: int  # from sm_100 on
    ptx: str
    cubin: bytes

    @functools.cached_property
    def resources(self):
        """For one thread: REG is its registers, and STACK the bytes that they spill into."""
        with tempfile.NamedTemporaryFile() as file:
            file.write(self.cubin)
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
            usage = subprocess.check_output(command, text=True)
        return {name: int(value) for name, value in re.findall(r"(\w+):(\d+)", usage)}

    @property
    def products(self):
        """The kinds of tensor-core instruction, such as `wgmma`, or `mma:e4m3` for FP8 operands."""
        found = re.findall(r"\b(mma|wgmma|tcgen05)\.(?:sync|mma)(\S*)", self.ptx)
        return {kind + ":e4m3" * bool(re.search("e4m3|f8f6f4", rest)) for kind, rest in found}

    @property
    def loads(self):
        """How many instructions read global memory, by the bytes that a thread reads with each."""
        plain = re.findall(r"ld\.global\S*?(?:\.v(\d))?\.[a-z](\d+)\s", self.ptx)
        copies = re.findall(r"cp\.async\.c[ag]\.shared\.global[^,]*,[^,]*, (\w+)", self.ptx)
        sizes = [int(count or 1) * int(bits) // 8 for count, bits in plain]
        return Counter(sizes + [int(size, 0) for size in copies])

    @property
    def is_pipelined(self):
        return "cp.async" in self.ptx


@contextlib.contextmanager
def recording():
    """Yields a list that gets each Launch, and None each time that the host reads a tensor.

    A read by `tolist` or `cpu` gives ones. Any other read of a meta tensor raises.
    """
    events, real_tolist = [], torch.Tensor.tolist

    def launch(kernel, *arguments, grid, warmup, **keywords):
        events.append(Launch(kernel, arguments, keywords))

    def copy(tensor):
        if not tensor.is_meta:
            return tensor
        events.append(None)
        return torch.ones(tensor.shape, dtype=tensor.dtype)

    with (
        mock.patch.object(JITFunction, "run", launch),
        mock.patch.object(torch.Tensor, "tolist", lambda tensor: real_tolist(copy(tensor))),
        mock.patch.object(torch.Tensor, "cpu", copy),
    ):
        yield events
