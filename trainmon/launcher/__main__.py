"""Runs a script or a module as `python` does. Only a caller can learn the code of a SystemExit."""

import builtins
import os
import runpy
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from trainmon.launcher.install import install


def run(arguments: list[str]) -> None:
    sys.orig_argv[-len(arguments) - 2 :] = arguments
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    if arguments[0] == "-m":
        sys.argv[:] = "-m", *arguments[2:]
        runpy._run_module_as_main(arguments[1])  # type: ignore[attr-defined]  # as Python calls it
        return
    sys.argv[:] = arguments
    path = os.path.join(os.getcwd(), arguments[0])  # noqa: PTH109, PTH118  # with any "./" kept
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = str(Path(path).resolve().parent)
    loader = SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader)
    exec(loader.source_to_code(loader.get_data(path), path), vars(main))


if __name__ == "__main__":
    install().around_main(run, sys.argv[1:])
