"""`docker compose` for compose.yaml, told where this system keeps the run directory.

python deploy/stack.py up -d
python deploy/stack.py down
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from trainmon.runtime.directory.files import make_public_folder
from trainmon.runtime.directory.layout import RunDirectory


def main() -> int:
    docker = shutil.which("docker") or sys.exit("stack.py: found no `docker` command")
    directory = RunDirectory()
    make_public_folder(directory.path)
    make_public_folder(directory.targets)
    return subprocess.call(
        [docker, "compose", "--file", str(Path(__file__).with_name("compose.yaml")), *sys.argv[1:]],
        env=os.environ | {"TRAINMON_DIR": str(directory.path)},
    )


if __name__ == "__main__":
    sys.exit(main())
