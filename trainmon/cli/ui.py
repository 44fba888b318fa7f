"""`trainmon ui`: serves all runs until it is told to stop."""

import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Annotated, NoReturn
from urllib.parse import urlsplit

import typer

from trainmon.cli.browser import tunnel_to
from trainmon.cli.notify import VARIABLE, read_urls
from trainmon.runtime.directory.layout import TOKEN, RunDirectory
from trainmon.runtime.terminal.text import printable
from trainmon.ui import service
from trainmon.ui.losses import reporting_losses
from trainmon.ui.presence import Presence, running_here

_PORT_HELP = f"Default: {service.DEFAULT_PORT}, or any free port if that is taken."
_HOST_HELP = f"The address to listen on. Default: {service.DEFAULT_HOST}."
_NOTIFY_HELP = f"Tell this Apprise URL of runs that are killed or go silent. Default: {VARIABLE}."


def ui(
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, metavar="N", help=_PORT_HELP)
    ] = None,
    host: Annotated[str | None, typer.Option(metavar="ADDRESS", help=_HOST_HELP)] = None,
    notify: Annotated[list[str] | None, typer.Option(metavar="URL", help=_NOTIFY_HELP)] = None,
) -> None:
    """Serve one page for all runs, live or ended, and one /metrics."""
    host = (host or "").strip()  # a blank one would mean every interface
    urls = read_urls(notify)
    for other in service.unless_hung(running_here):
        if not host and not (notify and urls) and port in (None, urlsplit(other.url).port):
            print(introduction(other, f"already serves, as process {other.owner.pid},"))
            if urls:
                print(f"That ui may not have {VARIABLE}. To be sure, end it and start it again")
            return
    with until_stopped(), service.serving(host or service.DEFAULT_HOST, port) as presence:
        print(introduction(presence))
        if urls:
            print("Runs that are killed or go silent will be reported")
        with reporting_losses(urls) if urls else nullcontext():
            wait()


def introduction(ui: Presence, does: str = "serves", page: str = "") -> str:
    lines = [f"trainmon ui {does} the runs in {RunDirectory().path}", f"  {ui.url}/{page}"]
    if ui.public_url != ui.url:
        lines.append(f"Open to the network, in plain HTTP, at {ui.public_url}/{page}")
    if tunnel := tunnel_to(ui.url, ui.owner.host):
        lines.append(f"From your own machine: {tunnel}")
    if ui.token:
        lines.append(f"The buttons ask for the token in {ui.folder / TOKEN}")
    else:
        lines.append("The token is off: anyone who reaches the port can command your runs")
    return "\n".join(map(printable, lines))


@contextmanager
def until_stopped() -> Iterator[None]:
    """SIGTERM and a closed terminal end the block as Ctrl-C does, and that is no failure."""
    with ExitStack() as restore, suppress(KeyboardInterrupt):
        for number in (s for s in signal.Signals if s.name in ("SIGTERM", "SIGHUP")):
            if signal.getsignal(number) == signal.SIG_DFL:  # nohup has it ignored
                signal.signal(number, signal.default_int_handler)
                restore.callback(signal.signal, number, signal.SIG_DFL)
        yield


def wait() -> NoReturn:
    while True:
        time.sleep(1)  # a signal that lands on another thread does not cut a longer sleep short
