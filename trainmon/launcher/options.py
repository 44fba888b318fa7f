"""How the options of `trainmon run` reach the script's process, and those that it starts."""

import json
import os
from pathlib import Path
from typing import NamedTuple

# They do not travel as TRAINMON_* settings, which a script's own Recorder would read.
_VARIABLE = "_TRAINMON_RUN"
FOR_CHILDREN = str(Path(__file__).with_name("for_children"))


class Options(NamedTuple):
    settings: dict[str, str]
    resume: bool = False

    @classmethod
    def inherited(cls) -> "Options":
        return cls(*json.loads(os.environ.get(_VARIABLE, "[{}]")))

    def environment(self) -> dict[str, str]:
        """Lightning and torch.multiprocessing start their ranks as new Pythons, which need it."""
        path = [FOR_CHILDREN, *filter(None, [os.environ.get("PYTHONPATH")])]
        return {**os.environ, _VARIABLE: json.dumps(self), "PYTHONPATH": os.pathsep.join(path)}
