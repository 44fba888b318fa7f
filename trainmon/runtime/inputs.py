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


def local_folder(folder: str | os.PathLike[str], setting: str) -> Path:
    """Refuses a URL, which Path would take for a folder such as "s3:"."""
    if re.match(r"\s*([a-zA-Z][\w+.-]+:+)+/", str(folder)):
        raise NoFolderError(
            f"{setting}: a folder is needed, not a URL. For a bucket, give where it is mounted"
        )
    # Path.expanduser would raise for a user with no home, as containers often have.
    return Path(os.path.expanduser(folder))  # noqa: PTH111
