"""Log-probabilities in OpenAI's two formats, and the limits on how many a reply may have."""

from octavo.model.tokenizer import Tokenizer
from octavo.server.engine.request import TokenLogprob
from octavo.server.errors import RequestError
from octavo.server.protocol.replies import Json
from octavo.server.settings import AppSettings

MAX_TOP_LOGPROBS = 20


def check_logprob_count(count: int, limits: AppSettings) -> None:
    """Refuses a reply with too many log-probabilities to hold in memory. A stream has no such limit."""
    if count > limits.max_reply_logprobs:
        message = f"The reply has over {limits.max_reply_logprobs:,} log-probabilities."
        hint = "Stream it, ask for fewer, or raise --max-reply-logprobs."
        raise RequestError(message, "logprobs", hint=hint)


def token_text(piece: bytes) -> str:
    """Decodes a token's bytes. Part of a character is written as `bytes:` and escapes, as at OpenAI."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def chat_logprobs(entries: list[TokenLogprob], tokenizer: Tokenizer) -> list[Json]:
    """Builds the format of chat and of /v1/responses, which has an object for each token."""

    def token_object(piece: bytes, logprob: float) -> Json:
        return {"token": token_text(piece), "logprob": logprob, "bytes": list(piece)}

    objects = []
    for token, piece, _, score in entries:
        if score:
            top = [
                token_object(piece if other == token else tokenizer.token_bytes[other], logprob)
                for other, logprob in score.top
            ]
            objects.append(token_object(piece, score.logprob) | {"top_logprobs": top})
    return objects


def completion_logprobs(entries: list[TokenLogprob], tokenizer: Tokenizer) -> Json:
    """Builds the format of /v1/completions, which has parallel lists.

    A token that adds no text, such as the end token, is listed under its spelling in the vocabulary.
    """
    texts = [token_text(entry.piece or tokenizer.token_bytes[entry.token]) for entry in entries]

    def top_logprobs(entry: TokenLogprob, own_text: str) -> dict[str, float] | None:
        if entry.score is None:
            return None
        by_text: dict[str, float] = {}
        for token, logprob in (*entry.score.top, (entry.token, entry.score.logprob)):
            text = own_text if token == entry.token else token_text(tokenizer.token_bytes[token])
            by_text.setdefault(text, logprob)  # two tokens can be spelt alike, and then the likelier counts
        return by_text

    return {
        "tokens": texts,
        "token_logprobs": [entry.score.logprob if entry.score else None for entry in entries],
        "top_logprobs": list(map(top_logprobs, entries, texts)),
        "text_offset": [entry.offset for entry in entries],
    }
