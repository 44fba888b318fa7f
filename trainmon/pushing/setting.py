"""Reads the `push` setting. The URL is a secret, so no error repeats any part of it."""

import re
from base64 import b64encode
from contextlib import suppress
from dataclasses import dataclass
from string import punctuation
from urllib.parse import quote, unquote_to_bytes, urlsplit

from trainmon.runtime.inputs import OFF_WORDS

USUAL_PATH = "/api/v1/write"


@dataclass(frozen=True, repr=False)
class Address:
    url: str  # in ASCII, and without the credentials
    basic_auth: str | None


def read_push(value: object) -> str | None:
    """Keeps the spelling, because the history looks for it in the command line to hide it."""
    text = str(value).strip()
    if text.lower() in ("", *OFF_WORDS):
        return None
    parse_address(text)
    return text


def parse_address(text: str) -> Address:
    if not re.match("https?://", text, re.IGNORECASE | re.ASCII):
        raise ValueError(
            f"a URL is needed that starts with http:// or https://. Most end in {USUAL_PATH}"
        )
    if re.search("(?i) |[,;]https?://", text) or not text.isprintable():
        raise ValueError("one URL is needed, with no spaces. In a password, write a space as %20")
    # One of these in a password ends the host early, and the rest would go to the wrong machine.
    if re.match(r"[^/]*//[^/?]*[/?].*@|.*#", text):
        raise ValueError(
            "the URL has a stray / ? # or @. In a password, write them as %2F %3F %23 and %40"
        )
    # The standard library's errors quote what they could not read, so none may be chained.
    with suppress(ValueError):
        return _split(text)
    raise ValueError("the URL needs a valid host, and a port from 1 to 65535 if it has one")


def _split(text: str) -> Address:
    scheme, _, rest = text.partition("://")
    credentials, _, rest = rest.rpartition("@")
    parts = urlsplit(f"{scheme}://{rest}")
    host = (parts.hostname or "").encode("idna").decode()
    if parts.port == 0 or not re.fullmatch(r"[\w.-]+|[\da-f.]*:[\da-f.:]+", host):
        raise ValueError
    netloc = (f"[{host}]" if ":" in host else host) + (f":{parts.port}" if parts.port else "")
    user, _, password = credentials.partition(":")
    basic_auth = b64encode(unquote_to_bytes(f"{user}:{password}")).decode() if credentials else None
    return Address(quote(parts._replace(netloc=netloc).geturl(), safe=punctuation), basic_auth)
