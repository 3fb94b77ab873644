"""Reads how a folder's model pools its embeddings and scores its labels, and the layers that do so."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from octavo.model.errors import ModelError
from octavo.model.formats.files import optional_json, parse_json, read_json, read_text
from octavo.model.formats.huggingface import safetensors
from octavo.model.weights.checkpoint import YES_AND_NO, Config, Readout
from octavo.model.weights.tensor import Tensor

TRANSFORMER_SETTINGS = "sentence_bert_config.json"
_POOLINGS = {"mean_tokens": "mean", "cls_token": "cls", "lasttoken": "last"}
_ORDER = ("Transformer", "LogitScore", "Pooling", "Dense", "Normalize")  # in which Octavo applies them


class _Module(NamedTuple):
    kind: str  # the name of its class
    folder: Path


def read_readout(folder: Path, config: Config) -> Readout:
    modules = _modules(folder)
    kinds = {module.kind for module in modules}
    names = config.section("id2label")
    labels = tuple(names.text(str(number)) for number in range(len(names.values)))
    poolings = [_pooling(optional_json(path / "config.json")) for path in _folders(modules, "Pooling")]
    return Readout(
        pooling=poolings[0] if poolings else None,
        normalized="Normalize" in kinds or not poolings,
        labels=YES_AND_NO if "LogitScore" in kinds else labels,
        score_activation=_score_activation(config),
        dense_activations=tuple(map(_dense_activation, _folders(modules, "Dense"))),
        max_seq_length=_max_seq_length(folder),
    )


def module_tensors(folder: Path, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Gives the weights of the modules that follow the transformer, whose own are `tensors`."""
    modules = _modules(folder)
    added = {}
    for number, path in enumerate(_folders(modules, "Dense")):
        for name, tensor in _dense_tensors(path).items():
            added[name.replace("linear", Readout.dense_name(number))] = tensor
    head = tensors.get("output.weight") or tensors.get("token_embd.weight")
    for path in _folders(modules, "LogitScore"):
        if head:  # or else the builder reports it
            added["cls.output.weight"] = _scored_rows(head, read_json(path / "config.json"), path)
    return added


def _modules(folder: Path) -> list[_Module]:
    """Lists the modules of modules.json, and refuses any that Octavo would not apply as listed."""
    path = folder / "modules.json"
    if not path.exists():
        return []
    # The file holds a list, and the JSON reader takes only an object.
    listed = Config(path, parse_json(path, f'{{"modules": {read_text(path)}}}'.encode()))
    modules = [
        _Module(entry.text("type").rpartition(".")[2], folder / Path(entry.text("path", "")).name)
        for entry in (Config(path, module) for module in listed.items("modules", dict, []))
    ]
    kinds = [module.kind for module in modules]
    if others := set(kinds) - set(_ORDER):
        raise ModelError(path, f"unsupported module {min(others)}; Octavo has {', '.join(_ORDER)}")
    if "Dense" in kinds and ("Pooling" not in kinds or kinds != sorted(kinds, key=_ORDER.index)):
        raise ModelError(path, "unsupported: a Dense module must follow Pooling, and precede Normalize")
    return modules


def _folders(modules: list[_Module], kind: str) -> list[Path]:
    return [module.folder for module in modules if module.kind == kind]


def _max_seq_length(folder: Path) -> int | None:
    """Finds the length that the Transformer module states, or else the tokenizer's."""
    if stated := optional_json(folder / TRANSFORMER_SETTINGS).optional_size("max_seq_length"):
        return stated
    length = optional_json(folder / "tokenizer_config.json").values.get("model_max_length")
    return length if type(length) is int and 0 < length < 2**31 else None  # 10**30 stands for none


def _pooling(config: Config) -> str:
    modes = config.under("pooling_mode_")
    chosen = [mode for mode in modes.values if modes.flag(mode, False)] or [config.text("pooling_mode")]
    pooling = _POOLINGS.get(chosen[0], chosen[0])
    if len(chosen) > 1 or pooling not in _POOLINGS.values():
        cause = f"unsupported pooling {' + '.join(chosen)}; Octavo has mean, cls and last"
        raise ModelError(config.source, cause)
    return pooling


def _dense_activation(folder: Path) -> str:
    """Names a Dense module's activation, and refuses a module that does more than apply that to its layer."""
    config = Config(folder / "config.json", read_json(folder / "config.json"))
    if config.flag("use_residual", False):
        raise ModelError(config.source, "unsupported: a Dense module with a residual connection")
    for key in ("module_input_name", "module_output_name"):
        if (name := config.text(key, "sentence_embedding")) != "sentence_embedding":
            raise ModelError(config.source, f"unsupported: a Dense module whose {key} is {name:.40}")
    return config.text("activation_function", "Tanh").rpartition(".")[2].lower()


def _dense_tensors(folder: Path) -> dict[str, Tensor]:
    path = folder / "model.safetensors"
    if not path.exists():
        cause = "missing: no such file; if the module's weights are pickled, convert them to safetensors"
        raise ModelError(path, cause)
    tensors = safetensors.read_tensors(path, None)
    has_bias = optional_json(folder / "config.json").flag("bias", True)
    expected = ["linear.bias", "linear.weight"] if has_bias else ["linear.weight"]
    if sorted(tensors) != expected:
        raise ModelError(path, f"damaged: by its config.json, its tensors must be {' and '.join(expected)}")
    return tensors


def _scored_rows(head: Tensor, settings: dict[str, object], folder: Path) -> Tensor:
    """Takes the rows of the LM head whose logits a LogitScore module compares: for yes, and for no."""
    tokens = [settings.get("true_token_id"), settings.get("false_token_id")]
    if not all(type(token) is int and 0 <= token < head.rows for token in tokens):
        cause = "unsupported: true_token_id and false_token_id must each be a token's id"
        raise ModelError(folder / "config.json", cause)
    return Tensor.from_array("cls.output.weight", head.select(np.array(tokens)).values())


def _score_activation(config: Config) -> str | None:
    """Finds the function that turns a classifier's logits into scores, if the configuration names one."""
    old_spelling = config.text("sbert_ce_default_activation_function", "")
    function = config.section("sentence_transformers").text("activation_fn", old_spelling).rpartition(".")[2]
    by_function = {"Identity": "none", "Sigmoid": "sigmoid"}
    by_problem = {"regression": "none", "multi_label_classification": "sigmoid"}
    return by_function.get(function) or by_problem.get(config.text("problem_type", ""))
