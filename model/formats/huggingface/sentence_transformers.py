"""Reads how a folder's model pools its embeddings and scores its labels."""

from pathlib import Path

from octavo.model.errors import ModelError
from octavo.model.formats.files import optional_json, parse_json, read_text
from octavo.model.weights.checkpoint import Config, Readout

_POOLINGS = {"mean_tokens": "mean", "cls_token": "cls", "lasttoken": "last"}


def read_readout(folder: Path, config: Config) -> Readout:
    modules = _modules(folder / "modules.json")
    names = config.section("id2label")
    labels = tuple(names.text(str(number)) for number in range(len(names.values)))
    pooling = None
    if "Pooling" in modules:
        pooling = _pooling(optional_json(folder / modules["Pooling"] / "config.json"))
    if others := modules.keys() - {"Transformer", "Pooling", "Normalize"}:
        cause = f"unsupported module {min(others)}; Octavo only pools and normalizes"
        raise ModelError(folder / "modules.json", cause)
    return Readout(pooling, "Normalize" in modules or pooling is None, labels, _score_activation(config))


def _modules(path: Path) -> dict[str, str]:
    """Maps the class of each module to its folder."""
    if not path.exists():
        return {}
    # The file holds a list, and the JSON reader takes only an object.
    listed = Config(path, parse_json(path, f'{{"modules": {read_text(path)}}}'.encode()))
    modules = (Config(path, module) for module in listed.items("modules", dict, []))
    return {module.text("type").rpartition(".")[2]: Path(module.text("path", "")).name for module in modules}


def _pooling(config: Config) -> str:
    modes = config.under("pooling_mode_")
    chosen = [mode for mode in modes.values if modes.flag(mode, False)] or [config.text("pooling_mode")]
    pooling = _POOLINGS.get(chosen[0], chosen[0])
    if len(chosen) > 1 or pooling not in _POOLINGS.values():
        cause = f"unsupported pooling {' + '.join(chosen)}; Octavo has mean, cls and last"
        raise ModelError(config.source, cause)
    return pooling


def _score_activation(config: Config) -> str | None:
    """Finds the function that turns a classifier's logits into scores, if the configuration names one."""
    old_spelling = config.text("sbert_ce_default_activation_function", "")
    function = config.section("sentence_transformers").text("activation_fn", old_spelling).rpartition(".")[2]
    by_function = {"Identity": "none", "Sigmoid": "sigmoid"}
    by_problem = {"regression": "none", "multi_label_classification": "sigmoid"}
    return by_function.get(function) or by_problem.get(config.text("problem_type", ""))
