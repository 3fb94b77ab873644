"""The bodies and the replies of /tokenize and /detokenize, in vLLM's formats."""

from pydantic import Field

from octavo.server.decoding.sampling.params import Integer
from octavo.server.errors import RequestError
from octavo.server.protocol.fields import ModelBody
from octavo.server.protocol.logprobs import token_text
from octavo.server.protocol.messages import ChatMessage, template_messages
from octavo.server.protocol.refusals import REFUSED_IN_TOKENIZE, refuse_extras
from octavo.server.protocol.replies import Json
from octavo.server.protocol.tools import ChatFields, ReasoningEffort
from octavo.server.runtime.startup import Runtime


class TokenizeBody(ModelBody, ChatFields):
    prompt: str | None = None
    add_special_tokens: bool = Field(True, description="Whether a prompt gets the BOS that its model wants.")
    messages: list[ChatMessage] | None = Field(None, min_length=1)
    reasoning_effort: ReasoningEffort | None = None
    return_token_strs: bool = False

    @property
    def has_images(self) -> bool:
        return any(message.has_images for message in self.messages or ())

    def reply(self, runtime: Runtime) -> Json:
        refuse_extras(self, REFUSED_IN_TOKENIZE)
        tokens = self._token_ids(runtime)
        token_strs = None
        if self.return_token_strs:
            token_strs = [token_text(runtime.model.tokenizer.to_bytes([token])) for token in tokens]
        return {
            "count": len(tokens),
            "max_model_len": runtime.request_builder.context,
            "tokens": tokens,
            "token_strs": token_strs,
        }

    def _token_ids(self, runtime: Runtime) -> list[int]:
        runtime.request_builder.prompts.reject_if_uncountable(self.prompt or "", "prompt")
        if self.prompt is not None and self.messages is None:
            tokenizer = runtime.model.tokenizer
            if self.add_special_tokens and not runtime.model.plan.causal:
                return tokenizer.encode_for_pooling(self.prompt).ids  # with an encoder's tokens at both ends
            return tokenizer.encode(self.prompt, bos=self.add_special_tokens)
        if self.messages is not None and self.prompt is None:
            chat = self.build_chat(template_messages(self.messages), self.reasoning_effort)
            return runtime.request_builder.chat_tokens(chat)
        raise RequestError("Give either prompt or messages.", "prompt")


class DetokenizeBody(ModelBody):
    tokens: list[Integer]

    def reply(self, runtime: Runtime) -> Json:
        runtime.request_builder.prompts.check_ids(self.tokens, "tokens")
        runtime.request_builder.prompts.check_countable(len(self.tokens), "tokens")
        return {"prompt": runtime.model.tokenizer.decode(self.tokens)}
