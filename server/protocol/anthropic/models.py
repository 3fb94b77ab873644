"""What Anthropic's clients expect of /v1/models, beyond OpenAI's fields."""

from datetime import UTC, datetime

from octavo.server.protocol.replies import Json


def model_fields(name: str, created: int, context: int | None) -> Json:
    return {
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(created, UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "lifecycle": "active",
        "max_input_tokens": context,
        "max_tokens": context,
    }


def page_fields(names: list[str]) -> Json:
    """The one page has all the names."""
    return {"has_more": False, "first_id": next(iter(names), None), "last_id": next(reversed(names), None)}
