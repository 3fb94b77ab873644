"""Refuses a model whose head answers another question than Octavo would read from it."""

from octavo.model.errors import ModelError
from octavo.model.weights.checkpoint import Config

# By the end of the class's name. Some store their head under the very names that a text's classifier does.
_OTHER_TASKS = {
    "ForTokenClassification": "a token classifier",
    "ForQuestionAnswering": "a question-answering model",
    "ForMultipleChoice": "a multiple-choice model",
}
_TEXT_CLASSIFIER = "ForSequenceClassification"


def check_head(config: Config) -> None:
    classes = config.items("architectures", str, [])
    for name in classes:
        if task := next((task for end, task in _OTHER_TASKS.items() if name.endswith(end)), None):
            cause = f"unsupported: {name} is {task}; Octavo generates, embeds and classifies whole texts"
            raise ModelError(config.source, cause)
    is_bert = config.text("model_type") == "bert"
    classifier = next((name for name in classes if name.endswith(_TEXT_CLASSIFIER)), None)
    if classifier and not is_bert:
        raise ModelError(config.source, f"unsupported: {classifier} is a classifier; Octavo runs only BERT's")


def check_labels(config: Config, labels: tuple[str, ...]) -> None:
    """Tells a token classifier by its labels, where its class is not named or is its author's own."""
    if any(name.endswith(_TEXT_CLASSIFIER) for name in config.items("architectures", str, [])):
        return
    # A tagger marks the beginning of a span, and its inside.
    if span := next((each for each in labels if each.startswith("B-") and f"I-{each[2:]}" in labels), None):
        cause = (
            f"unsupported: its labels, such as {span:.40}, are a token classifier's; Octavo classifies texts"
        )
        raise ModelError(config.source, cause)
