"""Remembers how a client spelt the fields of its request, so that an error can name them in the same way."""

import re

from octavo.server.errors import RequestError

_PATH = re.compile(r"\w+(?:\.\w+|\[\d+\])*")
_STEP_END = re.compile(r"(?=[.\[])|$")
_LONGEST_PATH = 200  # characters; no field's is nearly so long


class Spellings(dict[str, str]):
    """Maps the path of each field that an alias has set to the alias's path."""

    def respell(self, error: RequestError) -> None:
        """Rewrites the error's `param`, and the fields that its message names."""

        def in_message(match: re.Match[str]) -> str:
            # A name such as `stop` is also a word, but only a field begins a message in lower case.
            is_field = not match[0].isalpha() or match.start() == 0
            return self._spelt(match[0]) if is_field else match[0]

        if self:
            error.fault = _PATH.sub(in_message, error.fault)
            error.param = error.param and self._spelt(error.param)
            error.args = (error.message,)

    def _spelt(self, path: str) -> str:
        for end in reversed([match.start() for match in _STEP_END.finditer(path[:_LONGEST_PATH])]):
            if path[:end] in self:
                return self[path[:end]] + path[end:]
        return path
