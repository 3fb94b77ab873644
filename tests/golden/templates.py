"""Compares Octavo's prompt for a chat with tools and a past call with that of transformers, by template.

It needs transformers, and a folder of templates such as llama.cpp's models/templates:
python -m tests.golden.templates FOLDER
"""

import sys
from collections import defaultdict
from pathlib import Path

from transformers import PreTrainedTokenizerFast

from octavo.server.errors import RequestError
from octavo.server.text.chat import Chat
from tests.server.text.test_real_templates import HISTORY, TOOLS
from tests.support import tiny
from tests.support.replies import ROLES, Replies

TOKENIZER = PreTrainedTokenizerFast(tokenizer_object=tiny.tokenizer(), **ROLES)


def of_transformers(source, messages):
    tools = [tool.for_template() for tool in TOOLS]
    try:
        return TOKENIZER.apply_chat_template(
            messages, tools, chat_template=source, add_generation_prompt=True, tokenize=False
        )
    except Exception:
        return None


def verdict(source):
    replies = Replies(source)
    try:
        ours = replies.prompt(Chat(HISTORY, TOOLS))
    except RequestError:
        return "The template is not for an ordinary chat"
    if "fallback" in (description := replies.chat_format.description):
        return f"A fallback, {description.partition('fallback ')[2].partition(';')[0]}"
    can = replies.chat_format._with_tools
    theirs = of_transformers(source, HISTORY)
    if ours == theirs:
        return "Equal"
    if ours == of_transformers(source, [can.shape.apply(message) for message in HISTORY]):
        return "Equal, if transformers is given the call in the shape that the template needs"
    if theirs is None and of_transformers(source, HISTORY[:1]) is None:
        return "transformers cannot render tools with it"
    if theirs is None and can.tools_variable:
        return "transformers cannot render a call with it"
    if not can.tools_variable:
        return "Octavo adds the tools, which the template leaves out"
    return "Octavo adds the call, which the template leaves out" if not can.calls else "Different"


if __name__ == "__main__":
    names = defaultdict(list)
    for path in sorted(Path(sys.argv[1]).glob("*.jinja")):
        names[verdict(path.read_text())].append(path.stem)
    for outcome, stems in sorted(names.items(), key=lambda item: -len(item[1])):
        print(f"{outcome} ({len(stems)}): {', '.join(stems)}\n")
