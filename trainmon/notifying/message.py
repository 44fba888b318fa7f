"""A message, and what makes it safe to post."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from trainmon.runtime.terminal.text import printable, redacted

Level = Literal["info", "success", "warning", "failure"]

_MAX_LINE_CHARACTERS = 600
_ZERO_WIDTH_SPACE = "\u200b"
# Chat services find mentions and links even in plain text, or in text that Apprise has escaped.
_START_OF_MARKUP = re.compile(r"@(?=\S)|<(?=[!@#]|users/|at\b|\w+://)|\](?=\()")
# Apprise escapes a body, but leaves a title to each service.
_NOT_PLAIN = re.compile(r"[^\w .,:/=+-]")


class Message(NamedTuple):
    level: Level
    title: str
    lines: Sequence[str]

    @property
    def body(self) -> str:
        return "\n".join(self.lines)

    def made_safe(self, secrets: Sequence[str]) -> "Message":
        """Names and exceptions are anybody's text: they may hold a secret, markup or a mention."""

        def shown(text: str) -> str:
            text = printable(" ".join(redacted(text, secrets).split()))
            return text[:_MAX_LINE_CHARACTERS] + "..." * (len(text) > _MAX_LINE_CHARACTERS)

        lines = [_START_OF_MARKUP.sub(rf"\g<0>{_ZERO_WIDTH_SPACE}", shown(x)) for x in self.lines]
        return Message(self.level, _NOT_PLAIN.sub("_", shown(self.title)), lines)
