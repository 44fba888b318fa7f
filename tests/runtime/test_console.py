import io
import logging
import os
import subprocess
import sys
import threading
from contextlib import closing, contextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.runs import URL, a_status
from tests.server.findings import DIVERGED, NAN_SINCE_310
from tests.support import eventually
from trainmon.core.events import (
    Ended,
    Evaluated,
    Progress,
    Saved,
    SaveFailed,
    Stamped,
    Started,
    Warned,
)
from trainmon.core.status import Checkpoint, Finding
from trainmon.runtime.terminal import bar, text
from trainmon.runtime.terminal.console import Console
from trainmon.runtime.terminal.stderr import shared

logger = logging.getLogger("trainmon")

ANNOUNCEMENT_LINES = 2
TRAINING = a_status(
    step=250,
    total_steps=1000,
    progress_ratio=0.25,
    scalars={"loss": 2.34567},
    seconds_per_step=0.5,
    tokens_per_second=12_345.0,
    eta_seconds=375.0,
    eta_low_seconds=350.0,
    eta_high_seconds=420.0,
)


class Terminal(io.StringIO):
    encoding = "utf-8"

    def isatty(self):
        return True

    def lines(self):
        """What a person would see: only the text after each line's last carriage return."""
        return [line.rpartition("\r")[2] for line in self.getvalue().split("\n")]


@contextmanager
def fresh_process(stream=None):
    """Logging as nobody has configured it, without pytest's handlers. Yields stderr."""
    stream = stream or io.StringIO()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logging.root, "handlers", [])
        patch.setattr(sys, "stderr", stream)
        patch.setattr(bar, "REDRAW_SECONDS", 0.01)
        patch.setenv("TERM", "xterm")
        try:
            yield stream
        finally:
            logging.root.setLevel(logging.WARNING)
            logger.setLevel(logging.NOTSET)


def console(**options):
    return closing(Console(lambda: TRAINING, **options))


def stamped(*events):
    return [Stamped(event, 0, 0.0) for event in events]


def started(url=None):
    return Started("node1", url, url)


def test_the_log_line_has_the_eta_with_its_interval():
    with fresh_process() as stderr, console() as out:
        out.write(stamped(Progress()), TRAINING)
        out.write(stamped(Progress()), a_status())
    assert stderr.getvalue().splitlines() == [
        "trainmon: step 250/1000 (25%), loss 2.346, 500ms/step, 12.3k tokens/s, "
        "ETA 6m 15s (5m 50s to 7m 00s)",
        "trainmon: step 0",
    ]


@pytest.mark.parametrize(
    ("event", "line"),
    [
        (Saved(Checkpoint(7, "/ckpt/7", 0.0, 2.0)), "saved step 7 to /ckpt/7 in 2s"),
        (
            SaveFailed(7, "OSError: full", 5.0, ""),
            "error: the save of step 7 failed, trying again in 5s: OSError: full",
        ),
        (Evaluated(7, 3.0, {"score": 0.5}), "evaluated step 7 in 3s: score 0.5"),
        (
            Evaluated(7, 3.0, dict.fromkeys("abcdefghi\n", 1.0)),
            "evaluated step 7 in 3s: a 1, b 1, c 1, d 1, e 1, f 1, g 1, h 1, 2 more scores: "
            "i 1, \\n 1",
        ),
        (Warned("look out"), "warning: look out"),
    ],
)
def test_an_event_is_one_line(event, line):
    with fresh_process() as stderr, console() as out:
        out.write(stamped(event), TRAINING)
    assert stderr.getvalue() == f"trainmon: {line}\n"


def test_a_run_that_was_stopped_on_request_is_not_called_done():
    status = a_status(phase="ended", stop_reason="requested", step=12, total_steps=48)
    assert text.summary(status).splitlines()[0].endswith("at step 12/48 after 0s")


