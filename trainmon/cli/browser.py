"""Hands a page to the browser, signed in, or says how to reach it from another machine."""

import html
import os
import shlex
import sys
import webbrowser
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, urlsplit

from trainmon.runs.errors import CommandError
from trainmon.runtime.directory import files, layout

_REDIRECT = """<!doctype html>
<meta charset="utf-8">
<meta http-equiv="refresh" content="0; url={target}">
<title>trainmon</title>
<a href="{target}">Open the run</a>
"""


@dataclass(frozen=True)
class Page:
    url: str
    host: str  # on which `url` works
    token: str | None
    folder: Path  # a private one, where the server may keep its token

    def open(self) -> bool:
        """False where there is no browser."""
        return _has_browser() and webbrowser.open(self._sign_in())

    def directions(self) -> str:
        if not (tunnel := tunnel_to(self.url, self.host)):
            return f"Open {self.url} on your own machine"
        parts, token_path = urlsplit(self.url), self.folder / layout.TOKEN
        page = f"http://localhost:{parts.port}{parts.path}"
        hint = f"; its buttons ask for the token in {token_path}" if token_path.exists() else ""
        return f"On your own machine, run `{tunnel}` and open {page}{hint}"

    def _sign_in(self) -> str:
        """Every user can read a browser's arguments, so it gets a private file that redirects."""
        if not self.token:
            return self.url
        target = html.escape(f"{self.url}#token={quote(self.token, safe='')}")
        try:
            files.make_private_folder(self.folder)
            files.replace(self.folder / layout.SIGN_IN, _REDIRECT.format(target=target))
        except OSError as error:
            raise CommandError(f"can't sign in ({error}), so open {self.url} yourself") from None
        return (self.folder / layout.SIGN_IN).as_uri()


def tunnel_to(url: str, host: str) -> str | None:
    """The command that brings `url` to the same port of the user's own machine."""
    parts = urlsplit(url)
    if parts.port is None or parts.scheme != "http":
        return None
    return shlex.join(["ssh", "-N", "-L", f"{parts.port}:{parts.netloc}", host])


def _has_browser() -> bool:
    # Left to itself, webbrowser would start a text browser, which can't run the page.
    is_set = {name for name, value in os.environ.items() if value}
    return (
        sys.platform != "linux"
        or bool(is_set & {"DISPLAY", "WAYLAND_DISPLAY"})
        or ("BROWSER" in is_set and "SSH_CONNECTION" not in is_set)
    )
