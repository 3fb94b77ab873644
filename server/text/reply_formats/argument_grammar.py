"""Writes the grammar of one tool's arguments in Lark, in the model's own way of writing them."""

from collections.abc import Callable, Iterator
from copy import copy
from typing import NamedTuple

from octavo.server.json_schema.regexes import tree
from octavo.server.json_schema.regexes.automaton import has_match
from octavo.server.json_schema.regexes.parser import parse_pattern
from octavo.server.json_schema.shapes import (
    Array,
    Budget,
    Literals,
    Number,
    Object,
    OverBudget,
    Scalar,
    Shape,
    Text,
    Value,
    type_of,
)
from octavo.server.json_schema.string_grammar import NO_QUOTES, Quoting, StringWriter, quoted
from octavo.server.json_schema.value_grammar import Members, ValueWriter, json_grammar
from octavo.server.text.reply_formats.patterns import FREE_KEY, fill, to_lark
from octavo.server.text.reply_formats.reply_format import Member, MemberSyntax

_SEARCH_STEPS = 5000
_ANY = "/(?s:.*)/"
# A key that has no quotes, within an argument. It ends at the colon, and whitespace around it is dropped.
_BARE_KEY = r"[^\s\x1c-\x1f:,{}<\x22]([^\n:,{}<\x22]*[^\s\x1c-\x1f:,{}<\x22])?"
_LOOKALIKES = {
    "integer": "-?(0|[1-9][0-9]*)",
    "number": r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?",
    "boolean": "[Tt]rue|[Ff]alse",
    "null": "null|None",
}


class ArgumentGrammar(NamedTuple):
    lark: str
    unenforced: list[str]  # what the schema has that this syntax cannot hold a call to


def argument_grammar(
    arguments: Value, syntax: MemberSyntax | None, namespace: str, *, any_order: bool, outline: bool = False
) -> ArgumentGrammar:
    """`syntax` is None for JSON. An outline has no constraints on strings and numbers."""
    if syntax is None:
        return ArgumentGrammar(json_grammar(arguments, namespace, any_order=any_order, outline=outline), [])
    writer = _MemberWriter(syntax, namespace, any_order=any_order, outline=outline)
    objects = [shape for shape in arguments.shapes if isinstance(shape, Object)]
    if len(objects) > 1 and syntax.bare_string == syntax.member:
        objects = writer.with_strings_shared(objects)
    options = list(map(writer.arguments, objects))
    return ArgumentGrammar(writer.grammar(" | ".join(options)), writer.unenforced)


