"""What the server and a grammar worker tell each other. Each request has a channel to itself.

The server sends a `Definition`, and the worker answers with the `Allowed` of an empty reply. After that, it
answers each `Advance` and `Validate` with an `Allowed`, in order. A `Started` comes before each answer, and a
`Refusal` is the last message.
"""

from dataclasses import dataclass, replace
from hashlib import sha256
from typing import Any, NamedTuple

START = -1  # stands for a choice in the `Allowed` that all choices start from

# A command to the fork server is one of these two bytes, and an argument of `KEY_BYTES`.
CONNECT = b"c"  # gives the socket that comes with it to the worker that has this key
EXPLAIN = b"e"  # asks for one byte: the signal that ended the worker with this process id, or 0
KEY_BYTES = 32
SHARED_KEY = bytes(KEY_BYTES)  # a private worker's key is the digest of its grammar


@dataclass(frozen=True)
class Rule:
    """A grammar that came from one field of a request."""

    param: str
    lark: str
    characters: int  # of the field as it was sent, without the white space between JSON's tokens
    has_cheap_tokens: bool = False  # and so it may run in the server's process
    # A JSON schema. Until `lark` is written it is the user's, and then it is what replies must still be
    # validated against, if anything.
    schema: dict[str, Any] | None = None
    is_strict: bool = False
    is_linkable: bool = (
        False  # its Lark is as `value_grammar` writes it, and can be joined to other such Lark
    )
    fallback: str = ""  # Lark that allows all that `lark` does, to use if llguidance finds that too costly


class Definition(NamedTuple):
    """A reply must match one of the alternatives: Lark grammars, in which `@name` stands for a rule.

    They are separate because llguidance's lexer never backs up, so in one grammar a JSON answer and a tool
    call that begin alike would shut each other out.
    """

    alternatives: dict[str, str]
    rules: dict[str, Rule]

    @property
    def characters(self) -> int:
        return sum(rule.characters for rule in self.rules.values())

    def digest(self) -> bytes:
        return sha256(repr(self).encode()).digest()

    def loosened(self, param: str | None) -> "Definition | None":
        """Gives that field's rule its fallback, or with None every rule. Returns None if none has one."""
        looser = {
            name: replace(rule, lark=rule.fallback, fallback="")
            for name, rule in self.rules.items()
            if rule.fallback and param in (None, rule.param)
        }
        return self._replace(rules=self.rules | looser) if looser else None


class Advance(NamedTuple):
    choice: int
    events: list[int | str]  # a token that was emitted, or the name of an alternative that is ruled out


class Validate(NamedTuple):
    """Asks for a `Refusal` unless a finished reply matches the schema of the rule named "content"."""

    choice: int
    content: str


class Forget(NamedTuple):
    choice: int


class Started(NamedTuple):
    """If the worker dies before its next message, this request's grammar was the cause."""

    process: int


class Allowed(NamedTuple):
    """What may come next in one choice."""

    choice: int
    complete: bool  # nothing but an end token
    mask: bytes  # a bit for each token, lowest first
    forced: list[int]  # the next tokens, as far as the grammar leaves no choice about them
    seconds: float  # of CPU time that this took, or for `START` that compiling took


class Refusal(NamedTuple):
    fault: str
    param: str | None = None
    code: str | None = None
    hint: str = ""
