"""Copies to and from the device that do not make the host wait."""

from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

_ALIGNMENT = 16


class Staging:
    """A pinned buffer that a step fills from the front. The device reads it later, in order."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._is_host = device.type == "cpu"  # NumPy is then used, whose calls are much quicker
        self._pinned = torch.empty(0, dtype=torch.uint8)
        self._used = 0

    def reset(self) -> None:
        """Start a step. Earlier copies may still read the buffer, so they are waited for."""
        if self._used and self.device.type == "cuda":
            torch.cuda.current_stream().synchronize()  # at once, if the last step read a result
        self._used = 0

    def upload(self, values: NDArray[Any]) -> Tensor:
        if self._is_host:
            return torch.from_numpy(values)
        return self._pin(values).to(self.device, non_blocking=True)

    def write(self, out: Tensor, values: NDArray[Any]) -> None:
        if self._is_host:
            out.numpy()[:] = values
        else:
            out.copy_(self._pin(values), non_blocking=True)

    def scatter(self, buffer: Tensor, cells: NDArray[Any], values: NDArray[Any]) -> None:
        """`buffer[cells] = values`, for distinct int64 cells."""
        if self._is_host:
            buffer.numpy()[cells] = values
        else:
            buffer.index_copy_(0, self.upload(cells), self.upload(values))

    def download(self, tensor: Tensor) -> Callable[[], Tensor]:
        """The function waits for the work so far, but not for what is launched later. It must be
        called in this step, and until then the tensor must not change."""
        if self.device.type != "cuda":
            return tensor.cpu
        host = self._take(tensor.nbytes).view(tensor.dtype).view(tensor.shape)
        host.copy_(tensor, non_blocking=True)
        copied = torch.cuda.current_stream().record_event()

        def wait() -> Tensor:
            copied.synchronize()
            return host

        return wait

    def _pin(self, values: NDArray[Any]) -> Tensor:
        host = torch.from_numpy(values)
        return self._take(host.nbytes).view(host.dtype).view(host.shape).copy_(host)

    def _take(self, num_bytes: int) -> Tensor:
        start = self._used + -self._used % _ALIGNMENT
        self._used = start + num_bytes
        if self._used > len(self._pinned):
            # PyTorch holds the old buffer back until the copies from it are done.
            size = max(2 * self._used, 1 << 20)
            with torch.inference_mode(False):  # it outlives the step
                self._pinned = torch.empty(
                    size, dtype=torch.uint8, pin_memory=self.device.type == "cuda"
                )
        return self._pinned[start : self._used]
