"""The replies of the /render routes, in vLLM's format: the tokens of a generating request's prompt."""

from octavo.server.decoding.sampling.params import SamplingParams
from octavo.server.protocol.anthropic.body import CountTokensBody
from octavo.server.protocol.openai.chat import ChatBody
from octavo.server.protocol.openai.completions import CompletionBody
from octavo.server.protocol.openai.responses import ResponsesBody
from octavo.server.protocol.replies import Json
from octavo.server.runtime.request_builder import RequestBuilder


def render_prompts(body: CompletionBody, request_builder: RequestBuilder) -> list[Json]:
    request = request_builder.completion(body.prompt, SamplingParams(max_tokens=0), suffix=body.suffix)
    return [{"token_ids": prompt} for prompt in request.prompts]


def render_chat(body: ChatBody | ResponsesBody | CountTokensBody, request_builder: RequestBuilder) -> Json:
    return {"token_ids": request_builder.chat_tokens(body.to_chat())}
