"""Opens a run's live page, signed in."""

import html
import os
import shlex
import socket
import sys
import webbrowser
from urllib.parse import quote, urlsplit

from trainmon.runs.errors import CommandError
from trainmon.runs.found import FoundRun, RunInFolder
from trainmon.runtime.directory import files, layout

_REDIRECT = """<!doctype html>
<meta charset="utf-8">
<meta http-equiv="refresh" content="0; url={target}">
<title>trainmon</title>
<a href="{target}">Open the run</a>
"""


def open_page(run: FoundRun) -> str:
    """Returns the page's address, without the token."""
    if isinstance(run, RunInFolder) and run.is_bound_elsewhere and run.state() == "live":
        raise CommandError(f"{run.name} runs on another host. {_manual_steps(run, run.url or '')}")
    client = run.connect()
    page = f"{client.url}/"
    if not (_has_browser() and webbrowser.open(_sign_in(run, page, client.token))):
        raise CommandError(f"there is no browser here. {_manual_steps(run, client.url)}")
    return page


def _sign_in(run: FoundRun, page: str, token: str | None) -> str:
    """Every user can read a browser's arguments, so it is given a private file that redirects."""
    if not token:
        return page
    folder = run.published.path if isinstance(run, RunInFolder) else layout.RunDirectory().runs
    target = html.escape(f"{page}#token={quote(token, safe='')}")
    try:
        files.make_private_folder(folder)
        files.replace(folder / layout.SIGN_IN, _REDIRECT.format(target=target))
    except OSError as error:
        raise CommandError(f"can't sign in ({error}), so open {page} yourself") from None
    return (folder / layout.SIGN_IN).as_uri()


def _has_browser() -> bool:
    # Left to itself, webbrowser would start a text browser, which can't run the page.
    is_set = {name for name, value in os.environ.items() if value}
    return (
        sys.platform != "linux"
        or bool(is_set & {"DISPLAY", "WAYLAND_DISPLAY"})
        or ("BROWSER" in is_set and "SSH_CONNECTION" not in is_set)
    )


def _manual_steps(run: FoundRun, url: str) -> str:
    parts = urlsplit(url)
    if parts.port is None or parts.scheme != "http":
        return f"Open {url}/ on your own machine"
    host, token_hint = socket.gethostname(), ""
    if isinstance(run, RunInFolder):
        host, token_path = run.published.owner.host, run.published.path / layout.TOKEN
        if token_path.exists():
            token_hint = f"; its buttons ask for the token in {token_path}"
    tunnel = shlex.join(["ssh", "-N", "-L", f"{parts.port}:{parts.netloc}", host])
    page = f"http://localhost:{parts.port}{parts.path}/"
    return f"On your own machine, run `{tunnel}` and open {page}{token_hint}"
