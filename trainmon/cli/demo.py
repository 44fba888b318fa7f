"""`trainmon demo`: its options. The training itself is in `demo_training`."""

from pathlib import Path
from typing import Annotated

import typer

from trainmon.runs.errors import CommandError
from trainmon.runtime.inputs import variable

NAME, STEPS, SAVE_EVERY, EVAL_EVERY = "demo", "2000", "30s", "20s"


def demo(
    steps: Annotated[
        str | None, typer.Option(help="Train up to this step, such as 10k.", show_default=STEPS)
    ] = None,
    output: Annotated[
        Path, typer.Option(file_okay=False, help="The folder for checkpoints.")
    ] = Path("trainmon-demo"),
    data: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            dir_okay=False,
            help="Any file of up to 1 GiB, read as bytes.",
            show_default="Python's language reference",
        ),
    ] = None,
    save_every: Annotated[
        str | None, typer.Option(help='Such as 15m or "500 steps".', show_default=SAVE_EVERY)
    ] = None,
    eval_every: Annotated[
        str | None, typer.Option(help='Such as 15m or "1 epoch".', show_default=EVAL_EVERY)
    ] = None,
    time_limit: Annotated[
        str | None, typer.Option(help="Save and exit with 75 before this long has passed.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="The run's name.", show_default=NAME)] = None,
    workers: Annotated[int, typer.Option(min=0, help="The loader's worker processes.")] = 2,
    diverge_at: Annotated[
        int | None,
        typer.Option(min=2, help="Spoil the batch of this step, to watch the guard roll back."),
    ] = None,
) -> None:
    """Train a small transformer on text. Run it again, and it resumes."""
    from trainmon.cli import demo_data, demo_training  # they import torch, which takes seconds
    from trainmon.runtime.checkpoints.claim import InUseError

    # So that there is a checkpoint to go back to.
    saves = f"{SAVE_EVERY}, {diverge_at * 3 // 4} steps" if diverge_at else SAVE_EVERY
    try:
        exit_code = demo_training.train(
            demo_data.read_text(data),
            output,
            workers,
            diverge_at,
            name=_choose(name, "TRAINMON_NAME", NAME),
            total_steps=_choose(steps, "TRAINMON_TOTAL_STEPS", STEPS),
            save_every=_choose(save_every, "TRAINMON_SAVE_EVERY", saves),
            eval_every=_choose(eval_every, "TRAINMON_EVAL_EVERY", EVAL_EVERY),
            time_limit=time_limit,
            on_divergence=_choose(None, "TRAINMON_ON_DIVERGENCE", "rollback" if diverge_at else ""),
        )
    except (InUseError, OSError, ValueError) as error:
        raise CommandError(str(error)) from error
    raise typer.Exit(exit_code)


def _choose(option: str | None, name: str, default: str) -> str | None:
    """None leaves the setting to its variable, which the recorder reads."""
    return option or (None if variable(name) else default)
