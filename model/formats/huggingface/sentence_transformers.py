"""What a folder says of how to read embeddings and scores off its model."""

from pathlib import Path

from octavo.model.errors import ModelError
from octavo.model.formats.files import optional_json, parse_json, read_text
from octavo.model.weights.checkpoint import Config, Readout

_POOLINGS = {"mean_tokens": "mean", "cls_token": "cls", "lasttoken": "last"}


def read_readout(folder: Path, config: Config) -> Readout:
    modules = _modules(folder / "modules.json")
    names = config.section("id2label")
    labels = tuple(names.text(str(number)) for number in range(len(names.values)))
    pooling = (
        _pooling(optional_json(folder / modules["Pooling"] / "config.json")) if "Pooling" in modules else None
    )
    if others := modules.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise ModelError(
            folder / "modules.json", f"unsupported module {min(others)}; Octavo only pools and normalizes"
        )
    return Readout(pooling, "Normalize" in modules or pooling is None, labels, _squash(config))


def _modules(path: Path) -> dict[str, str]:
    """Each module's folder, by its class."""
    listed = Config(
        path, parse_json(path, f'{{"modules": {read_text(path)}}}'.encode()) if path.exists() else {}
    )
    modules = (Config(path, module) for module in listed.items("modules", dict, []))
    return {module.text("type").rpartition(".")[2]: Path(module.text("path", "")).name for module in modules}


def _pooling(config: Config) -> str:
    modes = config.under("pooling_mode_")
    chosen = [mode for mode in modes.values if modes.flag(mode, False)] or [config.text("pooling_mode")]
    pooling = _POOLINGS.get(chosen[0], chosen[0])
    if len(chosen) > 1 or pooling not in _POOLINGS.values():
        raise ModelError(
            config.source, f"unsupported pooling {' + '.join(chosen)}; Octavo has mean, cls and last"
        )
    return pooling


def _squash(config: Config) -> str | None:
    old = config.text("sbert_ce_default_activation_function", "")
    function = config.section("sentence_transformers").text("activation_fn", old).rpartition(".")[2]
    by_problem = {"regression": "none", "multi_label_classification": "sigmoid"}
    return {"Identity": "none", "Sigmoid": "sigmoid"}.get(function) or by_problem.get(
        config.text("problem_type", "")
    )