def test_the_summary_says_why_it_ended_and_where_the_time_went():
    status = a_status(
        phase="ended",
        stop_reason="time_limit",
        step=40,
        elapsed_seconds=100.0,
        phase_seconds={"save": 20.0, "compute": 80.0, "evaluate": 0.0},
        last_checkpoint=Checkpoint(40, "/ckpt/40"),
    )
    assert text.summary(status).splitlines() == [
        "gpt stopped before its time limit at step 40 after 1m 40s: run me again",
        "  time: compute 1m 20s (80%), save 20s (20%)",
        "  last checkpoint: step 40, /ckpt/40",
    ]


def test_the_summary_of_a_diverged_run_gives_the_onset_and_the_way_on():
    assert text.summary(a_status(phase="ended", stop_reason="completed", **DIVERGED)).split(
        "\n"
    ) == [
        "gpt completed at step 900/900 after 0s: diverged at step 310",
        "  diverged: loss has not been finite since step 310.",
        "  checkpoint to go on from: step 300, /ckpt/300, the last good one",
    ]


def test_the_bar_shouts_a_grave_finding_and_mentions_the_others():
    status = a_status(phase="save", findings=(NAN_SINCE_310, Finding("straggler", 5, "")))
    with fresh_process(Terminal()) as stderr, closing(Console(lambda: status)) as out:
        out.write(stamped(started()), status)
        eventually(lambda: "0  DIVERGED AT STEP 310  straggler" in stderr.getvalue())


def test_users_text_stays_text():
    odd = "[red]%s\x1b[2J\n\x9b\udc80"
    status = a_status(name=odd, error=odd, scalars={odd: 1}, last_checkpoint=Checkpoint(1, odd))
    with fresh_process() as stderr, console() as out:
        out.write(stamped(started(), Progress(), Ended()), status)
    assert stderr.getvalue().count(r"[red]%s\x1b[2J\n\x9b\udc80") == 5
    assert stderr.getvalue().replace("\n", "").isprintable()


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """The command of an activated environment, with the default run directory."""
    program = tmp_path / "my env" / "trainmon"
    program.parent.mkdir()
    program.touch(0o755)
    monkeypatch.setattr(sys, "executable", str(program.with_name("python")))
    monkeypatch.setenv("PATH", str(program.parent))
    monkeypatch.delenv("TRAINMON_DIR")
    return program


def first_lines(name, url=None):
    with fresh_process() as stderr, console() as out:
        out.write(stamped(started(url)), a_status(name=name))
    return stderr.getvalue().splitlines()


def test_the_first_lines_are_the_address_and_one_command(installed):
    assert first_lines("gpt", URL) == [
        f"trainmon: gpt is running at {URL}",
        "  to follow it: trainmon watch gpt",
    ]
    assert first_lines("my run") == [
        "trainmon: my run is running",
        "  to follow it: trainmon watch 'my run'",
    ]


