"""Imports are nearly all of the time that `trainmon status` takes, so heavy ones stay out."""

import subprocess
import sys

import pytest

from trainmon import Recorder

pytestmark = pytest.mark.slow

HEAVY = {
    *("torch", "numpy", "pyarrow", "fastapi", "starlette", "uvicorn", "prometheus_client"),
    *("pydantic", "typer", "click", "pygments", "apprise", "rich.live", "rich.progress"),
    *("trainmon.loop", "trainmon.server", "trainmon.ui", "trainmon.runtime.checkpoints"),
}
THE_COMMAND_THEN_ITS_MODULES = """
import sys
from trainmon.cli.main import main
main()
print(*(name for name, module in sys.modules.items() if module), file=sys.stderr)
"""


@pytest.mark.parametrize(
    ("arguments", "also_unused"), [([], set()), (["gpt"], set()), (["--json"], {"rich"})]
)
def test_the_status_of_a_live_run_loads_nothing_heavy(arguments, also_unused):
    command = [sys.executable, "-c", THE_COMMAND_THEN_ITS_MODULES, "status", *arguments]
    with Recorder("gpt", port=0) as rec:
        rec.step(loss=0.5)
        done = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = set(done.stderr.split())
    assert "httpx" in loaded  # so it did ask the run
    assert loaded & (HEAVY | also_unused) == set()
