"""The plan on any GPU, as WGSL compute shaders.

`lowering` picks kernels for the ops, `kernels` compiles them from `shaders/`, and `gpu` owns the device.
Weights and KV pages stay there. A step sends the batch, makes one submission and reads the wanted logits.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import wgpu

from octavo.model.backends.softmax import Softmax
from octavo.model.backends.webgpu.gpu import Gpu, Memory
from octavo.model.backends.webgpu.kernels import padded
from octavo.model.backends.webgpu.lowering import Lowering
from octavo.model.plan import Plan
from octavo.model.plan.batch import Batch, Capacity, Chunk
from octavo.model.plan.ops import Buffer
from octavo.model.plan.passes.fingerprint import fingerprint
from octavo.model.weights.types import Bytes, Floats


class _Commands(NamedTuple):
    shape: tuple[int, int]  # tokens and outputs, which are all that they depend on
    encoded: wgpu.GPUCommandBuffer
    staging: Memory


class WebGpuBackend:
    """Computes in float32. Its kernels differ with the batch's size, and so may the last bits of a logit."""

    softmax = Softmax()

    def __init__(self, plan: Plan, capacity: Capacity, gpu: Gpu) -> None:
        """It owns `gpu` from here on, and closes it even if it cannot start."""
        self.capacity, self._plan, self._vocab_size, self._gpu = capacity, plan, plan.vocab_size, gpu
        features = ["f16"] * gpu.f16 + ["subgroups"] * gpu.subgroups
        self.description = ", ".join(["webgpu", gpu.name, *features])
        self.warning = "This adapter is a software one, far slower than --backend cpu." * gpu.is_software
        with ExitStack() as failure, gpu.starting():
            failure.callback(gpu.close)
            self._program = Lowering(plan, capacity, gpu)
            gpu.staging(_size(plan.output, capacity.outputs))
            self._program.weights.upload()
            failure.pop_all()
        self._next: _Commands | None = None
        self._outputs = 0
        self._hidden: Floats | None = None

    def forward(self, chunks: Sequence[Chunk]) -> Floats:
        batch, gpu = Batch.build(chunks, self._vocab_size, self.capacity), self._gpu
        shape = len(batch.tokens), len(batch.output_rows)
        self._outputs, self._hidden = shape[1], None
        with gpu.running():
            self._program.inputs.fill(batch)
            commands = self._next if self._next and self._next.shape == shape else self._encode(*shape)
            self._next = None  # even if this step is interrupted: a second submission aborts the process
            gpu.device.queue.submit([commands.encoded])
            # A step of decodes is usually followed by one of the same shape. Encode it while this runs.
            self._next = self._encode(*shape) if shape[0] == len(batch.spans) else None
            return _rows(self._plan.output, gpu.collect(commands.staging, _size(self._plan.output, shape[1])))

    def hidden(self) -> Floats:
        if self._hidden is None:
            buffer = self._plan.hidden
            with self._gpu.running():
                raw = self._gpu.read([(self._program.memory[buffer], 0, _size(buffer, self._outputs))])
            self._hidden = _rows(buffer, raw)
        return self._hidden

    def read_page(self, page: int) -> bytes:
        with self._gpu.running():
            return self._gpu.read(self._page(page)).tobytes()

    def write_page(self, page: int, contents: bytes) -> None:
        rest = np.frombuffer(contents, np.uint8)
        with self._gpu.running():
            for memory, offset, size in self._page(page):
                self._gpu.write(memory, rest[:size], offset)
                rest = rest[size:]

    def fingerprint(self) -> bytes:
        """The weights are read from their files again, which is cheaper than from the device."""
        weights = (tensor.read(0, tensor.rows) for tensor in self._plan.tensors())
        layout = [size for *_, size in self._page(0)]
        arithmetic = f"{self.description} {self._program.kernels.digest.hexdigest()} {layout}"
        return fingerprint(self._plan, weights, arithmetic)

    def close(self) -> None:
        self._next = None
        self._gpu.close()

    def _page(self, page: int) -> list[tuple[Memory, int, int]]:
        sizes = ((cache, cache.size // self.capacity.pages) for cache in self._program.caches)
        return [(cache, page * size, size) for cache, size in sizes]

    def _encode(self, tokens: int, outputs: int) -> _Commands:
        encoder, longest = self._gpu.device.create_command_encoder(), self._gpu.grid_length
        compute = encoder.begin_compute_pass()
        for pipeline, bindings, groups in self._program.launches:
            if count := groups(tokens, outputs):
                folds = -(-count // longest)
                compute.set_pipeline(pipeline)
                compute.set_bind_group(0, bindings)
                compute.dispatch_workgroups(-(-count // folds), folds)
        compute.end()
        staging = self._gpu.staging(size := _size(self._plan.output, outputs))
        # Never nothing, since reading the copy is how the host waits for the step.
        encoder.copy_buffer_to_buffer(self._program.memory[self._plan.output], 0, staging, 0, max(size, 16))
        return _Commands((tokens, outputs), encoder.finish(), staging)


def _size(buffer: Buffer, rows: int) -> int:
    return 4 * rows * padded(buffer.width)


def _rows(buffer: Buffer, raw: Bytes) -> Floats:
    return raw.view(np.float32).reshape(-1, padded(buffer.width))[:, : buffer.width]
