"""Fills in the shaders' templates, compiles them, and binds buffers to the names that they declare."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple, TypeAlias

import jinja2
import wgpu

from octavo.model.backends.webgpu.gpu import Gpu, Memory
from octavo.model.plan.batch import PAGE_SIZE

# Counts a dispatch's workgroups from a step's numbers of tokens and outputs. With none, it is skipped.
Workgroups: TypeAlias = Callable[[int, int], int]

# Templates declare a binding by calling one of these. Each has its address space, and its type in a layout.
_ACCESS = {
    "read": ("storage, read", "read-only-storage"),
    "write": ("storage, read_write", "storage"),
    "uniform": ("uniform", "uniform"),
}


def ceil_div(total: int, size: int) -> int:
    return -(-total // size)


def padded(width: int) -> int:
    """Returns the stride of a buffer's rows, in floats. Those beyond its width are always zero."""
    return width + -width % 32


class Launch(NamedTuple):
    """One dispatch of a step: a kernel with its buffers bound."""

    pipeline: wgpu.GPUComputePipeline
    bindings: wgpu.GPUBindGroup
    workgroups: Workgroups


@dataclass(frozen=True)
class _Kernel:
    pipeline: wgpu.GPUComputePipeline
    layout: wgpu.GPUBindGroupLayout
    names: list[str]  # of its bindings, in order


class Kernels:
    """Compiles each shader once for each set of constants."""

    def __init__(self, gpu: Gpu, step: Memory) -> None:
        self._gpu = gpu
        self._step = step
        self._compiled: dict[Hashable, _Kernel] = {}
        self.digest = sha256()  # of all the code so far
        self._templates = jinja2.Environment(
            # A shader is known by its file's name, whichever folder it is in.
            loader=jinja2.FileSystemLoader(sorted(Path(__file__).with_name("shaders").iterdir())),
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            keep_trailing_newline=True,
        )

    def launch(
        self,
        name: str,
        buffers: Mapping[str, Memory],
        workgroups: Workgroups,
        **constants: Hashable,
    ) -> Launch:
        """Binds buffers by name to the shader `name`, which it compiles for these constants if need be."""
        key = name, tuple(constants.items())
        if key not in self._compiled:
            self._compiled[key] = self._compile(name, constants)
        kernel = self._compiled[key]
        named = {"step": self._step, **buffers}
        entries = [{"binding": n, "resource": {"buffer": named[each]}} for n, each in enumerate(kernel.names)]
        bindings = self._gpu.device.create_bind_group(layout=kernel.layout, entries=entries)
        return Launch(kernel.pipeline, bindings, workgroups)

    def _compile(self, name: str, constants: Mapping[str, Hashable]) -> _Kernel:
        gpu = self._gpu
        device = gpu.device
        declared: dict[str, str] = {}

        def declare(access: str, variable: str, kind: str) -> str:
            space, binding_type = _ACCESS[access]
            declared[variable] = binding_type
            return f"@group(0) @binding({len(declared) - 1}) var<{space}> {variable}: {kind};"

        values = {
            "f16": gpu.f16,
            "subgroups": gpu.subgroups,
            "padded": padded,
            "page_size": PAGE_SIZE,
            **constants,
        }
        values |= {access: partial(declare, access) for access in _ACCESS}
        code = "".join(
            self._templates.get_template(f"{part}.wgsl").render(values) for part in ("prelude", name)
        )
        self.digest.update(code.encode())
        layout = device.create_bind_group_layout(
            entries=[
                {"binding": number, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
                for number, kind in enumerate(declared.values())
            ]
        )
        pipeline = device.create_compute_pipeline(
            label=name,
            layout=device.create_pipeline_layout(bind_group_layouts=[layout]),
            compute={"module": device.create_shader_module(label=name, code=code), "entry_point": "main"},
        )
        return _Kernel(pipeline, layout, list(declared))
