"""One POST to the receiver, and what went wrong with it, in words that hold no part of the URL.

It uses urllib because httpx logs each URL, and httpcore each host.
"""

import re
import socket
import ssl
from contextlib import suppress
from dataclasses import dataclass
from http.client import HTTPException, HTTPResponse
from urllib import request
from urllib.error import URLError
from urllib.parse import unquote

from trainmon.pushing.setting import USUAL_PATH, parse_address
from trainmon.pushing.wire import HEADERS

TIMEOUT_SECONDS = 10.0  # for each wait on the socket

_CREDENTIALS = "check the user and the password in the URL"
_PATH = f"check the URL's path, which for Prometheus is {USUAL_PATH}"
_ADVICE = {
    **dict.fromkeys((301, 302, 303, 307, 308), f"redirects are not followed, so {_PATH}"),
    401: _CREDENTIALS,
    403: _CREDENTIALS,
    404: f"start Prometheus with --web.enable-remote-write-receiver, and {_PATH}",
    405: _PATH,
    407: "the proxy that the environment names wants credentials",
    413: "it takes no request of this size",
    429: "it limits the rate",
}


@dataclass(frozen=True)
class Trouble:
    kind: str  # there are few, so that one warning for each is no flood
    cause: str
    may_pass: bool


NO_ANSWER = Trouble("timeout", "the receiver does not answer", may_pass=True)


class Receiver:
    def __init__(self, url: str) -> None:
        address = parse_address(url)
        self._url, self._headers = address.url, dict(HEADERS)
        if address.basic_auth:
            self._headers["Authorization"] = f"Basic {address.basic_auth}"
        spellings = f"{unquote(url)} {address.url} {address.basic_auth or ''}"
        self._secret_words = set(re.findall(r"\w+", spellings.lower()))
        # No handler for redirects, which would repeat the POST as a GET and take the credentials
        # along. A context of our own, as scripts often turn off the checks of the default one.
        self._opener = request.OpenerDirector()
        self._opener.add_handler(request.ProxyHandler())
        self._opener.add_handler(request.UnknownHandler())
        self._opener.add_handler(request.HTTPHandler())
        self._opener.add_handler(request.HTTPSHandler(context=ssl.create_default_context()))

    def post(self, body: bytes) -> Trouble | None:
        """A slow lookup or an answer that trickles in can make this take any time."""
        try:
            post = request.Request(self._url, body, self._headers)
            with self._opener.open(post, timeout=TIMEOUT_SECONDS) as response:
                return self._refusal(response)
        except (OSError, HTTPException, ValueError) as error:
            return self._failure(error.reason if isinstance(error, URLError) else error)

    def _refusal(self, response: HTTPResponse) -> Trouble | None:
        code = response.status
        if 200 <= code < 300:
            return None
        advice = self._explanation(response) if code == 400 else _ADVICE.get(code)
        cause = f"the receiver answered {code}" + (f": {advice}" if advice else "")
        return Trouble("5xx" if code >= 500 else str(code), cause, code >= 500 or code == 429)

    def _explanation(self, response: HTTPResponse) -> str | None:
        """Only the receiver knows which sample was wrong. One read, in case its text trickles."""
        with suppress(OSError, HTTPException):
            return self._redacted(response.read1(4096).decode(errors="replace"))
        return None

    def _failure(self, error: object) -> Trouble:
        if isinstance(error, TimeoutError):
            return NO_ANSWER
        if not isinstance(error, OSError):  # its text may quote a proxy's URL, with a password
            cause = "the receiver, or the proxy that the environment names, does not speak HTTP"
            return Trouble("not HTTP", cause, may_pass=True)
        if isinstance(error, socket.gaierror):
            kind = "the receiver's host name does not resolve"
        elif isinstance(error, ssl.SSLError):
            kind = "TLS to the receiver failed"
        else:
            kind = "the connection to the receiver failed"
        detail = self._redacted(error.strerror or str(error))
        return Trouble(kind, f"{kind} ({detail})", may_pass=True)

    def _redacted(self, text: str) -> str:
        """One short line, without any word of the URL, which a receiver or a library may echo."""

        def shown(word: re.Match[str]) -> str:
            return "***" if word[0].lower() in self._secret_words else word[0]

        words = re.sub(r"\w+", shown, unquote(text)).split()
        return "".join(filter(str.isprintable, " ".join(words)))[:200]
