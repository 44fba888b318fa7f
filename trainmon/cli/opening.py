"""`trainmon open`: a run's page from the run itself, or else from a ui."""

import json
import socket
import sys
import threading
from contextlib import suppress

from trainmon.cli.browser import Page
from trainmon.cli.ui import introduction, until_stopped, wait
from trainmon.runs.errors import CommandError
from trainmon.runs.find import find_run
from trainmon.runs.found import LocalRun, RunAtAddress, RunInFolder
from trainmon.runtime.directory.layout import RunDirectory
from trainmon.runtime.terminal.text import printable
from trainmon.ui.presence import Presence, running_here
from trainmon.ui.service import serving


def open_run(wanted: str | None, as_json: bool) -> None:
    """With no run named: the one that is live, the table of several, or the one seen last."""
    if wanted is None and sum(run.state() == "live" for run in RunDirectory().unfinished()) > 1:
        return _open_in_ui("", as_json)
    run = find_run(wanted, or_latest=True)
    if isinstance(run, RunAtAddress):
        url = f"{run.connect().url}/"
        return _open(Page(url, socket.gethostname(), run.token, RunDirectory().runs), as_json)
    if page := _own_page(run):
        return _open(page, as_json)
    return _open_in_ui(f"runs/{(run.read() or run.observe()).key}/", as_json)


def _own_page(run: LocalRun) -> Page | None:
    if isinstance(run, RunInFolder):
        with suppress(CommandError):  # it has ended, or its port is out of reach
            client, folder = run.connect(), run.published
            return Page(f"{client.url}/", folder.owner.host, client.token, folder.path)
    return None


def _open_in_ui(path: str, as_json: bool) -> None:
    if running := running_here():
        return _open(_page_of(running[0], path), as_json)
    with until_stopped(), serving() as ui:
        page = _page_of(ui, path)
        print(introduction(ui, page=path), "Ctrl-C ends it", sep="\n", file=sys.stderr)
        if as_json:
            print(json.dumps({"url": page.url}))
        # A browser that is started afresh may not return until it is closed.
        threading.Thread(target=_open_if_possible, args=[page], daemon=True).start()
        wait()
    return None


def _page_of(ui: Presence, path: str) -> Page:
    return Page(f"{ui.url}/{path}", ui.owner.host, ui.token, ui.folder)


def _open(page: Page, as_json: bool) -> None:
    if not page.open():
        raise CommandError(f"there is no browser here. {page.directions()}")
    print(json.dumps({"url": page.url}) if as_json else printable(f"opened {page.url}"))


def _open_if_possible(page: Page) -> None:
    with suppress(CommandError):  # the address has been printed
        page.open()
