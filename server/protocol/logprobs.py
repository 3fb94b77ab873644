"""Log-probabilities in OpenAI's two shapes."""

from octavo.model.tokenizer import Tokenizer
from octavo.server.api.replies import Json
from octavo.server.engine.request import TokenLogprob

MOST_ALTERNATIVES = 20


def spelling(piece: bytes) -> str:
    """As OpenAI writes a token that holds part of a character."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def chat_logprobs(entries: list[TokenLogprob], tokenizer: Tokenizer) -> list[Json]:
    def worded(piece: bytes, logprob: float) -> Json:
        return {"token": spelling(piece), "logprob": logprob, "bytes": list(piece)}

    return [
        worded(piece, score.logprob)
        | {
            "top_logprobs": [
                worded(piece if t == token else tokenizer.token_bytes[t], p) for t, p in score.top
            ]
        }
        for token, piece, _, score in entries
        if score
    ]


def legacy_logprobs(entries: list[TokenLogprob], tokenizer: Tokenizer) -> Json:
    """A token that adds no text, such as the end token, is listed under its own spelling."""
    names = [spelling(entry.piece or tokenizer.token_bytes[entry.token]) for entry in entries]

    def alternatives(entry: TokenLogprob, name: str) -> dict[str, float] | None:
        if entry.score is None:
            return None
        listed: dict[str, float] = {}  # two tokens can be spelt alike, and then the likelier counts
        for token, logprob in (*entry.score.top, (entry.token, entry.score.logprob)):
            listed.setdefault(
                name if token == entry.token else spelling(tokenizer.token_bytes[token]), logprob
            )
        return listed

    return {
        "tokens": names,
        "token_logprobs": [entry.score.logprob if entry.score else None for entry in entries],
        "top_logprobs": list(map(alternatives, entries, names)),
        "text_offset": [entry.offset for entry in entries],
    }
