"""Writes the grammar of a schema's shapes in llguidance's Lark.

llguidance has a compiler of its own for JSON schemas. But it has one notation, keeps keys in the schema's
order, and allows few escapes in a string that has a constraint. So it is left only the bounded numbers.

The grammars of several schemas can be linked into one by joining their lines, and dropping those that repeat.
Each definition is a line, and is named after its body, or else after its schema's namespace.
"""

import json
from collections.abc import Callable, Iterable
from functools import partial
from hashlib import blake2s
from typing import NamedTuple

from octavo.server.json_schema.shapes import Array, Literals, Number, Object, Scalar, Shape, Text, Value
from octavo.server.json_schema.string_grammar import JSON_QUOTES, StringWriter, counts, quoted

_MOST_UNORDERED = 64  # keys, since a rule's parameter has a bit for each
_MOST_COUNTING_OPTIONS = 2000  # in the rules of an object whose keys come in any order

# A weak model that is free to write whitespace may never write anything else.
_BLANK = r"/[ \t\r\n]{0,8}/"
_INTEGER = "-?(0|[1-9][0-9]*)"
_TERMINALS = {
    "BLANK": _BLANK,
    "OPEN_OBJECT": '"{" BLANK',
    "CLOSE_OBJECT": 'BLANK "}"',
    "EMPTY_OBJECT": '"{" BLANK "}"',
    "OPEN_ARRAY": '"[" BLANK',
    "CLOSE_ARRAY": 'BLANK "]"',
    "EMPTY_ARRAY": '"[" BLANK "]"',
    "COMMA": 'BLANK "," BLANK',
    "COLON": 'BLANK ":" BLANK',
    "INTEGER": f"/{_INTEGER}/",
    "NUMBER": rf"/{_INTEGER}(\.[0-9]+)?([eE][+-]?[0-9]+)?/",
}


class Members(NamedTuple):
    """Lark for the members of one object."""

    listed: list[tuple[str, bool]]  # each with whether it is required
    other: str  # for any that is not listed, or empty if there can be none
    separator: str


