"""A page's files, and the policy that keeps the page from loading any others."""

import base64
import hashlib
from pathlib import Path

from fastapi import HTTPException, Response

STATIC = Path(__file__).with_name("static")

_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


class Assets:
    """All is read at once, so a package upgraded or a file system lost can't break the page."""

    def __init__(self, page: Path, *folders: Path) -> None:
        self._html = page.read_text("utf-8")
        self._files = {
            path.name: (path.read_bytes(), _MEDIA_TYPES[path.suffix])
            for folder in folders
            for path in folder.iterdir()
            if path.suffix in _MEDIA_TYPES
        }
        self._policy = {
            "Content-Security-Policy": _allowed_sources(self._html),
            "Referrer-Policy": "no-referrer",
        }

    def page(self) -> Response:
        return Response(self._html, media_type="text/html", headers=self._policy)

    def file(self, name: str) -> Response:
        if name not in self._files:
            raise HTTPException(404)
        content, media_type = self._files[name]
        return Response(content, media_type=media_type, headers=self._policy)


def _allowed_sources(html: str) -> str:
    """Allows our own files, and the page's one inline script by its hash."""
    script = html.partition("<script>")[2].partition("</script>")[0]
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return (
        f"default-src 'none'; script-src 'self' 'sha256-{digest}'; style-src 'self'; "
        "img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'"
    )
