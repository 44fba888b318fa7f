"""`trainmon --help`."""

import re

from typer.main import get_command

from trainmon.cli.commands import create_app


def sections(text):
    found = re.findall(r"^(\S.*):\n((?:  \w.*\n)+)", text, re.MULTILINE)
    return {title: re.findall(r"^  (\w+)", rows, re.MULTILINE) for title, rows in found}


def test_each_command_is_listed_once_under_its_task(trainmon):
    listed = sections(trainmon("--help").out)
    names = [name for section in listed.values() for name in section]
    assert sorted(names) == sorted(get_command(create_app()).commands)
    assert names[0] == "demo"
    assert listed["Watch a run"] == ["status", "watch", "open", "stacks"]
    assert listed["Control a live run"] == ["checkpoint", "evaluate", "stop", "schedule", "profile"]
    assert listed["Other commands"] == ["notify"]


def test_the_summaries_are_whole_and_in_one_column(trainmon, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    rows = re.findall(r"^(  \w+  +)(.*)", trainmon("--help").out, re.MULTILINE)
    assert len({len(name) for name, _ in rows}) == 1
    assert [summary for _, summary in rows if not re.search(r"\w\.$", summary)] == []


def test_a_mistyped_command_is_repeated_as_text(trainmon):
    result = trainmon("[red]x[/blue]")
    assert (result.code, "'[red]x[/blue]'" in result.err) == (2, True)
