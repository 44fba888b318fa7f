"""Every Python under `trainmon run` loads this as it starts. It may be of another environment."""

import importlib.util
import os
import sys

_here = os.path.dirname(__file__)  # noqa: PTH120
sys.path[:] = [entry for entry in sys.path if entry != _here]

try:
    from trainmon.launcher.install import install
except ImportError:
    pass
else:
    install()

# This file hides the environment's own.
_self = sys.modules.pop(__name__)
if importlib.util.find_spec(__name__):
    importlib.import_module(__name__)
else:
    sys.modules[__name__] = _self
