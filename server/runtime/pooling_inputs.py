"""Tokenizes the inputs of embeddings, reranking and classification, and cuts or refuses long ones."""

from functools import cached_property

from octavo.model.loader import Model
from octavo.model.tokenizer import FramedText
from octavo.server.errors import RequestError
from octavo.server.runtime.prompts import PromptEncoder
from octavo.server.runtime.rerank_prompt import ending, fill, template_of
from octavo.server.runtime.truncation import Truncation, cut, longest_first

_ASK_FOR_A_CUT = "Ask for a cut with truncate or truncate_prompt_tokens, or start with --truncate-inputs."
_SEND_TEXT = "Send text. LangChain's OpenAIEmbeddings does that with check_embedding_ctx_length=False."


class PoolingEncoder:
    """Frames one request's inputs as the model expects. `name` is an input's path, such as `input[3]`."""

    def __init__(self, model: Model, prompts: PromptEncoder, truncation: Truncation) -> None:
        self._model = model
        self._tokenizer = model.tokenizer
        self._prompts = prompts
        self._truncation = truncation
        self._limit = prompts.context  # tokens in an input
        if truncation.max_tokens is not None:
            self._limit = min(self._limit, truncation.max_tokens)
        elif truncation.enabled and truncation.max_document_tokens is None:
            self._limit = min(self._limit, model.checkpoint.readout.max_seq_length or self._limit)

    def single(self, item: str | list[int], name: str, *, is_document: bool = False) -> FramedText:
        if isinstance(item, list):
            framed = self._framed_ids(item, name)
        else:
            framed = self._tokenizer.encode_for_pooling(self._bounded(item, name))
        return self._fitted(framed, [len(framed.spans[0])], name, ends_with_document=is_document)

    def pair(self, query: str, document: str, instruction: str | None, name: str) -> FramedText:
        """Frames what a cross-encoder scores. `instruction` is for a model that has a prompt for pairs."""
        query_part = self._bounded(query, "query")
        document_part = self._bounded(document, name)
        scales = [len(document) / len(document_part) if document else 1]
        if template := template_of(self._model):
            self._prompts.reject_if_too_long(instruction or "", "instruction")
            framed = self._rerank_prompt(template, query_part, document_part, instruction)
        else:
            framed = self._tokenizer.encode_for_pooling(query_part, document_part)
            scales.insert(0, len(query) / len(query_part) if query else 1)
        # Which text is longer decides which gets an odd token, so one that was read in part is estimated.
        lengths = [round(len(span) * scale) for span, scale in zip(framed.spans, scales, strict=True)]
        return self._fitted(framed, lengths, name, ends_with_document=True)

    def _bounded(self, text: str, name: str) -> str:
        """Cuts or refuses a text that is far too long, without tokenizing all of it."""
        if self._truncation.enabled:
            text = self._tokenizer.enough_for(
                text, self._limit, self._prompts.longest_text, from_end=self._truncation.side == "left"
            )
        elif self._tokenizer.surely_exceeds(text[: self._prompts.longest_text], self._limit):
            raise self._too_long(name, "far more")
        self._prompts.check_size(text, name, "context_length_exceeded")
        return text

    def _rerank_prompt(self, template: str, query: str, document: str, instruction: str | None) -> FramedText:
        """Fills a decoder's prompt. Only the document may be cut, so that the prompt keeps its form."""

        def encode(escaped: str) -> list[int]:
            return self._tokenizer.encode_escaped(escaped, bos=False)

        escape = self._tokenizer.escape
        ids = encode(fill(template, query, document, instruction, escape))
        without_document = encode(fill(template, query, "", instruction, escape))
        stop = len(ids) - len(encode(fill(ending(template), query, "", instruction, escape)))
        start = next((at for at in range(stop) if ids[at : at + 1] != without_document[at : at + 1]), stop)
        return FramedText(ids, [range(start, stop)], None)

    def _framed_ids(self, ids: list[int], name: str) -> FramedText:
        """Finds the text within token ids, and refuses ids that must be another tokenizer's."""
        self._prompts.check_ids(ids, name, hint=f"They may be another tokenizer's. {_SEND_TEXT}")
        opening, closing = self._frame
        start = len(opening) if ids[: len(opening)] == opening else 0
        if ids and start < len(opening) and not self._model.plan.causal:
            fault = f"{name} does not start with token {opening[0]}, so its ids are not this model's."
            raise RequestError(fault, name, hint=_SEND_TEXT)
        stop = len(ids) - len(closing)
        has_closing = stop >= start and ids[stop:] == closing
        return FramedText(ids, [range(start, stop if has_closing else len(ids))], None)

    @cached_property
    def _frame(self) -> tuple[list[int], list[int]]:
        """The tokens before a text and after it, such as [CLS] and [SEP]."""
        ids, (span,), _ = self._tokenizer.encode_for_pooling("a")
        return ids[: span.start], ids[span.stop :]

    def _fitted(
        self, framed: FramedText, lengths: list[int], name: str, *, ends_with_document: bool
    ) -> FramedText:
        """Cuts or refuses an input that is too long. `lengths` has the tokens in each of its whole texts."""
        if not framed.ids:
            raise RequestError(f"{name} is empty.", name)
        if self._truncation.enabled:
            framed = self._cut(framed, lengths, name, ends_with_document)
        elif len(framed.ids) > self._limit:
            raise self._too_long(name, str(len(framed.ids)))
        self._prompts.check_ids(framed.ids, name)
        return framed

    def _cut(self, framed: FramedText, lengths: list[int], name: str, ends_with_document: bool) -> FramedText:
        fixed = len(framed.ids) - sum(map(len, framed.spans))
        if ends_with_document and self._truncation.max_document_tokens:
            lengths = [*lengths[:-1], min(lengths[-1], self._truncation.max_document_tokens)]
        room = self._limit - fixed
        if room < sum(map(bool, lengths)):  # a score or a vector of no text would mean nothing
            others = "the query and the model's prompt" if template_of(self._model) else "its special tokens"
            fault = f"{name} cannot be cut to {self._limit} tokens, since {others} take {fixed}."
            raise RequestError(fault, name, "context_length_exceeded", hint="Allow more tokens.")
        return cut(framed, longest_first(lengths, room), self._truncation.side)

    def _too_long(self, name: str, count: str) -> RequestError:
        fault = f"This model's maximum context length is {self._limit} tokens, but {name} has {count}."
        return RequestError(fault, name, "context_length_exceeded", hint=_ASK_FOR_A_CUT)
