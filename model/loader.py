"""Loads a path or a hub name as a plan and a tokenizer, and starts a back end on a plan."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

from octavo.model.backends import Backend, SharedThreads
from octavo.model.backends.link import Link
from octavo.model.backends.reference import ReferenceBackend
from octavo.model.backends.tower import Tower
from octavo.model.errors import ModelError
from octavo.model.families import build_plan, family_of
from octavo.model.families.towers import build_vision, towers_for
from octavo.model.formats import other_parts, read_checkpoint, read_tower
from octavo.model.formats.adapters import peft
from octavo.model.plan import Plan
from octavo.model.plan.batch import Capacity
from octavo.model.plan.kv_types import KvType
from octavo.model.plan.passes.kv_type import rotates_well, suits_int8, with_checked_kv_type
from octavo.model.plan.passes.quantize import quantize
from octavo.model.plan.passes.select_rows import select_rows_early
from octavo.model.tokenizer import Tokenizer
from octavo.model.vision import Vision
from octavo.model.weights.checkpoint import Checkpoint
from octavo.model.weights.types import Q8_0, WEIGHT_TYPES


@dataclass(frozen=True)
class Model:
    """A model that is checked and ready to run, though no weight has been read yet."""

    name: str  # a hub name, or a file's or folder's own name
    checkpoint: Checkpoint
    plan: Plan
    tokenizer: Tokenizer
    quantization: str
    kv_type: KvType
    vision: Vision | None = None
    why_no_vision: str = "it has no vision tower"
    text_alone: "Model | None" = None  # the same without its tower, unless that was asked for by name

    @property
    def label_count(self) -> int:
        """The number of its classifier's labels, or 0 if it has no classifier."""
        if self.plan.label_head:
            return self.plan.label_head.output.width
        return 0 if self.plan.causal or self.plan.output is self.plan.hidden else self.plan.output.width

    def limited_to(self, context: int) -> "Model":
        """Returns the model for a shorter context. LongRoPE's frequencies depend on that limit."""
        if context == (self.checkpoint.context_limit or self.plan.context_length):
            return self
        checkpoint = replace(self.checkpoint, context_limit=context)
        plan = _quantized_plan(checkpoint, self.quantization).with_kv_type(self.kv_type)
        return replace(self, checkpoint=checkpoint, plan=plan)


def load_model(
    name: str,
    quantization: str = "auto",
    tokenizer: str | None = None,
    kv_type: KvType | Literal["auto"] = "f16",
    *,
    revision: str | None = None,
    downloads: bool = True,
    lora: Sequence[str] = (),
    vision: bool = False,
    mmproj: str | None = None,
    image_max_tokens: int | None = None,
) -> Model:
    """Reads and checks a model, from a path or else from the hub.

    `quantization` is "auto", "none" or a weight type. `tokenizer` is a file or a folder. A `kv_type`
    of "auto" is int8 for a model that keeps its accuracy with it, and f16 for any other. `lora` names the
    adapters to merge. A PEFT adapter may also be the model, and then it names its base.

    With `vision`, it also reads the vision tower: from the file `mmproj`, or else the model's own.
    Only the numpy and cpu back ends run the plan then, and not as shards.
    """
    located = _locate(name, revision, downloads, with_mmproj=vision and not mmproj)
    adapters = [_locate(adapter, None, downloads) for adapter in lora]
    base = located
    if peft.is_adapter(located.path):
        adapters.insert(0, located)
        base = _locate_base(located, downloads)
    paths = [adapter.path for adapter in adapters]
    tokenizer_path = expand_user(tokenizer) if tokenizer else None
    checkpoint = read_checkpoint(base.path, tokenizer_path, paths, exact=quantization != "auto")
    checkpoint.notes.extend(base.notes)
    for adapter in adapters:
        checkpoint.notes.extend((f"The adapter {adapter.name} is merged into {base.name}.", *adapter.notes))
    plan = _quantized_plan(checkpoint, quantization)
    if kv_type == "auto":
        kv_type = "int8" if family_of(checkpoint.config).int8_attention and suits_int8(plan) else "f16"
    plan = with_checked_kv_type(plan, kv_type)
    text_tokenizer = Tokenizer(checkpoint.vocabulary, plan.vocab_size)
    model = Model(located.name, checkpoint, plan, text_tokenizer, quantization, kv_type)
    if not vision:
        return model
    if mmproj:
        return _with_vision(model, expand_user(mmproj), image_max_tokens)
    try:
        seeing = _with_vision(model, base.mmproj, image_max_tokens)
    except ModelError as error:  # nobody asked for this tower, and the model is still good for text
        checkpoint.notes.append(f"It takes no images: {error}")
        return replace(model, why_no_vision=f"its vision tower cannot be used: {error.cause}")
    return replace(seeing, text_alone=model) if seeing.vision else seeing


