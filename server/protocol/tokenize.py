"""POST /tokenize and /detokenize, as vLLM shapes them."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import Field

from octavo.server.api.service import Served
from octavo.server.decoding.sampling.params import Integer
from octavo.server.errors import RequestError
from octavo.server.protocol.logprobs import spelling
from octavo.server.protocol.messages import ChatMessage, for_template
from octavo.server.protocol.refusals import REFUSED_IN_TOKENIZE, ModelBody, refuse_extras
from octavo.server.protocol.tools import ChatFields, Effort
from octavo.server.protocol.validation import documented, read_body
from octavo.server.runtime.startup import Runtime

router = APIRouter()


class TokenizeBody(ModelBody, ChatFields):
    prompt: str | None = None
    add_special_tokens: bool = Field(True, description="Whether a prompt gets the BOS that its model wants.")
    messages: list[ChatMessage] | None = Field(None, min_length=1)
    add_generation_prompt: bool = True
    reasoning_effort: Effort | None = None
    return_token_strs: bool = False


class DetokenizeBody(ModelBody):
    tokens: list[Integer]


@router.post("/tokenize", openapi_extra=documented(TokenizeBody))
async def tokenize(http: Request, service: Served) -> Response:
    """The tokens that the generating routes make of a prompt or of messages."""
    body = await read_body(http, TokenizeBody)
    service.accept(body)
    return await service.workers.run(http, _tokenize, body, service.runtime)


@router.post("/detokenize", openapi_extra=documented(DetokenizeBody))
async def detokenize(http: Request, service: Served) -> Response:
    """The text of some tokens, with control tokens spelt out."""
    body = await read_body(http, DetokenizeBody)
    service.accept(body)
    return await service.workers.run(http, _detokenize, body.tokens, service.runtime)


def _detokenize(tokens: list[int], runtime: Runtime) -> Response:
    runtime.request_builder.prompts.check_ids(tokens, "tokens")
    runtime.request_builder.prompts.check_countable(len(tokens), "tokens")
    return JSONResponse({"prompt": runtime.model.tokenizer.decode(tokens)})


def _tokenize(body: TokenizeBody, runtime: Runtime) -> Response:
    refuse_extras(body, REFUSED_IN_TOKENIZE)
    tokenizer = runtime.model.tokenizer
    runtime.request_builder.prompts.reject_if_uncountable(body.prompt or "", "prompt")
    if (
        body.prompt is not None
        and body.messages is None
        and body.add_special_tokens
        and not runtime.model.plan.causal
    ):
        tokens, _ = tokenizer.encode_whole(body.prompt)
    elif body.prompt is not None and body.messages is None:
        tokens = tokenizer.encode(body.prompt, bos=body.add_special_tokens)
    elif body.messages is not None and body.prompt is None:
        messages = for_template(body.messages)
        chat = body.chat(messages, body.reasoning_effort, add_generation_prompt=body.add_generation_prompt)
        tokens = runtime.request_builder.chat_tokens(chat)
    else:
        raise RequestError("Give either prompt or messages.", "prompt")
    spellings = [spelling(tokenizer.spell([token])) for token in tokens] if body.return_token_strs else None
    return JSONResponse(
        {
            "count": len(tokens),
            "max_model_len": runtime.request_builder.context,
            "tokens": tokens,
            "token_strs": spellings,
        }
    )
