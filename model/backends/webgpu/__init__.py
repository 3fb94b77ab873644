"""Runs a plan on any GPU, as WGSL compute shaders.

`lowering` picks kernels for the ops, `kernels` compiles them from `shaders/`, and `gpu` owns the device.
Weights and caches stay there. A step sends the batch, makes one submission and reads the wanted logits.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import wgpu

from octavo.model.backends.sampling import Softmax
from octavo.model.backends.webgpu.gpu import Gpu, Memory
from octavo.model.backends.webgpu.kernels import ceil_div, padded
from octavo.model.backends.webgpu.lowering import Lowering
from octavo.model.plan import Plan
from octavo.model.plan.batch import Batch, Capacity, Chunk
from octavo.model.plan.caches import CacheKind
from octavo.model.plan.ops import Buffer
from octavo.model.plan.passes.fingerprint import fingerprint
from octavo.model.weights.types import Bytes, Floats

_SOFTWARE_WARNING = "This adapter is a software one, far slower than --backend cpu."


class _Commands(NamedTuple):
    """A step's dispatches, encoded and ready to submit. They depend only on its numbers of rows."""

    tokens: int
    outputs: int
    encoded: wgpu.GPUCommandBuffer
    staging: Memory


class WebGpuBackend:
    """Computes in float32. Its kernels differ with the batch's size, and so may the last bits of a logit."""

    softmax = Softmax()

    def __init__(self, plan: Plan, capacity: Capacity, gpu: Gpu) -> None:
        """Compiles the plan and uploads its weights. It owns `gpu`, and closes it if it cannot start."""
        assert capacity.window is None
        self.capacity = capacity
        self._plan = plan
        self._vocab_size = plan.vocab_size
        self._gpu = gpu
        features = [name for name, is_on in (("f16", gpu.f16), ("subgroups", gpu.subgroups)) if is_on]
        self.description = ", ".join(["webgpu", gpu.name, *features])
        self.warning = _SOFTWARE_WARNING if gpu.is_software else ""
        with ExitStack() as failure, gpu.starting():
            failure.callback(gpu.close)
            self._program = Lowering(plan, capacity, gpu)
            gpu.staging(_nbytes(plan.output, capacity.outputs))
            self._program.weights.upload()
            failure.pop_all()
        self._next_commands: _Commands | None = None
        self._outputs = 0
        self._hidden: Floats | None = None

    def forward(self, chunks: Sequence[Chunk]) -> Floats:
        gpu = self._gpu
        batch = Batch.build(chunks, self._vocab_size, self.capacity)
        tokens = len(batch.tokens)
        outputs = len(batch.output_rows)
        self._outputs = outputs
        self._hidden = None
        with gpu.running():
            self._program.inputs.fill(batch)
            commands = self._next_commands
            if commands is None or (commands.tokens, commands.outputs) != (tokens, outputs):
                commands = self._encode(tokens, outputs)
            self._next_commands = (
                None  # even if this step is interrupted: a second submission aborts the process
            )
            gpu.device.queue.submit([commands.encoded])
            # A step of decodes is usually followed by one of the same shape. Encode it while this runs.
            if tokens == len(batch.spans):
                self._next_commands = self._encode(tokens, outputs)
            logits = gpu.read_staging(commands.staging, _nbytes(self._plan.output, outputs))
        return _as_rows(self._plan.output, logits)

    def hidden(self) -> Floats:
        if self._hidden is None:
            buffer = self._plan.hidden
            with self._gpu.running():
                raw = self._gpu.read([(self._program.memory[buffer], 0, _nbytes(buffer, self._outputs))])
            self._hidden = _as_rows(buffer, raw)
        return self._hidden

    def read_slot(self, kind: CacheKind, slot: int) -> bytes:
        with self._gpu.running():
            return self._gpu.read(self._slot_regions(kind, slot)).tobytes()

    def write_slot(self, kind: CacheKind, slot: int, contents: bytes) -> None:
        rest = np.frombuffer(contents, np.uint8)
        with self._gpu.running():
            for memory, offset, size in self._slot_regions(kind, slot):
                self._gpu.write(memory, rest[:size], offset)
                rest = rest[size:]

    def discard_slot(self, kind: CacheKind, slot: int) -> None:
        """Does nothing. A device's buffers cannot shrink, so each kind keeps all of its slots."""

    def fingerprint(self) -> bytes:
        """Hashes the weights as read from their files again, which is cheaper than from the device."""
        weights = (tensor.read(0, tensor.rows) for tensor in self._plan.resident_tensors())
        layout = [size for *_, size in self._slot_regions("full", 0)]
        arithmetic = f"{self.description} {self._program.kernels.digest.hexdigest()} {layout}"
        return fingerprint(self._plan, weights, arithmetic)

    def close(self) -> None:
        self._next_commands = None
        self._gpu.close()

    def _slot_regions(self, kind: CacheKind, slot: int) -> list[tuple[Memory, int, int]]:
        """Locates a slot in each cache of its kind, as a buffer, an offset and a size."""
        return [(cache, slot * size, size) for cache, size in self._program.caches[kind]]

    def _encode(self, tokens: int, outputs: int) -> _Commands:
        encoder = self._gpu.device.create_command_encoder()
        compute = encoder.begin_compute_pass()
        for pipeline, bindings, workgroups in self._program.launches:
            if count := workgroups(tokens, outputs):
                # A grid that is too long for one dimension is folded into two.
                height = ceil_div(count, self._gpu.max_workgroups)
                compute.set_pipeline(pipeline)
                compute.set_bind_group(0, bindings)
                compute.dispatch_workgroups(ceil_div(count, height), height)
        compute.end()
        size = _nbytes(self._plan.output, outputs)
        staging = self._gpu.staging(size)
        # Even a step with no outputs copies a little, since reading the copy is how the host waits for it.
        encoder.copy_buffer_to_buffer(self._program.memory[self._plan.output], 0, staging, 0, max(size, 16))
        return _Commands(tokens, outputs, encoder.finish(), staging)


def _nbytes(buffer: Buffer, rows: int) -> int:
    return 4 * rows * padded(buffer.width)


def _as_rows(buffer: Buffer, raw: Bytes) -> Floats:
    return raw.view(np.float32).reshape(-1, padded(buffer.width))[:, : buffer.width]
