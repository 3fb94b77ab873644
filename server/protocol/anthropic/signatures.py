"""The signatures of thinking blocks.

Anthropic's hold the encrypted reasoning, so that a client that asked not to see it can still send it back.
Octavo's hold it for the same purpose, but prove nothing and are never checked.
"""

import base64

_PREFIX = b"octavo:"


def signature_for(omitted_reasoning: str = "") -> str:
    """Makes a signature. It is never empty, since some clients drop a block that has none."""
    return base64.b64encode(_PREFIX + omitted_reasoning.encode()).decode()


def reasoning_in(signature: str) -> str:
    """Returns the reasoning that a signature holds. That of another server holds none."""
    try:
        payload = base64.b64decode(signature)
    except ValueError:
        return ""
    return payload.removeprefix(_PREFIX).decode(errors="replace") if payload.startswith(_PREFIX) else ""
