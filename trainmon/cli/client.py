"""A run's HTTP routes."""

import sys
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from trainmon.cli.decode import decode
from trainmon.cli.errors import CommandError, UnreachableError
from trainmon.core.status import Status

if TYPE_CHECKING:
    import httpx

T = TypeVar("T")

_ANSWER_SECONDS = 10.0


class Client:
    def __init__(self, url: str, token: str | None) -> None:
        self.url, self.token = url, token

    def status(self, seconds: float = _ANSWER_SECONDS) -> Status:
        status = decode(Status, _json(self._call("GET", "/status", seconds)))
        if status is None:
            raise UnreachableError(f"what answers at {self.url} is not a trainmon run")
        return status

    def ask(self, record: type[T], method: str, route: str, wait: float = 0, **options: Any) -> T:
        """`wait` is for how many seconds the server may hold its answer back."""
        headers = {} if method == "GET" else self._authorization()
        response = self._call(method, route, wait + _ANSWER_SECONDS, headers=headers, **options)
        if answer := decode(record, _json(response)):
            return answer
        raise self._refusal(response)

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
