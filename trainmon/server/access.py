"""Who may command the run."""

import ipaddress
import secrets
import socket
from urllib.parse import urlsplit

from fastapi import HTTPException, Request
from starlette.datastructures import Headers


class Access:
    def __init__(self, token: str | None, token_hint: str) -> None:
        self.token, self._token_hint = token, token_hint

    def allows(self, headers: Headers) -> bool:
        if self.token is None:
            return not _is_from_another_site(headers)
        scheme, _, given = headers.get("authorization", "").partition(" ")
        # Starlette decodes headers as Latin-1, so this gives back the bytes that were sent.
        given_bytes = given.encode("latin-1").strip()
        expected = self.token.encode(errors="surrogateescape").strip()
        return scheme.lower() == "bearer" and secrets.compare_digest(given_bytes, expected)

    async def require(self, http: Request) -> None:
        if self.allows(http.headers):
            return
        if self.token is None:
            raise HTTPException(403, "with the token off, other web sites can't send commands")
        problem = "wrong" if "authorization" in http.headers else "missing"
        advice = f"the token is {problem}: send 'Authorization: Bearer TOKEN'"
        where = f", with the token from {self._token_hint}" if self._token_hint else ""
        raise HTTPException(401, advice + where, {"WWW-Authenticate": "Bearer"})


def _is_from_another_site(headers: Headers) -> bool:
    """Goes by headers that browsers set and pages cannot. Other clients send neither."""
    if site := headers.get("sec-fetch-site"):  # sent only to HTTPS and to localhost
        return site not in ("same-origin", "none")
    if not (origin := headers.get("origin")):
        return False
    try:
        page = urlsplit(origin)
    except ValueError:
        return True
    return page.netloc != headers.get("host") or _could_be_rebound(page.hostname or "")


def _could_be_rebound(host: str) -> bool:
    """Whoever owns a name can point it at this machine, and their page is then same-origin."""
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return host not in ("localhost", socket.gethostname().lower())
    return False
