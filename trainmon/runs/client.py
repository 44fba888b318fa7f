"""A run's HTTP routes."""

import sys
from typing import TYPE_CHECKING, Any, TypeVar

from trainmon.core.status import Status
from trainmon.runs.decode import decode, decode_status
from trainmon.runs.errors import CommandError, UnreachableError

if TYPE_CHECKING:
    import httpx

T = TypeVar("T")

_ANSWER_SECONDS = 10.0


class Client:
    def __init__(self, url: str, token: str | None) -> None:
        self.url, self.token = url, token

    def status(self, timeout: float = _ANSWER_SECONDS) -> Status:
        if status := decode_status(_json(self._call("GET", "/status", timeout))):
            return status
        raise UnreachableError(f"what answers at {self.url} is not a trainmon run")

    def ask(self, record: type[T], method: str, route: str, wait: float = 0, **options: Any) -> T:
        """`wait` is for how many seconds the server may hold its answer back."""
        headers = {} if method == "GET" else self._authorization()
        response = self._call(method, route, wait + _ANSWER_SECONDS, headers=headers, **options)
        if answer := decode(record, _json(response)):
            return answer
        raise self._refusal(response)

    def stacks(self) -> str:
        response = self._call("GET", "/stacks", _ANSWER_SECONDS, headers=self._authorization())
        if response.is_success:
            return response.text
        raise self._refusal(response)

    def _call(self, method: str, route: str, timeout: float, **options: Any) -> "httpx.Response":
        # httpx would load its own command line, and with it Click and Pygments.
        sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
        import httpx

        # Loading the certificates is slow, and plain HTTP has no use for them.
        options |= {"timeout": timeout, "verify": not self.url.startswith("http://")}
        try:
            return httpx.request(method, self.url + route, trust_env=False, **options)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise UnreachableError(f"no answer from {self.url}: {error}") from None

    def _authorization(self) -> dict[str, str]:
        if self.token and not (self.token.isascii() and self.token.isprintable()):
            raise CommandError("the token has characters that HTTP can't carry")
        return {"Authorization": f"Bearer {self.token}"} if self.token else {}

    def _refusal(self, response: "httpx.Response") -> CommandError:
        if response.status_code == 401:
            problem = "refused the token" if self.token else "needs a token"
            advice = "set TRAINMON_TOKEN to the one in its run directory"
            return CommandError(f"{self.url} {problem}: {advice}")
        body = _json(response)
        detail = (isinstance(body, dict) and body.get("detail")) or response.reason_phrase
        return CommandError(f"{self.url} answered {response.status_code}: {detail}")


def _json(response: "httpx.Response") -> Any:
    try:
        return response.json()
    except ValueError:
        return None
