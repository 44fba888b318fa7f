"""Variables, tokens and folders, as people give them."""

import os
import re
from pathlib import Path

OFF_WORDS = ("false", "off", "no", "none", "0")
ON_WORDS = ("true", "on", "yes", "1")


class NoFolderError(ValueError):
    pass


def variable(name: str) -> str | None:
    """None if it is unset or blank. Docker's --env-file, for one, leaves the quotes on a value."""
    text = os.environ.get(name, "").strip()
    return re.sub(r"""^(["'])([^"']*)\1$""", r"\2", text).strip() or None


def read_token(value: object) -> str | bool:
    """True stands for a random token, and False for none."""
    text = str(value)
    if text.lower() == "null":  # what jq or a template gives for a missing secret, and no secret
        return True
    if text.lower() in OFF_WORDS + ON_WORDS:
        return text.lower() in ON_WORDS
    if not re.fullmatch(r"[!-~]{1,1000}", text):
        raise ValueError("a token is up to 1000 ASCII characters with no spaces, or False")
    return text


def is_url(folder: str | os.PathLike[str]) -> bool:
    """Path would take one for a local folder such as "s3:"."""
    return bool(re.match(r"\s*([a-zA-Z][\w+.-]+:+)+/", str(folder)))


def expand_home(folder: str | os.PathLike[str]) -> Path:
    # Path.expanduser would raise for a user with no home, as containers often have.
    return Path(os.path.expanduser(folder))  # noqa: PTH111