def test_a_command_that_is_not_on_the_path_is_given_in_full(installed, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert first_lines("gpt")[1] == f"  to follow it: '{installed}' watch gpt"
    installed.unlink()
    assert first_lines("gpt")[1] == "  to follow it: trainmon watch gpt"


@pytest.mark.parametrize("level", [None, "INFO"])
@pytest.mark.parametrize("when", ["before", "during"])
def test_the_users_logging_gets_each_line_once(when, level):
    with fresh_process() as stderr:
        if when == "before":
            logging.basicConfig(format="mine %(message)s", level=level)
        with console():
            logging.basicConfig(format="mine %(message)s", level=level)
            logger.info("hello")
    assert stderr.getvalue() == "mine hello\n"


@pytest.mark.parametrize("name", ["trainmon", None])
@pytest.mark.parametrize("when", ["before", "during"])
def test_a_user_who_asked_for_quiet_gets_it(when, name):
    with fresh_process() as stderr:
        if when == "before":
            logging.getLogger(name).setLevel("ERROR")
        with console():
            logging.getLogger(name).setLevel("ERROR")
            logger.warning("no")
            logger.error("yes")
        assert logging.getLogger(name).level == logging.ERROR
    assert stderr.getvalue() == "trainmon: error: yes\n"


def test_overlapping_consoles_log_once_and_leave_nothing_behind():
    threads = threading.enumerate()
    with fresh_process(Terminal()) as stderr:
        first, second = Console(a_status), Console(a_status)
        first.write(stamped(started()), TRAINING)
        second.write(stamped(started()), TRAINING)
        logger.info("both")
        first.close()
        logger.info("second")
        second.close()
        logger.info("neither")
        assert (logger.handlers, logger.filters, logger.level) == ([], [], logging.NOTSET)
    assert stderr.lines()[ANNOUNCEMENT_LINES * 2 :] == ["trainmon: both", "trainmon: second", ""]
    assert set(threading.enumerate()) <= set(threads)


def test_other_ranks_show_only_errors():
    with fresh_process(Terminal()) as stderr, console(leader=False, progress=True) as out:
        out.write(stamped(started(URL), SaveFailed(7, "it failed on rank 0", 5.0, None)), TRAINING)
        logger.warning("the same on every rank")
        logger.error("only here")
    assert stderr.getvalue() == "trainmon: error: only here\n"


@pytest.mark.parametrize(
    ("stream", "options", "has_lines"),
    [
        (Terminal, {}, False),
        (Terminal, {"lines_beside_bar": True}, True),
        (Terminal, {"progress": False}, True),
        (io.StringIO, {}, True),
    ],
)
def test_at_a_terminal_the_bar_takes_the_place_of_log_lines(stream, options, has_lines):
    with fresh_process(stream()) as stderr, console(**options) as out:
        out.write(stamped(started(), Progress()), TRAINING)
    assert ("trainmon: step 250" in stderr.getvalue()) is has_lines


def test_log_lines_pass_above_the_bar():
    with fresh_process(Terminal()) as stderr, console() as out:
        stdout = sys.stdout
        out.write(stamped(started()), TRAINING)
        eventually(lambda: "250/1000  ETA 6m 15s (5m 50s to 7m 00s)  loss" in stderr.getvalue())
        assert (sys.stdout, sys.stderr) == (stdout, stderr)
        for _ in range(3000):
            logger.info("hello")
        assert "250/1000" in stderr.lines()[-1]
    assert stderr.lines()[ANNOUNCEMENT_LINES:] == ["trainmon: hello"] * 3000 + [""]
    assert "\x1b[?25l" not in stderr.getvalue()  # a hidden cursor would outlive a SIGKILL


def test_the_bar_makes_way_for_the_users_handler():
    with fresh_process(Terminal()) as stderr, console():
        logging.basicConfig(format="mine %(message)s")
        shared.draw_bar("the bar", 7)
        logger.info("hello")
    assert stderr.getvalue() == "\rthe bar\r       \rmine hello\n"


@given(st.text(max_size=60), st.none() | st.floats(0, 2), st.integers(1, 200))
def test_the_bar_fills_exactly_one_line(name, ratio, width):
    frame = bar.Frame(text.printable(name), ratio, ["1/2", text.printable(name), "损失 2.5"])
    assert bar.lay_out(frame, width, "utf-8").cell_len == width


def test_a_narrow_bar_drops_whole_details():
    frame = bar.Frame("[b]x", 0.5, ["5/10", "ETA 1m 00s (50s to 1m 10s)", "loss 2"])
    assert bar.lay_out(frame, 32, "ascii").plain.rstrip() == "[b]x  ##--  5/10  loss 2"


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault", ["pass", "sys.stderr.close()", "os.close(2)", "sys.stderr = None"]
)
def test_a_broken_stderr_changes_not_even_the_exit_code(fault):
    script = f"""
import os, sys, time
from tests.runs import a_status
from trainmon.core.events import Ended, Progress, Stamped, Started
from trainmon.runtime.terminal.console import Console
console = Console(a_status, progress=True, lines_beside_bar=True)
console.write([Stamped(Started("node1", None, None), 0, 0.0)], a_status())
{fault}
time.sleep(0.3)
console.write([Stamped(event, 0, 0.0) for event in (Progress(), Ended())], a_status())
console.close()
sys.exit(75)
"""
    reader, writer = os.pipe()
    os.close(reader)
    buffered = {**os.environ, "PYTHONUNBUFFERED": ""}
    done = subprocess.run([sys.executable, "-c", script], stderr=writer, env=buffered)
    os.close(writer)
    assert done.returncode == 75