class _MemberWriter(ValueWriter):
    """Writes arguments that come one by one, and whose values are in Python's notation or are delimited."""

    def __init__(self, syntax: MemberSyntax, namespace: str, *, any_order: bool, outline: bool) -> None:
        super().__init__(namespace, any_order=any_order, outline=outline)
        self.unenforced: list[str] = []
        self.strings = [StringWriter(Quoting(quote, is_python=True), self.terminal) for quote in "\"'"]
        self._bare = StringWriter(NO_QUOTES, self.terminal)
        self._budget = Budget(_SEARCH_STEPS)
        self._syntax = syntax
        self._delimiters = syntax.notation.delimiters

    def arguments(self, shape: Object) -> str:
        syntax = self._syntax
        listed = [
            (self._argument(quoted(key), value), key in shape.required)
            for key, value in shape.members.items()
        ]
        others = [
            self._argument(f"({self.other_key(self._bare, key, shape)} & /{FREE_KEY}/)", value)
            for key, value in shape.others
            if self._can_spell(key, FREE_KEY)
        ]
        separator = quoted(syntax.separator) if syntax.separator else ""
        members = self.one_or_more(
            shape, Members(listed, self.rule(" | ".join(others)) if others else "", separator)
        )
        if members and not shape.required and not shape.least:
            members = f"({members})?"
        return f"{members} {quoted(syntax.closing)}"

    def with_strings_shared(self, objects: list[Object]) -> list[Object]:
        """Lets an argument be a string in all of a union's objects if it may be one in any of them.

        The lexer cannot back up, so it would follow the string and lose the objects that have another type.
        """

        def has_text(value: Value) -> bool:
            return any(isinstance(shape, Text) for shape in value.shapes)

        texts = {key for each in objects for key, value in each.members.items() if has_text(value)}
        open_objects = [each for each in objects if any(has_text(others.value) for others in each.others)]
        shared = []
        for shape in objects:
            members = dict(shape.members)
            for key, value in shape.members.items():
                is_rivalled = key in texts or any(key not in each.members for each in open_objects)
                if is_rivalled and not has_text(value) and _strings_apart(value.shapes)[1]:
                    members[key] = Value([Text(), *value.shapes])
                    self.unenforced.append(f"a union in which {key!r:.100} may be a string or another type")
            shared.append(copy(shape))
            shared[-1].members = members
        return shared

    def string(self, write: Callable[[StringWriter], str]) -> str:
        if not self._delimiters:
            return super().string(write)
        opening, closing = map(quoted, self._delimiters)
        return f"{opening} (({write(self._bare)}) & {self.terminal(_without(self._delimiters[1]))}) {closing}"

    def spellings(self, scalar: Scalar) -> list[str]:
        return list(dict.fromkeys([*super().spellings(scalar), repr(scalar)]))

    def object_members(self, shape: Object) -> Members:
        if not self._delimiters:
            return super().object_members(shape)
        listed = []
        for key, value in shape.members.items():
            if key and key == key.strip() and ":" not in key and not key.startswith("}"):
                listed.append((f"{quoted(key)} COLON {self.value(value)}", key in shape.required))
            else:
                self.unenforced.append(f"the key {key!r:.100}, which needs quotes")
        others = []
        for text, value in shape.others:
            if self._can_spell(text, _BARE_KEY):
                key = self.terminal(f"{self.other_key(self._bare, text, shape)} & /{_BARE_KEY}/")
                others.append(f"{key} COLON {self.value(value)}")
        return Members(listed, self.rule(" | ".join(others)) if others else "", "COMMA")

    def one_or_more(self, shape: Object, members: Members) -> str:
        if not members.other and shape.least > len(members.listed):
            self.unenforced.append("a minProperties that only keys in quotes could reach")
        return super().one_or_more(shape, members)

    def _can_spell(self, key: Text, spellable: str) -> bool:
        """Says whether any key of a kind matches the regex for the keys that this syntax can write."""
        if key.is_free:
            return True
        size = tree.repeat(tree.ANY_CHARACTER, key.least, None)
        try:
            wanted = [*key.wanted, size, parse_pattern(f"^{spellable}$").regex]
            return has_match(wanted, key.unwanted, self._budget.spend)
        except OverBudget:
            return True

    def _argument(self, key: str, value: Value) -> str:
        syntax = self._syntax
        shapes = [self.simplified(shape) for shape in value.shapes]
        options = []
        if bare := syntax.bare_string:
            texts, shapes = _strings_apart(shapes)
            if texts:
                rivals = shapes if bare == syntax.member else []
                options.append(self._bare_argument(key, bare, texts, rivals))
                shapes = [] if rivals else shapes
        before, after = (self.terminal(to_lark([pattern], key)) for pattern in syntax.member)
        options += [
            f"{before} {self.shape(shape)} {after if syntax.member.after else ''}" for shape in shapes
        ]
        return self.rule(" | ".join(options))

    def _bare_argument(self, key: str, member: Member, texts: list[Shape], rivals: list[Shape]) -> str:
        """Writes an argument that is a string with no quotes, or else has one of the rival shapes."""
        before, after = (self.terminal(to_lark([pattern], key)) for pattern in member)
        marker = to_lark([member.after.strip()], key)
        if any(isinstance(each, Text) and each.is_free for each in texts):
            # It ends at the marker, even if the model leaves out the line break before that. The parser
            # tells the rivals from strings.
            text = self.terminal(
                f"({_ANY} & ~({_ANY} {marker} {_ANY})) {to_lark([member.after.lstrip()], key)}"
            )
            return f"{before} {text}"
        # The lexer cannot back up, so a string must not outlast a rival that begins as it does. A scalar
        # therefore shares the string's terminal, and the string may not begin as a container would.
        containers = [shape for shape in rivals if isinstance(shape, Array | Object)]
        text = f"({' | '.join(self._bare_strings(texts))})"
        if fill(member.after, "") == member.after:
            text = f"({text} & {self.terminal(_without(member.after.strip()))})"
        else:  # the marker has the key in it
            text = f"({text} & ~({_ANY} {marker} {_ANY}))"
        if brackets := "".join(sorted({r"\[" if isinstance(each, Array) else "{" for each in containers})):
            text = f"({text} & /([^{brackets}](?s:.*))?/)"
        listed = {type_of(each) for shape in rivals if isinstance(shape, Literals) for each in shape.values}
        for kind in sorted(listed):  # the parser would take such a string for a value that is not listed
            text = rf"({text} & ~/\s*({_LOOKALIKES[kind]})\s*/)"
        scalars = [text]
        for shape in rivals:
            if isinstance(shape, Literals):
                scalars.append(self.literals(shape.values))
            elif isinstance(shape, Number):
                scalars.append(self.shape(Number(shape.is_integer)))
                if not shape.is_free:
                    self.unenforced.append("an argument that may be a string or a bounded number")
        options = [self.terminal(f"({' | '.join(scalars)}) {after}")]
        options += [f"{self.shape(shape)} {after}" for shape in containers]
        return f"{before} ({' | '.join(options)})"

    def _bare_strings(self, shapes: list[Shape]) -> Iterator[str]:
        for shape in shapes:
            if isinstance(shape, Text):
                yield self._bare.text(shape)
            elif isinstance(shape, Literals):
                yield from (quoted(str(text)) for text in shape.values)


def _strings_apart(shapes: list[Shape]) -> tuple[list[Shape], list[Shape]]:
    """Splits shapes into those of strings and the others."""
    texts: list[Shape] = []
    others: list[Shape] = []
    for shape in shapes:
        if isinstance(shape, Literals):
            if values := [value for value in shape.values if isinstance(value, str)]:
                texts.append(Literals(list(values)))
            if len(values) < len(shape.values):
                others.append(Literals([value for value in shape.values if not isinstance(value, str)]))
        else:
            (texts if isinstance(shape, Text) else others).append(shape)
    return texts, others


def _without(marker: str) -> str:
    """Writes a terminal for any text that does not contain a marker.

    Negation is the plain way, but llguidance then takes a step for each character that a `maxLength` still
    allows to see that a text with the marker is lost, and runs out of fuel.
    """
    if marker[0] in marker[1:]:
        return f"({_ANY} & ~({_ANY} {quoted(marker)} {_ANY}))"
    first, *rest = (rf"\x{{{ord(each):x}}}" for each in marker)
    begun = broken_off = ""
    for at in reversed(range(len(rest))):
        is_last = at == len(rest) - 1
        begun = "" if is_last else f"({rest[at]}{begun})?"
        broken_off = f"[^{first}{rest[at]}]" + ("" if is_last else f"|{rest[at]}({broken_off})")
    if not rest:
        return f"/[^{first}]*/"
    return f"/([^{first}]|({first}{begun})*{first}({broken_off}))*({first}{begun})*/"
