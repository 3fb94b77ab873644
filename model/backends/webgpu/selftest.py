"""Starts the back end. Drivers vary, so a real GPU must first match the reference on a small plan."""

from contextlib import closing

import numpy as np

from octavo.model.backends import selftest as trial
from octavo.model.backends.reference import ReferenceBackend
from octavo.model.backends.webgpu import WebGpuBackend
from octavo.model.backends.webgpu.gpu import Gpu
from octavo.model.errors import ModelError
from octavo.model.plan import Plan
from octavo.model.plan.batch import Capacity


def start(plan: Plan, capacity: Capacity) -> WebGpuBackend:
    gpu = Gpu()
    if not gpu.is_software:
        if not passes_trial(gpu, plan):
            raise ModelError(
                gpu.name, "unsupported: it gave wrong results; update its driver, or use --backend cpu"
            )
        gpu = Gpu()
    return WebGpuBackend(plan, capacity, gpu)


def passes_trial(gpu: Gpu, like: Plan) -> bool:
    """It closes `gpu`."""
    plan = trial.plan_for(trial.matrix_types(like), like.attentions()[0].kv_type)
    expected = ReferenceBackend(plan, trial.CAPACITY).forward(trial.last(trial.ROWS))
    with closing(WebGpuBackend(plan, trial.CAPACITY, gpu)) as backend:
        return all(
            np.allclose(backend.forward(trial.last(rows)), expected[-rows:], atol=1e-3)
            for rows in (trial.ROWS, 5, 1)  # one for each kernel of a product
        )
