"""GPUs for tests, which skip where there is none."""

from functools import cache

import pytest

from octavo.model.errors import ModelError


@cache
def _missing():
    try:
        from octavo.model.backends.webgpu.gpu import Gpu

        Gpu()
    except (ImportError, ModelError) as error:
        return f"needs a WebGPU adapter, such as Debian's mesa-vulkan-drivers ({error})"
    return None


def require():
    if _missing():
        pytest.skip(_missing())


def usual():
    require()
    from octavo.model.backends.webgpu.gpu import Gpu

    return Gpu()


def on_gpu(plan, capacity, gpu):
    from octavo.model.backends.webgpu import WebGpuBackend

    return WebGpuBackend(plan, capacity, gpu)
