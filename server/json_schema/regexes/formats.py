"""Regexes for JSON Schema's string formats.

Each matches only valid values. Rare valid ones are left out, such as a leap second or a quoted mailbox.
"""

from functools import cache

from octavo.server.json_schema.regexes.parser import Pattern, parse_pattern
from octavo.server.json_schema.regexes.tree import Regex

_DATE = (
    "([0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    "|([0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)-02-29)"
)
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,12}})?([Zz]|[+-]{_CLOCK})"
_HOURS = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_MAILBOX = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_HEX = "[0-9a-fA-F]"


def _groups(least: int, most: int) -> str:
    """Matches so many groups of an IPv6 address, with colons between them."""
    groups = f"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{{max(0, least - 1)},{most - 1}}}" if most else ""
    return f"({groups})?" if most and not least else groups


def _uri_character(others: str) -> str:
    return f"([A-Za-z0-9._~!$&'()*+,;={others}-]|%{_HEX}{{2}})"


_IPV6 = "|".join(
    [_groups(8, 8), *(f"{_groups(n, n)}::{_groups(0, 7 - n)}" for n in range(8)), f"::([fF]{{4}}:)?{_IPV4}"]
)
_AUTHORITY = rf"({_uri_character(':')}*@)?(\[({_IPV6})\]|{_uri_character('')}*)(:[0-9]*)?"
_PATH = f"{_uri_character(':@/')}*"
_QUERY = f"{_uri_character(':@/?')}*"

FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": f"P(([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)({_HOURS})?|{_HOURS}|[0-9]+W)",
    "email": rf"{_MAILBOX}(\.{_MAILBOX})*@{_HOST}",
    "hostname": _HOST,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": (
        f"[A-Za-z][A-Za-z0-9+.-]*:(//{_AUTHORITY}(/{_PATH})?|/?({_uri_character(':@')}{_PATH})?)"
        rf"(\?{_QUERY})?(#{_QUERY})?"
    ),
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
}


@cache
def format_pattern(name: str) -> Pattern:
    return parse_pattern(f"^({FORMATS[name]})$")


def is_format(regex: Regex) -> bool:
    return any(regex is format_pattern(name).regex for name in FORMATS)
