"""`trainmon export`, read back by the csv module and TensorBoard."""

import csv
import io
import json
import math
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import trainmon as library
from trainmon.cli import export_csv, export_tensorboard


def train(steps, name="gpt", **settings):
    """Takes the scalars of each step, and returns the run's id."""
    with library.Recorder(name, serve=False, **settings) as rec:
        for scalars in steps:
            rec.step(**scalars)
    return rec.status().run_id


def table(text):
    return list(csv.reader(io.StringIO(text, newline="")))


def curves(folder):
    reader = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    return {tag: reader.Scalars(tag) for tag in reader.Tags()["scalars"]}


def test_the_csv_reads_back_as_the_history_bit_for_bit(trainmon, monkeypatch):
    monkeypatch.setattr(export_csv, "_CELLS_AT_ONCE", 35)
    values = np.frombuffer(np.random.default_rng(0).bytes(8 * 200)).tolist()
    values += [0.1 + 0.2, 5e-324, sys.float_info.max, 1e16, math.inf, -math.inf, math.nan]
    train({"loss": value} | ({} if n % 9 else {"rare": n}) for n, value in enumerate(values))
    heading, *rows = table(trainmon("export").out)
    read = pd.DataFrame([[float(cell or "nan") for cell in row] for row in rows], columns=heading)
    read["step"] = [int(row[0]) for row in rows]
    pd.testing.assert_frame_equal(read, pd.DataFrame(library.history("gpt")), check_exact=True)
    np.testing.assert_array_equal(read["loss"], values)


def test_what_was_not_recorded_is_empty_and_a_nan_is_not(trainmon):
    train([{"a": math.nan}, {"b": 0.5}, {"a": -math.inf, "b": 2}])
    heading, *rows = table(trainmon("export").out)
    assert heading == ["step", "timestamp_seconds", "step_seconds", "a", "b"]
    assert [[row[0], *row[3:]] for row in rows] == [
        ["1", "NaN", ""],
        ["2", "", "0.5"],
        ["3", "-Infinity", "2"],
    ]


def test_names_stay_text_in_a_spreadsheet(trainmon):
    guarded = ["=cmd()", "+1", "-x", "@a", " =1", "\t=1", "\r=1", "\n=1", "'=cmd()", "1e5", "1/2"]
    plain = ["a,b", 'say "hi"', "two\nlines", "a\t=1", "a;=1", "5shot/acc", "损失"]
    train([dict.fromkeys(guarded + plain, 1.0)])
    text = trainmon("export").out
    heading, row = table(text)
    assert heading[3:] == [f"'{name}" for name in guarded] + plain
    assert row[3:] == ["1"] * len(guarded + plain)
    assert '"a\t=1","a;=1"' in text


def test_at_a_terminal_a_name_cannot_steer_it(trainmon, monkeypatch):
    train([{"a\x1b]0;x\x07": 1}])
    terminal = type("Terminal", (io.BytesIO,), {"isatty": lambda self: True})()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(terminal))
    trainmon("export")
    assert terminal.getvalue().splitlines()[0].endswith(rb',"a\x1b]0;x\x07"')


def test_an_output_that_takes_a_little_at_a_time_gets_it_all(trainmon, monkeypatch):
    class Unbuffered(io.BytesIO):
        def write(self, data):
            return super().write(data[:7])

    train([{"loss": 0.5}] * 3)
    expected, output = trainmon("export").out, Unbuffered()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(output))
    trainmon("export")
    assert output.getvalue().decode() == expected


def test_a_run_without_steps_gives_the_heading_alone(trainmon, tmp_path):
    train([])
    assert trainmon("export").out == "step,timestamp_seconds,step_seconds\n"
    assert trainmon("export", "--tensorboard", str(tmp_path / "tb")).code == 0
    assert curves(tmp_path / "tb") == {}


def test_the_live_run_is_meant_or_else_the_latest_and_an_id_reaches_earlier_ones(trainmon):
    first = train([{"first": 1}])
    train([{"second": 1}])
    assert table(trainmon("export").out)[0][-1] == "second"
    assert table(trainmon("export", first[:8]).out)[0][-1] == "first"
    with library.Recorder("live", serve=False):
        train([{"third": 1}])
        assert "third" not in trainmon("export").out


def test_events_are_lines_of_strict_json(trainmon):
    train([{}, {}], evaluate=lambda step: {"score": math.nan}, eval_every="2 steps")
    lines = trainmon("export", "--events").out.splitlines()
    events = [json.loads(line, parse_constant=pytest.fail) for line in lines]
    assert (events[0]["kind"], events[-1]["kind"]) == ("start", "end")
    assert [(e["step"], e["scores"]) for e in events if "scores" in e] == [(2, {"score": "NaN"})]


def test_mistakes_get_one_clear_line(trainmon, refusal, tmp_path, monkeypatch):
    train([{}], "bare", history=False)
    train([{}])
    (tmp_path / "file").touch()
    assert refusal("export", "bare").startswith("bare has no history")
    assert refusal("export", "localhost:1").endswith("give a name or an id")
    assert refusal("export", "--tensorboard", str(tmp_path / "file")).startswith("can't export gpt")
    for wrong in (["--events", "--tensorboard", "x"], ["--tensorboard="], ["--tensorboard=s3://a"]):
        assert trainmon("export", *wrong).code == 2
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    assert refusal("export", "--tensorboard", "x").endswith("pip install 'trainmon[tensorboard]'")


def test_tensorboard_reads_the_real_steps_and_times(trainmon, tmp_path, monkeypatch):
    monkeypatch.setattr(export_tensorboard, "_ROWS_AT_ONCE", 2)
    steps = [{"loss": value} for value in (4.0, 3.0, 1e300, 2.0, 1.0)]
    train(steps, evaluate=lambda step: {"score": step / 2}, eval_every="2 steps")
    assert trainmon("export", "--tensorboard", str(tmp_path / "new/tb")).out.startswith("wrote gpt")
    read = curves(tmp_path / "new/tb")
    assert read.keys() == {"loss", "score", "step_seconds"}
    assert [point.value for point in read["loss"]] == [4, 3, math.inf, 2, 1]
    assert [(point.step, point.value) for point in read["score"]][:2] == [(2, 1), (4, 2)]
    times = library.history("gpt")["timestamp_seconds"]
    assert [point.wall_time for point in read["loss"]] == times.tolist()


def test_a_second_export_replaces_the_first_and_keeps_clear_of_other_runs(trainmon, tmp_path):
    folder = tmp_path / "tb"
    folder.mkdir()
    (folder / "notes.txt").write_text("mine")
    train([{"loss": 1.0}], "first")
    run_id = train([{"loss": 2.0}], "Second Run")
    for name in ("first", "Second Run") * 2:
        assert trainmon("export", name, "--tensorboard", str(folder)).code == 0
    (apart,) = folder.glob(f"second-run*-{run_id[:8]}")
    values = [[point.value for point in curves(path)["loss"]] for path in (folder, apart)]
    assert values == [[1], [2]]
    assert (folder / "notes.txt").read_text() == "mine"
    assert len(list(folder.rglob("*"))) == 4


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--events"]])
def test_a_reader_that_leaves_early_gets_no_traceback(options):
    train([{"loss": 1 / 3}] * 20_000, evaluate=lambda step: {"a": 1}, eval_every="20 steps")
    command = [sys.executable, "-m", "trainmon", "export", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as export:
        assert b"step" in export.stdout.readline()
        export.stdout.close()
        assert export.stderr.read() == b""
