"""All use of Apprise. What it says of a URL may quote it, so none of its words are passed on."""

import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from apprise import Apprise, AppriseAsset, NotifyBase, NotifyFormat, OverflowMode

from trainmon.notifying.message import Message

_FORMS = "see https://appriseit.com/services/"


def flaw_of(url: str) -> str | None:
    """Why it can't be used, in words that follow its name. It contacts nobody."""
    if not re.match(r"\w+://", url):
        return f"does not begin with a scheme, such as slack:// or mailto://; {_FORMS}"
    if re.search(r"\s", url.partition("?")[0]):  # Apprise would take a mistyped second URL for path
        return "has a space in it: begin each URL with its scheme, and write a space as %20"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # under -W error, one old import would break every plugin
        if receiver := _load(url):
            return None if 0 <= (receiver.port or 0) < 2**16 else "needs a port from 1 to 65535"
    if url.lower().startswith(("http://", "https://")):
        return "is no webhook that Apprise knows: for one of your own, write json:// or jsons://"
    return f"has an unknown scheme, lacks a part, or needs a package that is missing; {_FORMS}"


def name_of(url: str) -> str:
    """Of the service, such as "Slack"."""
    receiver = _load(url)
    return str(receiver.service_name) if receiver else "unknown"


def deliver(url: str, message: Message) -> str | None:
    """Returns why it failed, if it did. Only the sending process may call this: see sender.py."""
    if not (receiver := _load(url)):
        return "Apprise could not load it"
    if receiver.overflow_mode == OverflowMode.UPSTREAM:  # where a long message would be refused
        receiver.overflow_mode = OverflowMode.TRUNCATE
    # As text, it is escaped for a receiver of HTML or Markdown.
    result = Apprise(receiver).notify(message.body, message.title, message.level, NotifyFormat.TEXT)
    if result:
        return None
    log = " ".join(entry.message for entry in result.logs())
    if code := re.search(r"error=([345]\d\d)\b", log):
        return f"it answered with HTTP status {code[1]}"
    if "connection error" in log.lower():
        return "it could not be reached, or did not answer"
    return "it did not take the message"


def _load(url: str) -> NotifyBase | None:
    # With no storage path, Apprise keeps its tokens and keys in memory. With no timeout, it uses
    # no thread pool, which one receiver that hangs could fill.
    asset = AppriseAsset(
        app_id="trainmon", app_desc="trainmon", async_mode=False, service_timeout=0
    )
    with _without_logs():
        try:
            return Apprise.instantiate(url, asset)
        except Exception:  # a plugin's parser, on input that it did not expect
            return None


@contextmanager
def _without_logs() -> Iterator[None]:
    def drop(record: logging.LogRecord) -> bool:
        return False

    logger = logging.getLogger("apprise")
    logger.addFilter(drop)
    try:
        yield
    finally:
        logger.removeFilter(drop)
