"""One run under /runs/KEY/: the page that it would serve itself, and the routes behind that."""

import asyncio
from collections.abc import Callable
from dataclasses import asdict

from fastapi import APIRouter, Depends, HTTPException, Response
from fastapi import Request as HttpRequest

from trainmon.core.commands import COMMANDS, Command
from trainmon.core.requests import TooManyRequestsError
from trainmon.runs.account import run_by_key
from trainmon.runs.found import LocalRun
from trainmon.runs.observation import Observation
from trainmon.runtime.directory.traces import read_trace
from trainmon.server.access import Access
from trainmon.server.assets import STATIC, Assets
from trainmon.server.commands import outcome, read_inputs
from trainmon.server.models import StrictJson
from trainmon.server.page import page_router
from trainmon.server.sources import MemorySource, Source, StoredSource
from trainmon.server.traces import trace_router
from trainmon.ui.disk import Disk
from trainmon.ui.relay import Relay
from trainmon.ui.table import status_json


def run_router(disk: Disk, relay: Relay, access: Access, closing: asyncio.Event) -> APIRouter:
    router = APIRouter(prefix="/runs/{key}")
    assets = Assets(STATIC / "index.html")

    async def consult(http: HttpRequest, question: Callable[[Source], bytes]) -> bytes:
        return await disk.read("history", lambda: question(_source(http.path_params["key"])))

    async def read(http: HttpRequest, file_name: str) -> bytes | None:
        key = http.path_params["key"]
        return await disk.read("history", lambda: read_trace(_name(key), file_name))

    router.include_router(page_router(consult, access))
    router.include_router(trace_router(read), dependencies=[Depends(access.require)])

    @router.get("", include_in_schema=False)
    async def get_page_without_slash() -> Response:
        return assets.page()  # which mends its address. A redirect would lose a proxy's prefix

    @router.get("/status")
    async def get_status(key: str) -> Response:
        return StrictJson(await disk.read("status", lambda: status_json(_look_up(key)[1])))

    @router.get("/requests/{id}")
    async def get_request(id: str) -> Response:
        if request := relay.get(id):
            return StrictJson(asdict(request))
        raise HTTPException(404, "no such request is remembered")

    def add_command(name: str, command: Command) -> None:
        @router.api_route(
            f"/{name}", methods=[command.method], name=name, dependencies=[Depends(access.require)]
        )
        async def submit(key: str, http: HttpRequest) -> Response:
            parameters, wait = await read_inputs(http, command)
            shown = http.headers.get("trainmon-process")
            run = await disk.read("status", lambda: _addressee(key, shown))
            try:
                request = relay.submit(run, name, parameters)
            except TooManyRequestsError as error:
                raise HTTPException(429, str(error)) from None
            return await outcome(request, relay.get, wait, closing)

    for name, command in COMMANDS.items():
        add_command(name, command)
    return router


def _look_up(key: str) -> tuple[LocalRun, Observation]:
    if (run := run_by_key(key)) and (seen := run.read()):
        return run, seen
    raise HTTPException(404, "the run directory has no such run. It may have been removed")


def _name(key: str) -> str:
    return _look_up(key)[1].status.name


def _source(key: str) -> Source:
    _, seen = _look_up(key)
    return StoredSource(seen.history) if seen.history else MemorySource(seen.status.to_json())


def _addressee(key: str, shown_process: str | None) -> LocalRun:
    """The run as one process. A key outlives a restart, so a page names the process it shows."""
    run, seen = _look_up(key)
    if shown_process not in (None, seen.process_id):
        raise HTTPException(409, "the run has restarted meanwhile, and nothing was sent to it")
    if seen.state != "live":
        raise HTTPException(409, f"the run {seen.ending or 'has fallen silent'}")
    return run
