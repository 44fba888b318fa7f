"""Variables and folders, as people give them."""

import os
import re
from pathlib import Path


class NoFolderError(ValueError):
    pass


def variable(name: str) -> str | None:
    """None if it is unset or blank. Docker's --env-file, for one, leaves the quotes on a value."""
    text = os.environ.get(name, "").strip()
    return re.sub(r"""^(["'])([^"']*)\1$""", r"\2", text).strip() or None


def is_url(folder: str | os.PathLike[str]) -> bool:
    """Path would take one for a local folder such as "s3:"."""
    return bool(re.match(r"\s*([a-zA-Z][\w+.-]+:+)+/", str(folder)))


def expand_home(folder: str | os.PathLike[str]) -> Path:
    # Path.expanduser would raise for a user with no home, as containers often have.
    return Path(os.path.expanduser(folder))  # noqa: PTH111
