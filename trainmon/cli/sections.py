"""The sections in which `trainmon --help` lists the commands."""

from typing import Any

from typer.core import TyperGroup

from trainmon.core.commands import COMMANDS


class SectionedGroup(TyperGroup):
    """Typer's own panels need Rich's markup, which would also read users' text in an error."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        sections = {
            "Start a run": ("demo", "run"),
            "Watch a run": ("status", "watch", "open", "stacks"),
            "Control a live run": tuple(COMMANDS),
            "All runs, and what they stored": ("list", "ui", "export", "checkpoints", "rm"),
            "Other commands": tuple(self.commands),
        }
        left, width = dict(self.commands), max(map(len, self.commands))
        room = formatter.width - width - 4  # the indent, and the gap between the columns
        for title, names in sections.items():
            here = {name: left.pop(name) for name in names if name in left}
            rows = [(name.ljust(width), c.get_short_help_str(room)) for name, c in here.items()]
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)
