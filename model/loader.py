"""From a path or a hub name to a plan and a tokenizer, and from a plan to a running back end."""

import os
from dataclasses import dataclass
from pathlib import Path

from octavo.model.architectures import build_plan, family
from octavo.model.backends import Backend
from octavo.model.backends.reference import ReferenceBackend
from octavo.model.batch import Capacity
from octavo.model.checkpoint import Config
from octavo.model.errors import ModelError
from octavo.model.formats import huggingface, read_checkpoint
from octavo.model.plan import Plan
from octavo.model.quant import Q8_0, WEIGHT_TYPES
from octavo.model.quantization import quantize
from octavo.model.tokenizer import Tokenizer


@dataclass(frozen=True)
class Model:
    """Checked and ready to run, though no weight has been read yet."""

    name: str  # a hub name, or a file's or folder's own name
    plan: Plan
    tokenizer: Tokenizer
    sampling_defaults: Config


def load_model(name: str, quantization: str = "auto") -> Model:
    """`quantization` is "auto", "none" or a weight type."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib's raises on an unknown user)
    if name and os.path.lexists(path):
        name = Path(os.path.abspath(path)).name  # noqa: PTH100 (`resolve` would follow links into a cache)
    else:
        path = _from_hub(name)
    checkpoint = read_checkpoint(path)
    plan = build_plan(checkpoint)
    if quantization == "auto":
        plan = quantize(plan, Q8_0) if checkpoint.as_trained else plan
    elif quantization != "none":
        plan = quantize(plan, WEIGHT_TYPES[quantization.upper()])
    return Model(name, plan, Tokenizer(checkpoint.vocabulary, plan.vocab_size), checkpoint.sampling_defaults)


def start_backend(name: str, plan: Plan, capacity: Capacity, threads: int) -> Backend:
    if name == "numpy":
        return ReferenceBackend(plan, capacity)
    try:
        from octavo.model.backends.cpu import CpuBackend
    except (ImportError, OSError) as error:
        raise ModelError("llvmlite", f"unsupported on this machine ({error}); use --backend numpy") from None
    return CpuBackend(plan, capacity, threads)


def _from_hub(name: str) -> Path:
    # What can only be a path is never sent to the hub.
    if not name or name.startswith((".", "/", "~")) or name.endswith((".gguf", ".safetensors", ".bin")):
        raise ModelError(name or '""', "missing: no such file or folder")
    from octavo.model import hub  # slow to import, and a local model has no need of it

    return hub.fetch(name, lambda folder: family(huggingface.read_config(folder)), huggingface.shard_names)
