"""A chat template's prompts, grammars and parser, with no model and no server."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

from octavo.model.tokenizer import Tokenizer
from octavo.model.tokenizer.vocabulary import Vocabulary
from octavo.server.decoding.grammar.parser import compile_grammar
from octavo.server.decoding.grammar.vocabulary import Vocabulary as GrammarVocabulary
from octavo.server.decoding.sampling.params import SamplingParams
from octavo.server.engine.request import Request, merge_calls
from octavo.server.runtime.constraints import GrammarBuilder, reply_form
from octavo.server.settings import EngineSettings
from octavo.server.text.reply_formats.parser import ReplyParser
from octavo.server.text.reply_formats.patterns import fill
from octavo.server.text.templating.chat_format import ChatFormat
from octavo.server.text.templating.template import ChatTemplate
from tests.support import tiny

ROLES = {"bos_token": "<s>", "eos_token": "</s>"}
# What real models' files list as end tokens, beyond those that Octavo knows by their spelling.
END_TOKENS = (
    *("<seed:eos>", "<|END_OF_TURN_TOKEN|>", "<|ifm|im_end|>", "<|end_of_msg|>", "<|eot|>", "<|calls|>"),
    *("<|content_model_end_sampling|>", "<SPECIAL_12>", "<｜hy_eos:opensource｜>", "<|role_end|>"),
    *("<|observation|>", "[e~[", "<end_of_sentence>", "</assistant>", "<|assistant_end|>", "<sep>"),
    "<end_of_turn>",
)
_CONTROL_TOKEN = re.compile(r"<[|｜][^<>{}\s]+>|<[^<>{}\s]+[|｜]>|\[/?[A-Z_]{3,}\]|</?(?:tool_call|think)>")


class Replies:
    """Whatever looks like a control token in the template is one."""

    def __init__(self, source, reply_format="auto"):
        made = tiny.tokenizer()
        listed_ends = [end for end in END_TOKENS if end in source]
        made.add_special_tokens(sorted({*ROLES.values(), *listed_ends, *_CONTROL_TOKEN.findall(source)}))
        ends = {made.token_to_id(end) for end in listed_ends}
        vocabulary = Vocabulary(
            Path("tokenizer.json"), json.loads(made.to_str()), ROLES, end_tokens=frozenset(ends)
        )
        self.tokenizer = Tokenizer(vocabulary, made.get_vocab_size())
        if "<|begin|>" in source:  # Solar's messages end as Harmony's do
            self.tokenizer.end_tokens -= {made.token_to_id("<|end|>")}
        self.template = ChatTemplate(source, ROLES)
        self.chat_format = ChatFormat({"default": self.template}, self.tokenizer, reply_format)
        self._vocabulary = GrammarVocabulary(self.tokenizer, self.chat_format.markers)

    def prompt(self, chat):
        return self.tokenizer.decode(self.tokenizer.encode_escaped(self.chat_format.render(chat)))

    def form(self, chat):
        chat_format = self.chat_format
        start = chat_format.start_of_reply(
            chat, chat_format.render(chat), forced=chat.tool_choice == "required"
        )
        return reply_form(chat, chat.tools, chat_format.reply_format, start, structured=False)

    def grammar(self, chat):
        model = SimpleNamespace(tokenizer=self.tokenizer)
        builder = GrammarBuilder(model, self.chat_format.markers, EngineSettings())
        request = builder.constrain(Request([[0]], SamplingParams(), form=self.form(chat)), None, chat.tools)
        return compile_grammar(request.grammar.definition, self._vocabulary)

    def until_end(self, text):
        """Cuts a rendered turn at its first end token."""
        tokens = self.tokenizer.encode(text, bos=False)
        ends = [at for at, token in enumerate(tokens) if token in self.tokenizer.end_tokens]
        return self.tokenizer.decode(tokens[: min(ends, default=None)]).removesuffix("<|message_sep|>\n\n")

    def refused_part(self, chat, reply):
        """Returns the reply from where the grammar rules it out, "<end>" if it cannot end there, or None."""
        grammar = self.grammar(chat)
        tokens = self.tokenizer.encode_marked(reply, self.chat_format.markers)
        for at, token in enumerate(tokens):
            grammar.allowed()
            if not any(each.validate_tokens([token]) for each in grammar._alive.values()):
                return self.tokenizer.decode(tokens[at:])
            grammar.take(token)
        return None if self.tokenizer.end_tokens & set(allowed_tokens(grammar)) else "<end>"

    def random_reply(self, chat, rng):
        """Writes whatever the grammar allows, with a liking for what ends a part."""
        grammar = self.grammar(chat)
        form = self.form(chat)
        syntax = form.format.tools
        enders = [
            form.format.reasoning.end,
            '"',
            "}",
            "]",
            "'",
            *(fill(each, "") for each in syntax.closings),
        ]
        if members := syntax.members:
            enders += [members.member.after, members.closing, *(members.notation.delimiters or ())]
        plans = [self.tokenizer.encode_marked(each, self.chat_format.markers) for each in enders if each]
        pieces = self.tokenizer.token_bytes
        reply = b""
        planned = []
        for _ in range(5000):
            allowed = [token for token in allowed_tokens(grammar) if token < len(pieces)]
            if ends := self.tokenizer.end_tokens & set(allowed):
                if len(ends) == len(allowed) or rng.random() < 0.5:
                    return reply
                allowed = [token for token in allowed if token not in ends]
            if not planned and rng.random() < 0.5:
                planned = list(rng.choice([plan for plan in plans if plan[0] in allowed] or [[]]))
            token = planned.pop(0) if planned else None
            if token not in allowed:
                planned = []
                token = rng.choice(allowed)
            grammar.take(token)
            reply += pieces[token]
        raise AssertionError(f"the reply does not end: {reply[-200:]}")

    def parse(self, chat, pieces):
        """Returns the reasoning, the content, and each call's name and arguments."""
        parser = ReplyParser(self.form(chat))
        deltas = [*map(parser.push, pieces), parser.push(b"", final=True)]
        calls = merge_calls([call for delta in deltas for call in delta.calls])
        return (
            "".join(delta.reasoning for delta in deltas),
            b"".join(delta.content for delta in deltas).decode(),
            [(call.name, json.loads(call.arguments)) for call in calls],
        )

    def parse_in_any_split(self, chat, reply, rng):
        """Parses a reply whole, and checks that byte by byte and in random pieces it parses alike."""
        whole = self.parse(chat, [reply])
        assert self.parse(chat, [bytes([byte]) for byte in reply]) == whole
        for _ in range(3):
            cuts = sorted(rng.choices(range(len(reply) + 1), k=len(reply) // 6))
            assert (
                self.parse(chat, [reply[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)])
                == whole
            )
        return whole


def allowed_tokens(grammar):
    _, mask, _ = grammar.allowed()
    bits = int.from_bytes(mask, "little")
    return [token for token in range(bits.bit_length()) if bits >> token & 1]
