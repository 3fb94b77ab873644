"""Starts the back end. Drivers vary, so a real GPU must first match the reference on a small plan."""

from contextlib import closing

import numpy as np

from octavo.model.backends import selftest
from octavo.model.backends.reference import ReferenceBackend
from octavo.model.backends.webgpu import WebGpuBackend
from octavo.model.backends.webgpu.gpu import Gpu
from octavo.model.errors import ModelError
from octavo.model.plan import Plan
from octavo.model.plan.batch import Capacity


def start(plan: Plan, capacity: Capacity) -> WebGpuBackend:
    """Starts the back end on the best adapter. Raises ModelError if that fails the self-test."""
    gpu = Gpu()
    if not gpu.is_software:
        if not passes_selftest(gpu, plan):
            raise ModelError(
                gpu.name, "unsupported: it gave wrong results; update its driver, or use --backend cpu"
            )
        gpu = Gpu()  # the self-test closed the first
    return WebGpuBackend(plan, capacity, gpu)


def passes_selftest(gpu: Gpu, like: Plan) -> bool:
    """Compares the GPU with the reference, on the weight types and KV type of `like`. It closes `gpu`."""
    plan = selftest.plan_for(selftest.matrix_types(like), selftest.kv_type_of(like))
    expected = ReferenceBackend(plan, selftest.CAPACITY).forward(selftest.last_rows(selftest.ROWS))
    with closing(WebGpuBackend(plan, selftest.CAPACITY, gpu)) as backend:
        return all(
            np.allclose(backend.forward(selftest.last_rows(rows)), expected[-rows:], atol=1e-3)
            for rows in (selftest.ROWS, 5, 1)  # one for each matmul kernel
        )
