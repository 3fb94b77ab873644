"""Refuses a model whose head answers another question than Octavo would read from it."""

from octavo.model.errors import ModelError
from octavo.model.families import FAMILIES
from octavo.model.families.family import Family
from octavo.model.weights.checkpoint import Config

# By the end of the class's name. Some store their head under the very names that a text's classifier does.
_OTHER_TASKS = {
    "ForTokenClassification": "a token classifier",
    "ForQuestionAnswering": "a question-answering model",
    "ForMultipleChoice": "a multiple-choice model",
}
_TEXT_CLASSIFIER = "ForSequenceClassification"


def check_head(config: Config, family: Family) -> None:
    """Refuses a model by the classes that its `architectures` names."""
    classes = config.items("architectures", str, [])
    for name in classes:
        if task := next((task for end, task in _OTHER_TASKS.items() if name.endswith(end)), None):
            cause = f"unsupported: {name} is {task}; Octavo generates, embeds and classifies whole texts"
            raise ModelError(config.source, cause)
    classifier = next((name for name in classes if name.endswith(_TEXT_CLASSIFIER)), None)
    if classifier and not family.huggingface.classifies:
        supported = ", ".join(f"{each.name}'s" for each in FAMILIES.values() if each.huggingface.classifies)
        cause = f"unsupported: {classifier} is a classifier; Octavo runs only {supported}"
        raise ModelError(config.source, cause)


def check_labels(config: Config, labels: tuple[str, ...]) -> None:
    """Refuses a token classifier by its labels, where its class is not named or is its author's own."""
    if any(name.endswith(_TEXT_CLASSIFIER) for name in config.items("architectures", str, [])):
        return
    # A tagger marks the beginning of a span, and its inside.
    if span := next((each for each in labels if each.startswith("B-") and f"I-{each[2:]}" in labels), None):
        cause = (
            f"unsupported: its labels, such as {span:.40}, are a token classifier's; Octavo classifies texts"
        )
        raise ModelError(config.source, cause)
