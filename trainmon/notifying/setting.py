"""The setting `notify`, as people give it. The URLs are secrets, so no error here repeats one."""

import re
from collections.abc import Iterable, Mapping

from trainmon.runtime.inputs import OFF_WORDS

# Only where another URL begins, as one may hold commas of its own, such as between addresses.
_BETWEEN_URLS = re.compile(r"""["']?[\s,;]+["']?(?=[a-z0-9]+://)""", re.IGNORECASE)
_AROUND_A_URL = "\"',; \t\r\n"


def read_notify(value: object) -> tuple[str, ...]:
    """Raises ValueError for a URL that Apprise does not take, and if Apprise is missing."""
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        value = [value]
    urls = tuple(dict.fromkeys(url for text in value for url in _urls_in(text)))
    if urls:
        _check(urls)
    return urls


def _urls_in(text: object) -> list[str]:
    if text is None or text is False:
        return []
    if not isinstance(text, str):
        raise ValueError(f"an Apprise URL or a list of them is needed, not a {type(text).__name__}")
    unbracketed = re.sub(r"(?s)^\[(.*)\]$", r"\1", text.strip())  # a list in a variable
    urls = (url.strip(_AROUND_A_URL) for url in _BETWEEN_URLS.split(unbracketed))
    return [url for url in urls if url.lower() not in ("", "null", *OFF_WORDS)]


def _check(urls: tuple[str, ...]) -> None:
    try:
        from trainmon.notifying.receivers import flaw_of
    except ImportError as error:
        advice = "pip install 'trainmon[notify]'"
        raise ValueError(f"notifications need Apprise ({error}): {advice}") from None
    for number, url in enumerate(urls, 1):
        if flaw := flaw_of(url):
            raise ValueError(f"{f'URL {number}' if urls[1:] else 'the URL'} {flaw}")