def _with_vision(model: Model, mmproj: Path | None, max_tokens: int | None) -> Model:
    """Returns the model with its vision tower, and with a plan that takes the tower's rows."""
    text = model.checkpoint
    if text.has_stale_tower:
        raise ModelError(model.name, "an adapter changes the vision tower, where Octavo does not merge it")
    tower = read_tower(text, mmproj)
    if tower is None:
        if "gguf_architecture" in text.config and towers_for(text.config.text("model_type")):
            reason = "no mmproj file with a vision tower was found beside it; name one with --mmproj"
            return replace(model, why_no_vision=reason)
        return model
    vision = build_vision(tower, max_tokens)
    for marker in (vision.token, vision.placeholder, *vision.markers):
        if model.tokenizer.added_token_id(marker) not in model.tokenizer.control_tokens:
            raise ModelError(tower.source, f"does not fit this model, which has no control token {marker}")
    unread = [part for part in text.other_parts if part != other_parts.VISION]
    notes = [note for note in text.notes if note not in other_parts.notes_on(text.other_parts)]
    notes += other_parts.notes_on(unread, sees=True)
    text = replace(text, notes=notes, image_stages=vision.row_width // text.config.size("hidden_size"))
    plan = _quantized_plan(text, model.quantization).with_kv_type(model.kv_type)
    two_sided = any(op.whole_images for op in plan.attentions())
    vision = replace(vision, plan=_tower_plan(vision.plan, model), two_sided=two_sided)
    return replace(model, checkpoint=text, plan=plan, vision=vision)


def _tower_plan(plan: Plan, model: Model) -> Plan:
    """Gives a tower the precision of its text model, though never fewer than 8 bits.

    Most repositories offer only a float mmproj beside their quantized models, so nobody chose its type.
    """
    plan = plan.with_kv_type("f32" if model.kv_type == "f32" else "f16")
    if model.quantization == "none":
        return plan
    plan = replace(plan, allows_int16=True)
    if all(tensor.type.is_float for tensor in model.plan.resident_tensors()):
        return plan
    if model.kv_type == "int8" and all(map(rotates_well, plan.attentions())):
        plan = plan.with_kv_type("int8")
    return quantize(plan, Q8_0)


class _Located(NamedTuple):
    name: str  # a hub name, or a file's or folder's own name
    path: Path
    notes: tuple[str, ...] = ()
    mmproj: Path | None = None


def _locate(name: str, revision: str | None, downloads: bool, *, with_mmproj: bool = False) -> _Located:
    """Finds a model or an adapter on this disk, or else on the hub."""
    path = expand_user(name)
    if name and os.path.lexists(path):
        if revision is not None:
            raise ModelError(name, "is on this disk, and --revision is only for a Hugging Face name")
        own_name = Path(os.path.abspath(path)).name  # noqa: PTH100 (`resolve` would follow links into a cache)
        return _Located(own_name, path)
    from octavo.model import hub  # slow to import, and a local model has no need of it

    locate = hub.fetch if downloads else hub.cached
    located = locate(replace(hub.parse_name(name, revision), with_mmproj=with_mmproj))
    return _Located(name, located.path, located.notes, located.mmproj)


def _locate_base(adapter: _Located, downloads: bool) -> _Located:
    """Finds the model that a PEFT adapter names as its base."""
    name, revision = peft.base_of(adapter.path)
    try:
        return _locate(name, None if os.path.lexists(expand_user(name)) else revision, downloads)
    except ModelError as error:
        remedy = "To use another copy, give that as MODEL, and the adapter as --lora"
        raise ModelError(adapter.name, f"needs its base model, {error}. {remedy}") from None


def expand_user(name: str) -> Path:
    """Expands a leading `~` in a path."""
    return Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib's raises on an unknown user)


def _quantized_plan(checkpoint: Checkpoint, quantization: str) -> Plan:
    plan = build_plan(checkpoint)
    if quantization == "auto":
        if not checkpoint.as_trained:
            return plan
        return quantize(plan, Q8_0) if plan.causal else replace(plan, allows_int16=True)
    return plan if quantization == "none" else quantize(plan, WEIGHT_TYPES[quantization.upper()])


def is_int8_faster(backend: str, instruction_set: str) -> bool:
    """Says whether attention is faster in int8 than in floats, on the named back end of this machine."""
    if backend != "cpu":
        return False
    try:
        from octavo.model.backends.cpu import isa
    except (ImportError, OSError):  # starting the back end reports it
        return False
    name = isa.supported()[0].name if instruction_set == "auto" else instruction_set
    return name != isa.PORTABLE.name  # which has no instruction that multiplies bytes


def start_threads(count: int) -> SharedThreads:
    """Starts threads for `cpu` back ends that come and go. They hold none of a model's memory."""
    try:
        from octavo.model.backends.cpu import isa
        from octavo.model.backends.cpu.runtime.compute_threads import ComputeThreads
        from octavo.model.backends.cpu.runtime.memory import Arena
    except (ImportError, OSError) as error:
        raise _without_llvm(error) from None
    return ComputeThreads(count, isa.PORTABLE, Arena())


def start_backend(
    name: str,
    plan: Plan,
    capacity: Capacity,
    threads: int,
    instruction_set: str = "auto",
    beside: Backend | SharedThreads | None = None,
) -> Backend:
    """Starts the named back end on a whole model, which reads the weights.

    It shares the threads of `beside`: those of `start_threads`, or another back end of the same name.
    """
    return start_shard(name, select_rows_early(plan), capacity, threads, instruction_set, None, beside)


def start_tower(vision: Vision, beside: Backend) -> Tower:
    """Starts a model's vision tower, which reads its weights. It shares the threads of `beside`."""
    if isinstance(beside, ReferenceBackend):
        return Tower(vision, ReferenceBackend(vision.plan, vision.capacity))
    from octavo.model.backends.cpu import CpuBackend

    assert isinstance(beside, CpuBackend), "no other back end runs a plan that takes images"
    backend = CpuBackend(vision.plan, vision.capacity, beside.num_threads, beside.isa, beside=beside)
    return Tower(vision, backend)


def start_shard(
    name: str,
    plan: Plan,
    capacity: Capacity,
    threads: int,
    instruction_set: str,
    link: Link | None,
    beside: Backend | SharedThreads | None = None,
) -> Backend:
    """Starts the named back end on the plan as it is, with no further pass. `link` reaches other ranks."""
    if name == "numpy":
        return ReferenceBackend(plan, capacity, link)
    if name == "webgpu":
        if find_spec("wgpu") is None:
            raise ModelError(
                "--backend webgpu", "missing: install Octavo with its webgpu extra: pip install '.[webgpu]'"
            )
        from octavo.model.backends.webgpu.selftest import start

        return start(plan, capacity)
    try:
        from octavo.model.backends.cpu import CpuBackend
        from octavo.model.backends.cpu.runtime.compute_threads import ComputeThreads
        from octavo.model.backends.cpu.selftest import choose_instruction_set
    except (ImportError, OSError) as error:
        raise _without_llvm(error) from None
    assert beside is None or isinstance(beside, CpuBackend | ComputeThreads)
    return CpuBackend(
        plan, capacity, threads, choose_instruction_set(plan, instruction_set), link=link, beside=beside
    )


def _without_llvm(error: Exception) -> ModelError:
    return ModelError("llvmlite", f"unsupported on this machine ({error}); use --backend numpy")
