import shutil
from pathlib import Path

import pytest

RELEASES = sorted(Path(__file__).with_name("stored").iterdir())


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def stored(request, tmp_path):
    """A copy of what a release wrote. store.py says how to add one."""
    return shutil.copytree(request.param, tmp_path / "stored")
