"""Fills the prompt with which a decoder judges a document: the template that llama.cpp names "rerank".

It is no Jinja. It has places marked {query} and {document}, and may have a line with an instruction.
"""

import re
from collections.abc import Callable

from octavo.model.loader import Model
from octavo.model.tokenizer.escaping import escape_marker

_INSTRUCTION = re.compile(r"(?<=<Instruct>: )[^\n{]*")
_PLACE = re.compile(rf"\{{query\}}|\{{document\}}|{_INSTRUCTION.pattern}")


def template_of(model: Model) -> str | None:
    return model.tokenizer.chat_templates.get("rerank") if model.label_count else None


def ending(template: str) -> str:
    """Returns the part of a template that follows the document."""
    return template.rpartition("{document}")[2]


def fill(
    template: str, query: str, document: str, instruction: str | None, escape: Callable[[str], str]
) -> str:
    """Returns the escaped prompt. It takes one pass, so a text that spells a place's mark stays as it is."""
    texts = {"{query}": query, "{document}": document}

    def text_for(place: re.Match[str]) -> str:
        if place[0] in texts:
            return escape(texts[place[0]])
        return escape(instruction) if instruction else place[0]

    return _PLACE.sub(text_for, escape_marker(template))
