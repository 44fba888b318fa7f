"""The routes that act on a run: one for each row of the table of commands."""

import asyncio
import difflib
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

from fastapi import APIRouter, HTTPException, Response
from fastapi import Request as HttpRequest
from pydantic import Field
from pydantic_core import from_json
from starlette.datastructures import QueryParams

from trainmon.core.commands import MAX_WAIT_SECONDS, Command, Parameters
from trainmon.core.requests import Request, Requests, RunEndedError, TooManyRequestsError
from trainmon.server.models import StrictJson, problems


class Waiting(Parameters):
    wait: float = Field(
        default=0, ge=0, le=MAX_WAIT_SECONDS, description="Seconds to wait for the outcome."
    )


def add_route(
    router: APIRouter, name: str, command: Command, requests: Requests, closing: asyncio.Event
) -> None:
    @router.api_route(
        f"/{name}",
        methods=[command.method],
        name=command.operation_id or f"request_{name}",
        description=command.summary,
        openapi_extra=_inputs_schema(command),
        status_code=202,
        response_model=Request,
        response_description="Taken, and still open",
        responses={
            200: {"model": Request, "description": "Done within `wait`"},
            500: {"model": Request, "description": "Failed within `wait`"},
            **problems(409, 413, 422, 429),
        },
    )
    async def submit(http: HttpRequest) -> Response:
        parameters, wait = await read_inputs(http, command)
        try:
            request = requests.submit(name, parameters)
        except ValueError as error:
            raise HTTPException(422, str(error)) from None
        except RunEndedError as error:
            raise HTTPException(409, str(error)) from None
        except TooManyRequestsError as error:
            raise HTTPException(429, str(error)) from None
        return await outcome(request, requests.get, wait, closing)


async def read_inputs(http: HttpRequest, command: Command) -> tuple[Mapping[str, Any], float]:
    """The command's parameters, and the seconds to wait.

    FastAPI does not read them, so that the token is checked first and `curl -d` needs no
    Content-Type.
    """
    try:
        given = _meant(http.query_params.multi_items(), command)
        given += _in_body(await http.body(), command)
        wait = _read(Waiting, [pair for pair in given if pair[0] == "wait"])["wait"]
        return _read(command.parameters, [pair for pair in given if pair[0] != "wait"]), wait
    except ValueError as error:
        raise HTTPException(422, str(error)) from None


async def outcome(
    request: Request, look_up: Callable[[str], Request | None], wait: float, closing: asyncio.Event
) -> Response:
    """The request once it is settled, or as it stands after `wait` seconds."""
    began = time.monotonic()
    while request.is_open and (waited := time.monotonic() - began) < wait:
        if closing.is_set():
            wait = 0  # one last look: the answer to a stop comes just before the exit
        else:
            # Quick to see a quick outcome, and cheap while many wait for a long one.
            await asyncio.sleep(min(0.01 + waited / 10, 0.25, wait - waited))
        request = look_up(request.id) or request
    return StrictJson(asdict(request), {"done": 200, "failed": 500}.get(request.state, 202))


def _in_body(body: bytes, command: Command) -> list[tuple[str, Any]]:
    """A webhook may POST a body of its own, in any format. A PATCH's body is all parameters."""
    is_strict = command.method == "PATCH"
    try:
        if re.match(rb"[\w-]+=", body):  # as from `curl -d save=false`
            pairs = QueryParams(body.strip()).multi_items()
        else:
            pairs = list(from_json(body.decode("utf-8-sig").strip() or "{}").items())
    except (AttributeError, ValueError) as error:
        if is_strict or any(key.encode() in body for key in command.parameters.model_fields):
            raise ValueError("body: Invalid JSON: send one object, or no body") from error
        return []
    return pairs if is_strict else _meant(pairs, command)


def _meant(pairs: list[tuple[str, Any]], command: Command) -> list[tuple[str, Any]]:
    """Passes over a caller's own names, but keeps a misspelt parameter, so that it is refused."""
    known = ["wait", *command.parameters.model_fields]
    return [pair for pair in pairs if difflib.get_close_matches(pair[0].lower(), known, cutoff=0.7)]


def _read(model: type[Parameters], pairs: list[tuple[str, Any]]) -> Mapping[str, Any]:
    """A name may come twice, if it means the same both times."""
    latest = dict(pairs)
    parameters = model.read(latest)
    for key, value in pairs:
        if value != latest[key] and model.read({**latest, key: value}) != parameters:
            raise ValueError(f"{key}: given as both {value!r:.80} and {latest[key]!r:.80}")
    return parameters


def _inputs_schema(command: Command) -> dict[str, Any]:
    body = command.parameters.model_json_schema()
    body.pop("required", None)  # the query may have it
    fields = Waiting.model_json_schema()["properties"] | body["properties"]
    query = [{"name": key, "in": "query", "schema": schema} for key, schema in fields.items()]
    content = {"application/json": {"schema": body | {"properties": fields}}}
    return {"parameters": query} | (
        {"requestBody": {"content": content}} if body["properties"] else {}
    )
