"""A server whose model says what a test tells it to. All but the back end is real."""

from contextlib import contextmanager

import numpy as np

from octavo.model.backends.sampling import Softmax
from tests.support import tiny
from tests.support.engines import running
from tests.support.servers import hosting

MARKERS = ["<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "<think>", "</think>"]
STRADDLERS = ['"}}', ".\n<tool", ">\n\nThe", '{"']  # tokens that cross from one part of a reply to the next


def template(call, before="", between="", after="", check="", prompt=""):
    """Builds a ChatML chat template. `call` is Jinja that writes the call `c`, whose function is `f`."""
    calls = "{% for c in m.tool_calls %}{% set f = c.function %}" + call
    calls += "{% if not loop.last %}" + between + "{% endif %}{% endfor %}"
    message = "<|im_start|>{{ m.role }} {{ m.reasoning_content }}{{ m.content }}"
    message += "{% if m.tool_calls %}" + before + calls + after + "{% endif %}<|im_end|>"
    messages = "{% for m in messages %}" + check + message + "{% endfor %}"
    return "{% if tools %}{{ tools | tojson }}{% endif %}" + messages + "<|im_start|>assistant " + prompt


def refuse_if(condition):
    return "{% if " + condition + " %}{{ raise_exception('Not so') }}{% endif %}"


_JSON_CALL = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
_SHORT_IDS = refuse_if("m.role == 'tool' and m.tool_call_id | length != 9")
HERMES_CALL = f"<tool_call>\n{_JSON_CALL}\n</tool_call>"
TEMPLATES = {
    "plain": tiny.CHATML,
    "hermes": template(HERMES_CALL),
    "llama3": template(
        _JSON_CALL.replace('"arguments"', '"parameters"'), check=refuse_if("m.tool_calls | length > 1")
    ),
    "mistral": template(_JSON_CALL, "[TOOL_CALLS][", ", ", "]", _SHORT_IDS),
    "mistral-args": template("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}", check=_SHORT_IDS),
    "thinks": template(HERMES_CALL, prompt="{% if enable_thinking is false %}<think></think>{% endif %}"),
    "opens-the-tag": template(HERMES_CALL, prompt="<think>\n"),
}


class ScriptedBackend:
    """Favours the longest token that goes on with the script.

    Like a real model's, its logits follow from a sequence's tokens alone. The engine may compute a sequence
    again from its start at any step, as it does when a reader has fallen behind.
    """

    description = "scripted"
    softmax = Softmax()

    def __init__(self, runtime):
        self.capacity = runtime.engine.backend.capacity
        self._scheduler = runtime.engine.scheduler
        self._pieces = runtime.model.tokenizer.token_bytes
        self.say("")

    def say(self, script):
        self._script = script.encode()

    def forward(self, chunks):
        return np.concatenate([np.tile(self._logits(chunk), (chunk.outputs, 1)) for chunk in chunks])

    def _logits(self, chunk):
        (sequence,) = (each for each in self._scheduler.running if each.pages is chunk.pages)
        (prompt,) = sequence.group.prompts
        self.prompt = self._to_bytes(prompt).decode(errors="replace")
        reply = self._to_bytes(sequence.tokens[len(prompt) :])
        rest = self._script[len(reply) :] if self._script.startswith(reply) else b""
        logits = np.array(
            [10.0 + len(piece) if piece and rest.startswith(piece) else 0.0 for piece in self._pieces]
        )
        # Off the script, it ends as soon as a grammar lets it.
        for rank, piece in enumerate([b"<|im_end|>", b'"', b"}", b"]"]):
            logits[self._pieces.index(piece)] += 0.9 - 0.1 * rank
        return logits.astype(np.float32)

    def _to_bytes(self, tokens):
        return b"".join(self._pieces[token] for token in tokens)

    def close(self):
        pass


@contextmanager
def scripted(folder, name="plain", control_markers=True, reply_format="auto", **settings):
    tiny.edit_json(tiny.write_model(folder) / "config.json", max_position_embeddings=4096)
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(STRADDLERS)
    tokenizer.add_special_tokens(MARKERS if control_markers else [])
    tokenizer.save(str(folder / "tokenizer.json"))
    with running(
        folder,
        backend="numpy",
        chat_template=TEMPLATES.get(name, name),
        reply_format=reply_format,
        no_prefix_cache=True,
        no_speculation=True,
    ) as runtime:
        runtime.engine.backend = ScriptedBackend(runtime)
        with hosting(runtime, **settings) as server:
            server.backend = runtime.engine.backend
            yield server


def said(server, script, messages="Hello", **fields):
    """Has the model say a script, and returns the reply's reasoning, content, calls and finish reason.

    It also checks that the streamed reply agrees with the plain one.
    """
    server.backend.say(script)
    fields = {"max_tokens": 300, "logprobs": True, **fields}
    (choice,) = server.chat(messages, **fields).choices
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    reasoning = getattr(message, "reasoning_content", "")
    content = message.content or ""
    assert b"".join(bytes(each.bytes) for each in choice.logprobs.content).decode(errors="replace") == content

    chunks = [chunk.choices[0] for chunk in server.chat(messages, stream=True, **fields)]
    assert "".join(getattr(chunk.delta, "reasoning_content", "") for chunk in chunks) == reasoning
    assert "".join(chunk.delta.content or "" for chunk in chunks) == content
    assert [
        each for chunk in chunks if chunk.logprobs for each in chunk.logprobs.content
    ] == choice.logprobs.content
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [choice.finish_reason]
    streamed = []
    ids = set()
    for call in (call for chunk in chunks for call in chunk.delta.tool_calls or ()):
        is_first = call.index == len(streamed)
        assert (bool(call.id), call.type == "function", bool(call.function.name)) == (is_first,) * 3
        if is_first:
            streamed.append((call.function.name, ""))
            ids.add(call.id)
        streamed[call.index] = (streamed[call.index][0], streamed[call.index][1] + call.function.arguments)
    assert (streamed, len(ids)) == (calls, len(calls))
    return reasoning, content, calls, choice.finish_reason
