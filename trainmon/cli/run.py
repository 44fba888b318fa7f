"""`trainmon run`: its options. The watching is in `trainmon.launcher`."""

import os
import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

from trainmon.launcher.options import Options

# All that follows the script's name is the script's.
CONTEXT_SETTINGS = {"allow_interspersed_args": False}

_FRAMEWORKS = "With a Trainer or Lightning:"


def run(
    context: typer.Context,
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="Such as train.py.")],
    args: Annotated[list[str] | None, typer.Argument(help="They go to the script.")] = None,
    is_module: Annotated[
        bool, typer.Option("-m", help="SCRIPT is a module, as in `python -m`.")
    ] = False,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="Default: the script's.")
    ] = None,
    total_steps: Annotated[
        str | None, typer.Option(metavar="N", help="A plain loop's steps, for the ETA.")
    ] = None,
    total_epochs: Annotated[
        str | None, typer.Option(metavar="N", help="A plain loop's epochs, for the ETA.")
    ] = None,
    save_every: Annotated[
        str | None, typer.Option(metavar="INTERVAL", help=f"{_FRAMEWORKS} save this often.")
    ] = None,
    time_limit: Annotated[
        str | None, typer.Option(metavar="DURATION", help=f"{_FRAMEWORKS} save and exit in time.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help=f"{_FRAMEWORKS} go on from the newest checkpoint.")
    ] = False,
) -> None:
    """Watch a training script, without editing it.

    Other settings come from their TRAINMON_* variables.
    """
    from trainmon.loop.settings import read_settings

    given = {
        "name": name,
        "total_steps": total_steps,
        "total_epochs": total_epochs,
        "save_every": save_every,
        "time_limit": time_limit,
    }
    settings = {key: text for key, text in given.items() if text and text.strip()}
    try:
        read_settings(**settings)
    except ValueError as error:
        setting, _, problem = str(error).partition(":")
        context.fail(f"--{setting.replace('_', '-')}:{problem}" if setting in given else str(error))
    if not (is_module or Path(script).is_file()):
        context.fail(_why_not_a_script(script))
    launch = ["-m", "trainmon.launcher", *["-m"] * is_module, script, *(args or [])]
    # A new process, so that the script finds nothing imported that it still means to configure.
    environment = Options(settings, resume).environment()
    os.execve(sys.executable, [sys.executable, *_python_flags(), *launch], environment)


def _python_flags() -> list[str]:
    """Those before `-m trainmon`, such as the -u that torchrun adds."""
    flags = sys.orig_argv[1 : -len(sys.argv)]
    if flags:
        flags[-1] = flags[-1].removesuffix("m")  # as in -um
    return [flag for flag in flags if flag != "-"]


def _why_not_a_script(word: str) -> str:
    if Path(word).is_dir():
        return f"{word!r} is a folder: name a script in it, or a package with -m"
    if not shutil.which(word):
        return f"there is no script {word!r}"
    if word.startswith("python"):
        return f"leave out {word!r}: `trainmon run train.py` uses the Python that trainmon is in"
    return (
        f"{word!r} is a program, and no script. Let a launcher start trainmon, as in "
        "`torchrun --nproc-per-node 2 -m trainmon run train.py`"
    )
