"""What the tests of the page share."""

import contextlib

from trainmon.core.requests import Requests
from trainmon.core.status import Status
from trainmon.server.thread import Server


@contextlib.contextmanager
def serving(port=0, requests=None, **fields):
    """The real server on a status of the test's choosing. It goes without a word, as in a crash."""
    known = {"name": "run", "run_id": "1", "host": "node", "timestamp_seconds": 0.0}
    status = Status(**{**known, "phase": "compute", **fields})
    address = {"host": "127.0.0.1", "port": port}
    with Server(lambda: status, requests or Requests(), **address, token=None) as server:
        yield server


def open_live(page, url):
    """Returns once the page is waiting for the run's end, which is the last thing it sets up."""
    with page.expect_request("**/ending/*"):
        page.goto(url)


def click(page, label):
    page.get_by_role("button", name=label, exact=True).click()


def card(page, title):
    return page.locator("article", has=page.get_by_role("heading", name=title, exact=True))
