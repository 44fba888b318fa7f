"""The oldest version of each framework that the callbacks work with."""

import re

# These agree with the bounds in pyproject.toml, on which `make test-lowest` runs the tests.
_OLDEST = {"transformers": "4.57", "lightning": "2.5", "pytorch-lightning": "2.5"}


def is_before(version: str, release: str) -> bool:
    """A version that begins with no number, as a build from source may, counts as recent."""
    return () < _numbers(version) < _numbers(release)


def is_too_old(package: str, version: str) -> bool:
    return is_before(version, _OLDEST[package])


def require(package: str, version: str) -> None:
    if is_too_old(package, version):
        raise RuntimeError(
            f"TrainmonCallback needs {package} {_OLDEST[package]} or newer, but found {version}. "
            f"Upgrade it: pip install '{package}>={_OLDEST[package]}'"
        )


def _numbers(version: str) -> tuple[int, ...]:
    release = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, release[0].split("."))) if release else ()
