"""A run's HTTP routes."""

import sys
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from trainmon.cli.decode import decode_request, decode_status
from trainmon.cli.errors import CommandError, UnreachableError
from trainmon.core.commands import COMMANDS
from trainmon.core.requests import Request
from trainmon.core.status import Status

if TYPE_CHECKING:
    import httpx

_ANSWER_SECONDS = 10.0
_LONGEST_WAIT_SECONDS = 3600.0  # the server's limit


class Client:
    def __init__(self, url: str, token: str | None) -> None:
        self.url, self.token = url, token

    def status(self, seconds: float = _ANSWER_SECONDS) -> Status:
        status = decode_status(_json(self._call("GET", "/status", seconds)))
        if status is None:
            raise UnreachableError(f"what answers at {self.url} is not a trainmon run")
        return status

    def send(self, action: str, parameters: Mapping[str, Any], wait_seconds: float) -> Request:
        method, wait_seconds = COMMANDS[action].method, min(wait_seconds, _LONGEST_WAIT_SECONDS)
        in_query = method == "POST"  # where a run of any version looks
        response = self._call(
            method,
            f"/{action}",
            wait_seconds + _ANSWER_SECONDS,
            params={"wait": wait_seconds, **(parameters if in_query else {})},
            json=None if in_query else parameters,
            headers=self._authorization(),
        )
        return self._request_in(response)

    def request(self, request_id: str) -> Request:
        return self._request_in(self._call("GET", f"/requests/{request_id}", _ANSWER_SECONDS))

    def stacks(self) -> str:
        response = self._call("GET", "/stacks", _ANSWER_SECONDS, headers=self._authorization())
        if not response.is_success:
            raise self._refusal(response)
        return response.text

    @cached_property
    def _http(self) -> "httpx.Client":
        # httpx would load its own command line, and with it Click and Pygments.
        sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
        import httpx

        # Loading the certificates is slow, and plain HTTP has no use for them.
        return httpx.Client(trust_env=False, verify=not self.url.startswith("http://"))

    def _call(self, method: str, route: str, seconds: float, **options: Any) -> "httpx.Response":
        http = self._http
        import httpx

        try:
            return http.request(method, self.url + route, timeout=seconds, **options)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise UnreachableError(f"no answer from {self.url}: {error}") from None

    def _authorization(self) -> dict[str, str]:
        if self.token and not (self.token.isascii() and self.token.isprintable()):
            raise CommandError("the token has characters that HTTP can't carry")
        return {"Authorization": f"Bearer {self.token}"} if self.token else {}

    def _request_in(self, response: "httpx.Response") -> Request:
        if request := decode_request(_json(response)):
            return request
        raise self._refusal(response)

    def _refusal(self, response: "httpx.Response") -> CommandError:
        if response.status_code == 401:
            problem = "refused the token" if self.token else "needs a token"
            return CommandError(
                f"{self.url} {problem}: set TRAINMON_TOKEN to the one in its run directory"
            )
        body = _json(response)
        detail = body.get("detail") if isinstance(body, dict) else None
        return CommandError(
            f"{self.url} answered {response.status_code}: {detail or response.reason_phrase}"
        )


def _json(response: "httpx.Response") -> Any:
    try:
        return response.json()
    except ValueError:
        return None