class ValueWriter:
    """Writes JSON, and a subclass may write another notation.

    Each public method gives a Lark expression, and defines the rules and terminals that it names.
    """

    def __init__(self, namespace: str, *, any_order: bool, outline: bool = False) -> None:
        """An outline has no constraints on strings and numbers, which llguidance may find too costly."""
        self.strings = [StringWriter(JSON_QUOTES, self.terminal)]  # one for each kind of quote
        self._namespace = _digest(namespace)
        self._any_order = any_order
        self._outline = outline
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}  # of the rules and terminals, by kind and body
        self._values: dict[Value, str] = {}
        self._shapes: dict[Shape, str] = {}
        self._pending: list[Value] = []

    def grammar(self, start: str) -> str:
        for value in self._pending:  # which grows meanwhile
            options = dict.fromkeys(map(self.shape, value.shapes))
            self._lines.append(f"{self._values[value]}: {' | '.join(options)}")
        lark = "\n".join([f"start: {start}", *self._lines])
        used = (f"{name}: {body}" for name, body in _TERMINALS.items() if name in lark or name == "BLANK")
        return "\n".join([lark, *used])

    def value(self, value: Value) -> str:
        if len(value.shapes) == 1 and not isinstance(value.shapes[0], Array | Object):
            return self.shape(value.shapes[0])
        if value not in self._values:
            self._values[value] = f"value_{self._namespace}_{len(self._values)}"
            self._pending.append(value)
        return self._values[value]

    def shape(self, shape: Shape) -> str:
        if shape not in self._shapes:
            self._shapes[shape] = self._write(self.simplified(shape))
        return self._shapes[shape]

    def simplified(self, shape: Shape) -> Shape:
        if self._outline and isinstance(shape, Text | Number):
            return Number(shape.is_integer) if isinstance(shape, Number) else Text()
        return shape

    def string(self, write: Callable[[StringWriter], str]) -> str:
        """Puts quotes around what `write` gives."""
        quotes = [quoted(each.quoting.quote) for each in self.strings]
        options = (
            f"{quote} ({write(each)}) {quote}" for quote, each in zip(quotes, self.strings, strict=True)
        )
        return " | ".join(options)

    def spellings(self, scalar: Scalar) -> list[str]:
        """Lists the ways to write a scalar that is not a string."""
        if isinstance(scalar, float) and scalar.is_integer() and abs(scalar) < 2**53:
            return [repr(scalar), str(int(scalar))]
        return [json.dumps(scalar)]

    def literals(self, scalars: Iterable[Scalar]) -> str:
        texts = [each for each in scalars if isinstance(each, str)]
        options = [
            quoted(spelt) for each in scalars if not isinstance(each, str) for spelt in self.spellings(each)
        ]
        if texts:
            options.append(self.string(lambda strings: " | ".join(map(strings.literal, texts))))
        return " | ".join(options)

    def object_members(self, shape: Object) -> Members:
        listed = [
            (f"{self.terminal(self.literals([key]))} COLON {self.value(value)}", key in shape.required)
            for key, value in shape.members.items()
        ]
        others = []
        for text, value in shape.others:
            key = self.string(partial(self.other_key, text=text, shape=shape))
            others.append(f"{self.terminal(key)} COLON {self.value(value)}")
        return Members(listed, self.rule(" | ".join(others)) if others else "", "COMMA")

    def other_key(self, strings: StringWriter, text: Text, shape: Object) -> str:
        text = Text() if self._outline else text
        if not shape.keys:
            return strings.text(text, is_key=not text.is_free)
        return f"({strings.text(text, is_key=True)} & ~({' | '.join(map(strings.literal, shape.keys))}))"

    def one_or_more(self, shape: Object, members: Members) -> str:
        """Writes one or more of an object's members, each at most once. If it has none, this is empty."""
        num_required = sum(is_required for _, is_required in members.listed)
        num_optional = len(members.listed) - num_required
        if shape.most == 0 or not (members.listed or members.other):
            return ""
        # From here on, only the members that are not required are counted.
        least = shape.least - num_required if shape.least > max(1, num_required) else 0
        most = None if shape.most is None else shape.most - num_required
        if not members.other:  # a notation may have no way to write the keys that the count relies on
            least = min(least, num_optional)
        if most is not None and not members.other and most >= num_optional:
            most = None
        if not members.listed:
            more = counts(max(0, least - 1), None if most is None else most - 1)
            return self.rule(f"{members.other} {_repeated(f'{members.separator} {members.other}', more)}")
        is_small = (most or least) * len(members.listed) <= _MOST_COUNTING_OPTIONS
        if (self._any_order or not shape.is_ordered) and len(members.listed) <= _MOST_UNORDERED and is_small:
            return self._in_any_order(members, least, most)
        return self._in_order(members, least, most)

    def rule(self, body: str) -> str:
        return self._named("rule", body)

    def terminal(self, body: str) -> str:
        return self._named("T", body)

    def _write(self, shape: Shape) -> str:
        match shape:
            case Literals(values):
                return self.terminal(self.literals(values))
            case Text():
                return self.terminal(self.string(lambda strings: strings.text(shape)))
            case Number():
                return self._number(shape)
            case Array():
                return self._array(shape)
        options = [] if shape.required or shape.least else ["EMPTY_OBJECT"]
        if members := self.one_or_more(shape, self.object_members(shape)):
            options.append(f"OPEN_OBJECT {members} CLOSE_OBJECT")
        return self.rule(" | ".join(options) or "EMPTY_OBJECT")

    def _number(self, number: Number) -> str:
        if number.is_free:
            return "INTEGER" if number.is_integer else "NUMBER"
        schema: dict[str, object] = {"type": "integer" if number.is_integer else "number"}
        for bound, name in ((number.lower, "Minimum"), (number.upper, "Maximum")):
            if bound:
                schema[f"exclusive{name}" if bound.is_exclusive else name.lower()] = float(bound.limit)
        if number.step:
            schema["multipleOf"] = float(number.step)
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': {'whitespace_flexible': False}})}")

    def _array(self, array: Array) -> str:
        if array.most == 0:
            return "EMPTY_ARRAY"
        first = array.first[: array.most] or [array.rest]
        rest = ""
        if array.most != len(first):
            more = counts(
                max(0, array.least - len(first)), None if array.most is None else array.most - len(first)
            )
            rest = f"(COMMA {self.value(array.rest)}){more}"
        for index in reversed(range(1, len(first))):
            rest = self.rule(f"COMMA {self.value(first[index])} {rest}") + (
                "" if index < array.least else "?"
            )
        empty = "" if array.least else " | EMPTY_ARRAY"
        return self.rule(f"OPEN_ARRAY {self.value(first[0])} {rest} CLOSE_ARRAY{empty}")

    def _in_order(self, members: Members, least: int, most: int | None) -> str:
        """Any members that are not listed come last."""
        listed, other, separator = members
        num_optional = sum(not is_required for _, is_required in listed)
        # Counts beyond this one are either all alike, or cannot be reached.
        highest = min(num_optional, least if most is None else most)
        # By the count so far: one or more members from here on, and whether there may be none.
        onward = {}
        may_end = {count: count >= least for count in range(highest + 1)}
        for count in may_end:
            if other and count != most:
                more = counts(max(0, least - count - 1), None if most is None else most - count - 1)
                onward[count] = self.rule(f"{other} {_repeated(f'{separator} {other}', more)}")
        for member, is_required in reversed(listed):
            earlier = {}
            for count in may_end:
                options = []
                after = count if is_required or (most is None and count == highest) else count + 1
                if after in onward:
                    rest = (
                        f"({separator} {onward[after]})?"
                        if may_end[after]
                        else f"{separator} {onward[after]}"
                    )
                    options.append(f"{member} {rest}")
                elif may_end.get(after):
                    options.append(member)
                if not is_required and count in onward:
                    options.append(onward[count])
                if options:
                    earlier[count] = self.rule(" | ".join(options))
            onward = earlier
            may_end = {count: may and not is_required for count, may in may_end.items()}
        return onward.get(0, "")

    def _in_any_order(self, members: Members, least: int, most: int | None) -> str:
        """The rules' parameter has a bit for each member that has been written.

        There is a pair of rules for each count, since llguidance mishandles a count in the parameter.
        """
        key = ("order", repr((members, least, most)))
        if key in self._names:
            return self._names[key]
        name = _digest(key[1])
        self._names[key] = f"member_{name}_0::0x0"
        listed = sorted(members.listed, key=lambda member: not member[1])
        num_required = sum(is_required for _, is_required in listed)
        has_required = [f"is_ones([0:{num_required}])"] if num_required else []
        highest = least if most is None else most
        for count in range(highest + 1):
            member_rule = f"member_{name}_{count}"
            rest = f"rest_{name}_{count}"
            counted_rest = f"rest_{name}_{min(count + 1, highest)}"
            has_room = count != most
            options = [
                f"{member} {rest if is_required else counted_rest}::set_bit({bit}) %if bit_clear({bit})"
                for bit, (member, is_required) in enumerate(listed)
                if is_required or has_room
            ]
            if members.other and has_room:
                options.append(f"{members.other} {counted_rest}::_")
            ends = ['""' + "".join(f" %if {each}" for each in has_required)] if count >= least else []
            if options:
                self._lines.append(f"{member_rule}::_ : {' | '.join(options)}")
                # A separator must not be offered when no member can follow it.
                left = f" %if not(is_ones([0:{len(listed) if has_room else num_required}]))"
                ends.append(
                    f"{members.separator} {member_rule}::_{'' if members.other and has_room else left}"
                )
            else:  # a rule that has a parameter must use it
                ends = ['"" %if is_zeros([0:1]) | "" %if is_ones([0:1])']
            self._lines.append(f"{rest}::_ : {' | '.join(ends)}")
        return self._names[key]

    def _named(self, kind: str, body: str) -> str:
        if (kind, body) not in self._names:
            self._names[kind, body] = f"{kind}_{_digest(body)}"
            self._lines.append(f"{self._names[kind, body]}: {body}")
        return self._names[kind, body]


def json_grammar(value: Value, namespace: str, *, any_order: bool = False, outline: bool = False) -> str:
    writer = ValueWriter(namespace, any_order=any_order, outline=outline)
    return writer.grammar(writer.value(value))


def _digest(text: str) -> int:
    """Gives a number, since a rule's name has no capitals and a terminal's has no small letters."""
    return int.from_bytes(blake2s(text.encode(errors="surrogatepass"), digest_size=8).digest())


def _repeated(lark: str, times: str) -> str:
    return "" if times == counts(0, 0) else f"({lark}){times}"
