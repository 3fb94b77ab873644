"""The adapter and its device: what they offer, their buffers, and what their errors mean."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
import wgpu
from numpy.typing import NDArray

from octavo.model.backends.webgpu.aborts import abort_notice
from octavo.model.errors import BackendLost, ModelError
from octavo.model.weights.types import Bytes

Memory: TypeAlias = wgpu.GPUBuffer

_USAGE = wgpu.BufferUsage
_MAX_BINDING_BYTES = 1 << 30  # bytes, so that a kernel's 32-bit indices cannot overflow
_SOURCE = "--backend webgpu"


class Gpu:
    """An open WebGPU device. Tests lower its limits and turn off its features, to mimic a lesser adapter."""

    def __init__(self) -> None:
        adapter = _adapter()
        self.name = f"{adapter.info['device']} on {adapter.info['backend_type']}"
        self.is_software = adapter.info["adapter_type"] == "CPU"
        self._abort_notice = (
            f"octavo: aborted while in wgpu. Most likely the GPU, {self.name}, was lost, as when its "
            "driver resets. Start again, or use --backend cpu."
        )
        features = {"shader-f16", "subgroup"} & set(adapter.features)
        with self.starting():
            self.device = adapter.request_device_sync(required_features=sorted(features))
        self.f16 = "shader-f16" in features
        self.subgroups = "subgroup" in features
        limits = self.device.limits
        self.max_binding_bytes: int = min(
            limits["max-storage-buffer-binding-size"], limits["max-buffer-size"], _MAX_BINDING_BYTES
        )
        self.max_workgroups: int = limits["max-compute-workgroups-per-dimension"]
        self.keys_per_split = 1024 if self.is_software else 128  # in attention; a CPU has few cores to fill
        self.allocated = 0
        self._buffers: list[Memory] = []
        self._staging: Memory | None = None

    def zeros(self, size: int, what: str, remedy: str = "a smaller model") -> Memory:
        """Allocates `size` bytes. If no binding holds that many, the error names `what` and the `remedy`."""
        if size > self.max_binding_bytes:
            sizes = f"{what} take {size:,} bytes, but {self.name} binds at most {self.max_binding_bytes:,}"
            raise ModelError(_SOURCE, f"unsupported: {sizes}; try {remedy}")
        usage = _USAGE.STORAGE | _USAGE.UNIFORM | _USAGE.COPY_SRC | _USAGE.COPY_DST
        self.allocated += size
        self._buffers.append(self.device.create_buffer(size=size + -size % 16, usage=usage, label=what))
        return self._buffers[-1]

    def upload(self, array: NDArray[Any], what: str) -> Memory:
        """Allocates a buffer that holds a copy of the array."""
        memory = self.zeros(array.nbytes, what)
        self.write(memory, array)
        return memory

    def write(self, memory: Memory, array: NDArray[Any], offset: int = 0) -> None:
        """Queues a copy of the array to the device. It takes effect before the next submission."""
        if array.size:
            self.device.queue.write_buffer(memory, offset, np.ascontiguousarray(array))

    def staging(self, size: int) -> Memory:
        """Returns a buffer of at least this size that the host can read, with `read_staging`."""
        if self._staging is None or self._staging.size < size:
            self._staging = self.device.create_buffer(
                size=max(size, 16), usage=_USAGE.MAP_READ | _USAGE.COPY_DST
            )
        return self._staging

    def read_staging(self, staging: Memory, size: int) -> Bytes:
        """Waits for all the work that was submitted, and then reads the staging buffer."""
        staging.map_sync("READ_NOSYNC", 0, max(size, 16))  # plain READ makes a submission of its own
        try:
            return np.frombuffer(staging.read_mapped(0, max(size, 16)), np.uint8)[:size]
        finally:
            staging.unmap()

    def read(self, parts: list[tuple[Memory, int, int]]) -> Bytes:
        """Copies parts of buffers to the host, end to end. Each part is a buffer, an offset and a size."""
        total = sum(size for *_, size in parts)
        staging = self.staging(total)
        encoder = self.device.create_command_encoder()
        at = 0
        for memory, offset, size in parts:
            encoder.copy_buffer_to_buffer(memory, offset, staging, at, size)
            at += size
        self.device.queue.submit([encoder.finish()])
        return self.read_staging(staging, total)

    @contextmanager
    def starting(self) -> Iterator[None]:
        """Turns wgpu's errors in the block into a ModelError that says what to try."""
        try:
            with abort_notice(self._abort_notice):
                yield
        except (wgpu.GPUError, RuntimeError) as error:
            if isinstance(error, wgpu.GPUOutOfMemoryError) or "enough memory" in str(error):
                hint = "try --kv-cache-tokens 4096, --quantization q4_0 or a smaller model"
                cause = f"not enough memory on {self.name}, at {self.allocated / 1e6:,.0f} MB; {hint}"
            else:
                cause = f"{self.name} failed: {_reason(error)}; use --backend cpu"
            raise ModelError(_SOURCE, cause) from None

    @contextmanager
    def running(self) -> Iterator[None]:
        """Turns wgpu's errors in the block into BackendLost.

        Batches are checked and memory is allocated beforehand, so an error means that the device is gone.
        """
        try:
            with abort_notice(self._abort_notice):
                yield
        except (wgpu.GPUError, RuntimeError) as error:
            raise BackendLost(f"The GPU, {self.name}, was lost: {_reason(error)}.") from error

    def close(self) -> None:
        """Destroys the buffers and the device.

        That ends the device's thread, and makes later use an error instead of an abort.
        """
        self.device.destroy()
        while self._buffers:
            self._buffers.pop().destroy()
        if self._staging:
            self._staging.destroy()


def _adapter() -> wgpu.GPUAdapter:
    """Finds the fastest kind of adapter, unless wgpu's own environment variable names one."""
    try:
        adapter: wgpu.GPUAdapter = wgpu.gpu.request_adapter_sync(power_preference="high-performance")
    except (RuntimeError, ValueError):
        named = os.environ.get("WGPUPY_WGPU_ADAPTER_NAME")
        hint = (
            f"none is named {named!r}" if named else "install your GPU's Vulkan driver, or use --backend cpu"
        )
        raise ModelError(_SOURCE, f"missing: no WebGPU adapter was found; {hint}") from None
    return adapter


def _reason(error: Exception) -> str:
    """Returns the innermost cause of an error, which wgpu puts on the last line."""
    return str(error).strip().rpartition("\n")[2].strip().rstrip(".")[:300]
